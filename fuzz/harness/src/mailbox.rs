//! Fuzzes the messages that a tenant posts to a uverbs node's mailbox, which does not show who sent them.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use abi::Packed;
use cusedev::{CuseNode, Mailbox, UverbsNode};
use proxycore::Caller;
use zerocopy::IntoBytes;

use crate::choices::Choices;
use crate::memory::FlatMemory;
use crate::model::ModelGrant;
use crate::requests;

/// Opens the node, and posts a few messages. None may reach the host with a call that needs its caller. Returns how
/// many calls reached it.
pub fn mailbox(input: &[u8]) -> usize {
    let mut choices = Choices(input);
    let model = ModelGrant::new(&mut choices);
    let node = UverbsNode {
        device: model.device.clone(),
        sandbox: Arc::new(FlatMemory::default()),
        host_device: 0,
    };
    let words: Vec<_> = (0..abi::mailbox::SIZE / 4)
        .map(|_| AtomicU32::new(0))
        .collect();
    let opener = Caller {
        tid: ModelGrant::ANONYMOUS,
        ..Caller::default()
    };
    let mailbox = Mailbox::new(Box::new(words), opener);
    if let Ok(file) = node.open(opener) {
        choices.repeat(|choices| {
            let (is_write, driver) = (choices.among(&[false, true]), model.device.driver);
            let mut copy = if is_write {
                requests::write(choices, driver)
            } else {
                requests::ioctl(choices, driver)
            };
            let count = if is_write {
                copy.len().try_into().unwrap()
            } else {
                0
            };
            // The rest of the copy is room for the outputs.
            copy.resize(choices.among(&[Packed::CAPACITY, copy.len()]), 0);
            let packed = Packed {
                count,
                is_own_node: choices.among(&[1, 0]),
                has_fd_socket: choices.among(&[0, 1]),
                ..Packed::default()
            };
            let mut message = [packed.as_bytes(), &copy].concat();
            choices.damage(&mut message);
            node.posted(&file, &message, &mailbox);
        });
    }
    drop(node);
    model.finish()
}
