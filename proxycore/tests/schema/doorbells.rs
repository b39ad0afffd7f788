//! What a ringer may send is what the validator would let through.

use abi::verbs::{IoctlAttr, IoctlHeader};
use proxycore::decode;
use proxycore::doorbells::{self, COUNT, STRIDE};
use proxycore::schema::{CORE_IN, Place, commands, drivers};
use zerocopy::FromBytes;

use crate::request::{Memory, bytes, driver, only};

#[test]
fn only_rxe_gets_a_ringer() {
    let suited = drivers::ALL.iter().filter(|driver| doorbells::suit(driver));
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
    // The validator would read the response's buffer, which is nowhere on purpose.
    for request in table.chunks_mut(STRIDE as usize) {
        let response = size_of::<IoctlHeader>() + 3 * size_of::<IoctlAttr>() - 8;
        assert_eq!(request[response + 7], 0xff);
        request[response..][..8].fill(0);
    }
    let memory = Memory(table);
    for handle in 0..COUNT {
        let address = handle * STRIDE;
        let (header, _) = IoctlHeader::read_from_prefix(&memory.0[address as usize..]).unwrap();
        let call = decode::ioctl(rxe, &only(&[]), &memory, address, &header).unwrap();
        assert_eq!(
            (call.name(), call.place),
            (commands::POST_SEND.name, Place::Worker)
        );
        assert_eq!(
            call.bytes(&CORE_IN),
            bytes(24, &[(8, handle as u32), (20, 56)])
        );
    }
}
