//! Tests that DEVX UMEMs, which the kernel cannot describe as it does regions, keep their own charges.

use proxycore::policy::Resource::PinnedBytes;

use crate::file::{MLX5, TestFile, grant};
use crate::kernel::{Injection, PAGE};

fn open() -> TestFile {
    let grant = grant("devx_objects = 20000\n[features]\ndevx = true");
    TestFile::with_driver(&grant, MLX5).unwrap()
}

#[test]
fn more_umems_than_the_kernel_can_list_are_tracked_without_a_listing() {
    const COUNT: u32 = 16_400;
    let file = open();
    (0..COUNT).for_each(|_| file.register_umem(PAGE).unwrap());
    assert_eq!(file.used(PinnedBytes), u64::from(COUNT) * PAGE);
    (0..COUNT).for_each(|handle| file.deregister_umem(handle).unwrap());
    assert_eq!((file.used(PinnedBytes), file.kernel.listings()), (0, 0));
}

#[test]
fn a_forged_handle_does_not_move_a_umems_charge() {
    // The handles of a smaller UMEM, of a CQ, and of nothing yet.
    for forged in [0, 1, 3] {
        let file = open();
        file.register_umem(PAGE).unwrap();
        file.create_cq(1, 0, 0).unwrap();
        file.kernel.inject(Injection::ReportsHandle(forged));
        file.register_umem(100 * PAGE).unwrap();
        file.register_umem(PAGE).unwrap();
        file.destroy_cq(1).unwrap();
        for handle in [0, 3, 2] {
            file.deregister_umem(handle).unwrap();
            file.assert_exact();
        }
    }
}
