//! Tests that under gVisor a region is deregistered when its memory is unmapped, and that the
//! program's handles keep their meaning afterwards.

use proxycore::Errno;
use proxycore::policy::Resource;
use proxycore::schema::objects::MR;

use crate::file::{Registration, TestFile};
use crate::kernel::{CHANGES_TRANSLATION, Injection, PAGE};
use crate::sentry::FakeSentry;
use crate::{WRITE, assert_refused, open};

/// Opens a file for a gVisor program, and returns it with the fake of gVisor's kernel.
fn in_gvisor(limits: &str) -> (TestFile, FakeSentry) {
    let (mut file, sentry) = (open(limits), FakeSentry::default());
    file.sentry = Some(sentry.clone());
    (file, sentry)
}

fn page(number: u64) -> Registration {
    Registration {
        start: number * PAGE,
        length: PAGE,
        access: WRITE,
    }
}

#[test]
fn unmapping_revokes_every_region_on_the_page_and_no_other() {
    let (file, sentry) = in_gvisor("");
    let handles = [1, 1, 2].map(|number| file.register(page(number)).unwrap());
    sentry.unmap(PAGE);
    assert_eq!(file.kernel.handles(MR.id), [handles[2]]);
    assert_eq!(file.used(Resource::PinnedBytes), PAGE);
    for handle in handles {
        file.deregister(handle).unwrap();
    }
    assert_eq!(sentry.watched(), []);
    file.assert_exact();
}

#[test]
fn a_late_deregistration_spares_the_region_that_got_the_kernels_handle() {
    let (file, sentry) = in_gvisor("");
    let old = file.register(page(1)).unwrap();
    sentry.unmap(PAGE);
    let new = file.register(page(2)).unwrap();
    assert_ne!(new, old);
    assert_refused(
        file.reregister(old, CHANGES_TRANSLATION, page(3)),
        Errno::EINVAL,
        "was revoked",
    );
    file.deregister(old).unwrap();
    assert_eq!(file.kernel.handles(MR.id), [old]);
    file.deregister(new).unwrap();
    assert_eq!(file.kernel.handles(MR.id), []);
    file.assert_exact();
}

#[test]
fn revoked_regions_count_until_they_are_deregistered() {
    let (file, sentry) = in_gvisor("mrs = 1");
    let handle = file.register(page(1)).unwrap();
    sentry.unmap(PAGE);
    assert_refused(file.register(page(2)), Errno::ENOMEM, "mrs");
    file.deregister(handle).unwrap();
    file.register(page(2)).unwrap();
}

#[test]
fn a_forged_handle_does_not_save_a_region_from_revocation() {
    let (file, sentry) = in_gvisor("");
    let decoy = file.register(page(1)).unwrap();
    file.kernel.inject(Injection::ReportsHandle(decoy));
    file.register(page(2)).unwrap();
    sentry.unmap(2 * PAGE);
    assert_eq!(file.kernel.handles(MR.id), [decoy]);
}

#[test]
fn the_watch_follows_a_region_to_its_new_memory() {
    let (file, sentry) = in_gvisor("");
    let handle = file.register(page(1)).unwrap();
    file.reregister(handle, CHANGES_TRANSLATION, page(2))
        .unwrap();
    sentry.unmap(PAGE);
    assert_eq!(file.kernel.handles(MR.id), [handle]);
    sentry.unmap(2 * PAGE);
    assert_eq!(file.kernel.handles(MR.id), []);
}

#[test]
fn pages_whose_region_is_in_doubt_take_the_context_with_them() {
    let (file, sentry) = in_gvisor("");
    let handle = file.register(page(1)).unwrap();
    file.kernel.inject(Injection::LostAfterCommit);
    assert!(
        file.reregister(handle, CHANGES_TRANSLATION, page(2))
            .is_err()
    );
    sentry.unmap(2 * PAGE);
    assert_refused(file.alloc_pd(), Errno::EIO, "the context was closed");
}
