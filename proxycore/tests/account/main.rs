//! Tests that a grant's charges equal what the kernel holds, even when the tenant forges the
//! outputs of its calls or makes them fail late.

mod file;
mod kernel;
mod newer_calls;
mod queues;
#[expect(dead_code, reason = "the tests of the schemas use the rest")]
#[path = "../schema/request.rs"]
mod request;
mod revocation;
mod sentry;
mod umems;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use proxycore::policy::Resource;
use proxycore::schema::objects::{MR, PD};
use proxycore::{Errno, Failure};

use file::{Registration, TestFile, grant};
use kernel::{CHANGES_ACCESS, CHANGES_TRANSLATION, Injection, ON_DEMAND, PAGE};

/// `IB_UVERBS_ACCESS_LOCAL_WRITE`.
const WRITE: u64 = 1;

/// A registration of `count` whole pages.
fn pages(count: u64, access: u64) -> Registration {
    Registration {
        start: 16 * PAGE,
        length: count * PAGE,
        access,
    }
}

/// Opens an rxe file in a new grant. `limits` is the body of the policy's `[limits]`.
fn open(limits: &str) -> TestFile {
    TestFile::open(&grant(limits)).unwrap()
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Failure>, errno: Errno, reason: &str) {
    match result.map(drop) {
        Err(Failure::Refused(refusal)) => {
            assert_eq!(refusal.errno, errno);
            assert!(refusal.reason.contains(reason), "{refusal:?}");
        }
        other => panic!("not refused: {other:?}"),
    }
}

#[test]
fn a_limit_spans_files_and_comes_back_at_destroy_and_at_close() {
    let grant = grant("pds = 2\nopen_files = 2");
    let (one, other) = (
        TestFile::open(&grant).unwrap(),
        TestFile::open(&grant).unwrap(),
    );
    assert_refused(TestFile::open(&grant), Errno::EMFILE, "open_files");
    let handle = one.alloc_pd().unwrap();
    other.alloc_pd().unwrap();
    assert_refused(
        one.alloc_pd(),
        Errno::ENOMEM,
        "pds: asked 1, used 2, limit 2",
    );

    assert!(one.dealloc_pd(handle + 1).is_err());
    assert_eq!(one.used(Resource::Pds), 2);
    one.dealloc_pd(handle).unwrap();
    other.alloc_pd().unwrap();
    drop(other);
    assert_eq!(
        [Resource::Pds, Resource::OpenFiles].map(|it| one.used(it)),
        [0, 1]
    );
}

#[test]
fn bytes_are_counted_in_the_pages_that_get_pinned() {
    let file = open("pinned_bytes = '12KiB'");
    let straddling = Registration {
        start: PAGE - 1,
        length: 2,
        access: WRITE,
    };
    file.register(straddling).unwrap();
    assert_refused(
        file.register(straddling),
        Errno::ENOMEM,
        "asked 8192, used 8192, limit 12288",
    );
    file.register(pages(1000, ON_DEMAND)).unwrap();
    file.register(pages(1, 0)).unwrap();
    file.assert_exact();
}

#[test]
fn a_forged_handle_does_not_move_a_charge_to_a_smaller_region() {
    let file = open("");
    let small = file.register(pages(1, WRITE)).unwrap();
    file.kernel.inject(Injection::ReportsHandle(small));
    assert_eq!(file.register(pages(100, WRITE)), Ok(small));
    file.deregister(small).unwrap();
    assert_eq!(file.used(Resource::PinnedBytes), 100 * PAGE);
    file.deregister(file.kernel.handles(MR.id)[0]).unwrap();
    assert_eq!(file.used(Resource::PinnedBytes), 0);
}

#[test]
fn a_dma_buf_cannot_be_passed_off_as_a_pinned_region() {
    let file = open("");
    file.register_dma_buf(50 * PAGE).unwrap();
    let dma_buf = file.kernel.handles(MR.id)[0];
    file.kernel.inject(Injection::ReportsHandle(dma_buf));
    file.register(pages(1, WRITE)).unwrap();
    file.deregister(dma_buf).unwrap();
    assert_eq!(file.used(Resource::PinnedBytes), PAGE);
}

#[test]
fn a_call_that_commits_and_then_fails_is_charged() {
    for injection in [Injection::FaultsAfterCommit, Injection::LostAfterCommit] {
        let file = open("mrs = 1");
        file.kernel.inject(injection);
        assert!(file.register(pages(3, WRITE)).is_err());
        assert_eq!(file.used(Resource::PinnedBytes), 3 * PAGE);
        assert_refused(file.register(pages(1, WRITE)), Errno::ENOMEM, "mrs");
    }
}

#[test]
fn write_access_is_never_added_in_place() {
    let file = open("");
    let writable = file.register(pages(1, WRITE)).unwrap();
    // A read-only region that the kernel reports just like the first. The tenant forges its handle
    // to be the first's.
    file.kernel.inject(Injection::ReportsHandle(writable));
    file.register(pages(1, 0)).unwrap();
    let upgrade = |handle| file.reregister(handle, CHANGES_ACCESS, pages(1, WRITE));
    assert_refused(upgrade(writable + 1), Errno::EACCES, "register it again");
    upgrade(writable).unwrap();
    file.reregister(writable, CHANGES_ACCESS, pages(1, 0))
        .unwrap();
    assert_refused(upgrade(writable), Errno::EACCES, "register it again");
    // With a new translation the kernel pins afresh, and checks the pages' rights itself.
    let both = CHANGES_ACCESS | CHANGES_TRANSLATION;
    file.reregister(writable, both, pages(2, WRITE)).unwrap();
    file.assert_exact();
}

#[test]
fn reregistration_is_held_to_the_limit() {
    let file = open("pinned_bytes = '16KiB'");
    let handle = file.register(pages(2, WRITE)).unwrap();
    let resize = |count| file.reregister(handle, CHANGES_TRANSLATION, pages(count, WRITE));
    assert_refused(resize(5), Errno::ENOMEM, "pinned_bytes");
    for count in [4, 1] {
        resize(count).unwrap();
        assert_eq!(file.used(Resource::PinnedBytes), count * PAGE);
    }
}

/// mlx5 keeps the pages that it has pinned, whatever the new flags say.
#[test]
fn calling_a_pinned_region_on_demand_frees_nothing() {
    let file = open("");
    let handle = file.register(pages(4, WRITE)).unwrap();
    file.reregister(handle, CHANGES_ACCESS, pages(4, ON_DEMAND))
        .unwrap();
    file.assert_exact();
}

#[test]
fn queries_report_the_limits_as_maxima() {
    let maxima = |limits| {
        let response = open(limits).query_device();
        // max_qp, max_cq, max_mr and max_pd
        [52, 72, 80, 84].map(|at| u32::from_le_bytes(*response[at..].first_chunk().unwrap()))
    };
    assert_eq!(maxima("qps = 1\ncqs = 2\nmrs = 3\npds = 4"), [1, 2, 3, 4]);
    assert_eq!(maxima("qps = 2147483647"), [0x7f7f_7f7f; 4]);
}

/// Has four threads register regions of one length, which pin one page, two pages or none. Each
/// runs `between` after every registration.
fn register_same_length(file: &TestFile, between: impl Fn(u32) + Sync) {
    let register = |thread: u64| {
        let memory = Registration {
            start: thread % 2,
            ..pages(1, if thread == 3 { ON_DEMAND } else { WRITE })
        };
        for round in 0..30 {
            file.kernel.inject(match round % 3 {
                0 => Injection::FaultsAfterCommit,
                _ => Injection::ReportsHandle(round),
            });
            let _ = file.register(memory);
            between(round);
        }
    };
    std::thread::scope(|threads| {
        for thread in 0..4 {
            threads.spawn(move || register(thread));
        }
    });
}

#[test]
fn concurrent_regions_of_one_length_keep_their_own_charges() {
    let file = open("mrs = 100");
    register_same_length(&file, |_| {});
    assert_eq!(file.kernel.handles(MR.id).len(), 100);
    for handle in 0..100 {
        file.deregister(handle).unwrap();
        file.assert_exact();
    }
}

#[test]
fn destroying_guessed_handles_never_beats_a_limit() {
    let file = open("mrs = 6");
    register_same_length(&file, |round| {
        assert!(file.kernel.handles(MR.id).len() <= 6);
        let _ = file.deregister(round % 6);
    });
    assert_eq!(
        file.used(Resource::Mrs),
        file.kernel.handles(MR.id).len() as u64
    );
    assert!(file.used(Resource::PinnedBytes) >= file.kernel.pinned());
}

#[test]
fn a_region_changed_before_it_was_recorded_cannot_pass_for_a_writable_one() {
    let file = open("");
    std::thread::scope(|threads| {
        let _gate = file.kernel.return_gate.lock();
        threads.spawn(|| file.register(pages(1, 0)));
        while file.kernel.handles(MR.id).is_empty() {
            std::thread::yield_now();
        }
        file.reregister(0, CHANGES_TRANSLATION, pages(2, 0))
            .unwrap();
    });
    file.kernel.inject(Injection::ReportsHandle(0));
    file.register(pages(2, WRITE)).unwrap();
    let upgraded = file.reregister(0, CHANGES_ACCESS, pages(2, WRITE));
    assert_refused(upgraded, Errno::EACCES, "register it again");
}

/// One call in a random sequence.
#[derive(Clone, Copy, Debug)]
enum VerbsOp {
    AllocPd,
    DeallocPd(u32),
    Register(Registration),
    Reregister(u32, Registration),
    Deregister(u32),
}

/// Generates a sequence of calls, each with the way in which it ends.
fn ops() -> impl Strategy<Value = Vec<(Injection, VerbsOp)>> {
    let handle = || 0..6u32;
    let memory = || {
        let access = prop::sample::select(vec![0, WRITE, ON_DEMAND]);
        (0..2u64, 1..4u64, access).prop_map(|(start, count, access)| Registration {
            start,
            ..pages(count, access)
        })
    };
    let injection = prop_oneof![
        Just(Injection::Succeeds),
        Just(Injection::Fails),
        handle().prop_map(Injection::ReportsHandle),
        Just(Injection::FaultsBeforeCommit),
        Just(Injection::FaultsAfterCommit),
        Just(Injection::LostAfterCommit),
    ];
    let op = prop_oneof![
        Just(VerbsOp::AllocPd),
        handle().prop_map(VerbsOp::DeallocPd),
        memory().prop_map(VerbsOp::Register),
        (handle(), memory()).prop_map(|(handle, memory)| VerbsOp::Reregister(handle, memory)),
        handle().prop_map(VerbsOp::Deregister),
    ];
    prop::collection::vec((injection, op), 0..60)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        cases: 128,
        ..ProptestConfig::default()
    })]

    #[test]
    fn charges_follow_the_kernel(ops in ops()) {
        let file = open("pinned_bytes = '32KiB'\nmrs = 4\npds = 2");
        // The outcome of a re-registration that failed late is unknown, so the larger size stays charged.
        let mut is_exact = true;
        for (injection, op) in ops {
            file.kernel.inject(injection);
            let _ = match op {
                VerbsOp::AllocPd => file.alloc_pd().map(drop),
                VerbsOp::DeallocPd(handle) => file.dealloc_pd(handle),
                VerbsOp::Register(memory) => file.register(memory).map(drop),
                VerbsOp::Deregister(handle) => file.deregister(handle),
                VerbsOp::Reregister(handle, _) if !file.kernel.handles(MR.id).contains(&handle) => Ok(()),
                VerbsOp::Reregister(handle, memory) => file
                    .reregister(handle, CHANGES_TRANSLATION | CHANGES_ACCESS, memory)
                    .inspect_err(|failure| is_exact &= !failure.may_have_committed()),
            };
            file.kernel.clear_injections();
            assert!((file.kernel.pinned()..=8 * PAGE).contains(&file.used(Resource::PinnedBytes)));
            if is_exact {
                file.assert_exact();
            }
        }
        file.kernel.handles(MR.id).into_iter().for_each(|it| file.deregister(it).unwrap());
        file.kernel.handles(PD.id).into_iter().for_each(|it| file.dealloc_pd(it).unwrap());
        file.assert_exact();
    }
}
