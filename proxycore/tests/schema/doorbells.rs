//! Tests that the fixed requests of a ringer, the task that rings doorbells without the proxy, are
//! ones that the validator would accept.

use abi::cast::{low_u32, to_usize};
use abi::verbs::{IoctlAttr, IoctlHeader};
use proxycore::decode;
use proxycore::doorbells::{self, COUNT, STRIDE};
use proxycore::schema::{CORE_IN, commands, drivers};
use zerocopy::FromBytes;

use crate::request::{FlatMemory, bytes, driver, only};

#[test]
fn only_rxe_gets_a_ringer() {
    let suited = drivers::ALL
        .iter()
        .filter(|driver| doorbells::supports_ringer(driver));
    assert_eq!(
        suited.map(|driver| driver.name).collect::<Vec<_>>(),
        ["rxe"]
    );
}

#[test]
fn each_request_is_an_empty_post_to_its_own_handle() {
    let rxe = driver("rxe");
    let mut table = doorbells::requests(rxe, 0);
    assert_eq!(table.len() as u64, COUNT * STRIDE);
    // The response address is invalid on purpose. The validator would read from it, so set it to 0.
    for request in table.chunks_mut(to_usize(STRIDE)) {
        let response = size_of::<IoctlHeader>() + 3 * size_of::<IoctlAttr>() - 8;
        assert_eq!(request[response + 7], 0xff);
        request[response..][..8].fill(0);
    }
    let memory = FlatMemory(table);
    for handle in 0..COUNT {
        let address = handle * STRIDE;
        let (header, _) = IoctlHeader::read_from_prefix(&memory.0[to_usize(address)..]).unwrap();
        let call = decode::ioctl(rxe, &only(&[]), &memory, address, &header, false).unwrap();
        assert_eq!(
            (call.name(), call.needs_caller()),
            (commands::POST_SEND.name, false)
        );
        assert_eq!(
            call.bytes(&CORE_IN),
            bytes(24, &[(8, low_u32(handle)), (20, 56)])
        );
    }
}
