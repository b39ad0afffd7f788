//! Fuzzes the two routes into a verbs session, which is one open uverbs file: `ioctl` and `write`.

use abi::verbs::IoctlHeader;
use proxycore::schema::Driver;
use proxycore::{Caller, UverbsSession};
use zerocopy::FromBytes;

use crate::choices::Choices;
use crate::memory::FlatMemory;
use crate::model::ModelGrant;
use crate::requests;

/// Opens a session, runs `step` a few times, and closes it. Returns how many calls reached the
/// host.
fn in_session(input: &[u8], step: fn(&mut Choices<'_>, &Driver, &UverbsSession)) -> usize {
    let mut choices = Choices(input);
    let model = ModelGrant::new(&mut choices);
    let session = UverbsSession::open(&model.device, Caller::default()).unwrap();
    choices.repeat(|choices| step(choices, model.device.driver, &session));
    drop(session);
    model.finish()
}

/// Sends a few `RDMA_VERBS_IOCTL` requests to a session. Returns how many calls reached the host.
pub fn ioctl(input: &[u8]) -> usize {
    in_session(input, |choices, driver, session| {
        let memory = requests::ioctl(choices, driver);
        if let Ok((header, _)) = IoctlHeader::read_from_prefix(&memory) {
            let _ = session.ioctl(&FlatMemory(memory.into()), 0, &header);
        }
    })
}

/// Writes a few legacy commands to a session. Returns how many calls reached the host.
pub fn write(input: &[u8]) -> usize {
    in_session(input, |choices, driver, session| {
        let memory = FlatMemory(vec![0; 4096].into());
        let _ = session.write(&memory, &requests::write(choices, driver));
    })
}
