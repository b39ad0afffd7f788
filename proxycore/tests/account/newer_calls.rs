//! Tests that what the calls newer than Linux 6.12 make and pin is charged. The guest's kernel
//! fails them all, so its tests cannot show that.

use proxycore::Errno;
use proxycore::policy::Resource::{Mrs, OtherObjects, PinnedBytes};
use proxycore::schema::ObjectType;
use proxycore::schema::objects::{COMP_CNTR, CQ, DMAH, MR};

use crate::assert_refused;
use crate::file::{TestFile, grant};
use crate::kernel::PAGE;
use crate::request::{RequestBuilder, bytes, driver};

const ADDRESS: u32 = 1 << 20;

fn open(driver_name: &str, limits: &str) -> TestFile {
    TestFile::with_driver(&grant(limits), driver(driver_name).id).unwrap()
}

/// The handle of the only object of its type.
fn only(file: &TestFile, object: ObjectType) -> u32 {
    let [handle] = file.kernel.handles(object.id)[..] else {
        panic!("there is not just one {}", object.name);
    };
    handle
}

/// An `ib_uverbs_buffer_desc` for the caller's memory.
fn memory(address: u32, length: u32) -> Vec<u8> {
    bytes(32, &[(0, 1), (16, address), (24, length)])
}

#[test]
fn the_registration_method_is_charged_for_an_address_and_not_for_a_dma_buf() {
    let file = open("mlx5", "pinned_bytes = '8KiB'");
    let region =
        |pages| RequestBuilder::named("mlx5", "METHOD_REG_MR").number("LENGTH", pages * PAGE);
    let register = |pages| file.method(&region(pages).number("REG_MR_ADDR", ADDRESS.into()));
    for _ in 0..2 {
        register(2).unwrap();
        file.assert_exact();
        assert_refused(register(1), Errno::ENOMEM, "pinned_bytes");
        file.deregister(only(&file, MR)).unwrap();
    }
    file.method(&region(100).number("REG_MR_FD", 7)).unwrap();
    assert_eq!([Mrs, PinnedBytes].map(|it| file.used(it)), [1, 0]);
}

#[test]
fn a_dma_handle_counts_until_it_is_freed() {
    let file = open("mlx5", "other_objects = 1");
    let allocate = || file.method(&RequestBuilder::named("mlx5", "DMAH_ALLOC"));
    allocate().unwrap();
    assert_refused(allocate(), Errno::ENOMEM, "other_objects");
    let free =
        RequestBuilder::named("mlx5", "DMAH_FREE").number("HANDLE", only(&file, DMAH).into());
    file.method(&free).unwrap();
    assert_eq!(file.used(OtherObjects), 0);
}

#[test]
fn a_completion_counter_is_charged_for_its_two_pages_until_it_is_destroyed() {
    let file = open("efa", "");
    let create = RequestBuilder::named("efa", "COMP_CNTR_CREATE")
        .with("COMP_BUFFER", memory(ADDRESS, 8))
        .with("ERR_BUFFER", memory(2 * ADDRESS, 8));
    file.method(&create).unwrap();
    let used = || [OtherObjects, PinnedBytes].map(|it| file.used(it));
    assert_eq!(used(), [1, 2 * PAGE]);
    let destroy = RequestBuilder::named("efa", "COMP_CNTR_DESTROY")
        .number("HANDLE", only(&file, COMP_CNTR).into());
    file.method(&destroy).unwrap();
    assert_eq!(used(), [0, 0]);
}

#[test]
fn a_cq_is_charged_for_the_callers_memory_and_not_for_a_dma_buf() {
    let cq = RequestBuilder::named("efa", "METHOD_CQ_CREATE");
    let sized = cq.clone().number("BUFFER_LENGTH", 2 * PAGE);
    for (request, pinned) in [
        (sized.clone().number("BUFFER_VA", ADDRESS.into()), 2 * PAGE),
        (cq.with("CQ_BUF_UMEM", memory(ADDRESS, 1)), PAGE),
        (sized.number("BUFFER_FD", 7), 0),
    ] {
        let file = open("efa", "");
        file.method(&request).unwrap();
        assert_eq!(file.used(PinnedBytes), pinned);
        file.destroy_cq(only(&file, CQ)).unwrap();
        assert_eq!(file.used(PinnedBytes), 0);
    }
}
