//! Tests that the buffers which a NIC's driver pins for a queue are charged, and under gVisor
//! watched, as regions are.

use proxycore::Errno;
use proxycore::policy::Resource::PinnedBytes;

use crate::assert_refused;
use crate::file::{BNXT_RE, MLX5, TestFile, grant};
use crate::kernel::{Injection, PAGE};
use crate::sentry::FakeSentry;

const BUFFER: u64 = 1 << 20;
const DOORBELL: u64 = 1 << 30;

fn open(limits: &str) -> TestFile {
    TestFile::with_driver(&grant(limits), MLX5).unwrap()
}

#[test]
fn a_queue_is_charged_for_its_ring_and_its_doorbell_page() {
    for limits in ["", "pinned_bytes = '1MiB'"] {
        let file = open(limits);
        // 256 entries need a ring of 512, which is eight pages.
        let handle = file.create_cq(256, BUFFER, DOORBELL + 64).unwrap();
        assert_eq!(file.used(PinnedBytes), 9 * PAGE);
        file.resize_cq(handle, 63, 2 * BUFFER).unwrap();
        assert_eq!(file.used(PinnedBytes), 2 * PAGE);
        file.destroy_cq(handle).unwrap();
        assert_eq!(file.used(PinnedBytes), 0);
    }
}

#[test]
fn bnxt_re_is_charged_for_its_rings_too() {
    let file = TestFile::with_driver(&grant("pinned_bytes = '32KiB'"), BNXT_RE).unwrap();
    let handle = file.create_cq(512, BUFFER, 0).unwrap();
    assert_eq!(file.used(PinnedBytes), 1024 * 32);
    assert_refused(file.create_cq(1, BUFFER, 0), Errno::ENOMEM, "pinned_bytes");
    file.destroy_cq(handle).unwrap();
    assert_eq!(file.used(PinnedBytes), 0);
}

#[test]
fn queues_are_held_to_the_limit_whatever_handle_comes_back() {
    let file = open("pinned_bytes = '64KiB'");
    let small = file.create_cq(1, BUFFER, DOORBELL).unwrap();
    file.kernel.inject(Injection::ReportsHandle(small));
    file.create_cq(256, BUFFER, DOORBELL).unwrap();
    file.destroy_cq(small).unwrap();
    assert_eq!(file.used(PinnedBytes), 9 * PAGE);
    assert_refused(
        file.create_cq(256, BUFFER, DOORBELL),
        Errno::ENOMEM,
        "pinned_bytes",
    );
}

#[test]
fn under_gvisor_a_queue_that_loses_its_buffer_takes_the_context_with_it() {
    let (mut file, sentry) = (open(""), FakeSentry::default());
    file.sentry = Some(sentry.clone());
    let handle = file.create_cq(1, BUFFER, DOORBELL).unwrap();
    file.resize_cq(handle, 1, 2 * BUFFER).unwrap();
    sentry.unmap(BUFFER);
    file.query_device();
    sentry.unmap(DOORBELL);
    assert_refused(
        file.destroy_cq(handle),
        Errno::EIO,
        "the context was closed",
    );
    assert_eq!((file.used(PinnedBytes), sentry.watched()), (0, vec![]));
}
