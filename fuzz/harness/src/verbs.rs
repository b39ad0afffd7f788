//! The two ways into a verbs session on the host's kernel.

use abi::verbs::IoctlHeader;
use proxycore::schema::Driver;
use proxycore::{Caller, UverbsSession};
use zerocopy::FromBytes;

use crate::choices::Choices;
use crate::memory::FlatMemory;
use crate::model::ModelGrant;
use crate::requests;

fn in_session(input: &[u8], step: fn(&mut Choices<'_>, &Driver, &UverbsSession)) -> usize {
    let mut choices = Choices(input);
    let model = ModelGrant::new(&mut choices);
    let session = UverbsSession::open(&model.device, Caller::default()).unwrap();
    choices.repeat(|choices| step(choices, model.device.driver, &session));
    drop(session);
    model.finish()
}

pub fn ioctl(input: &[u8]) -> usize {
    in_session(input, |choices, driver, session| {
        let memory = requests::ioctl(choices, driver);
        if let Ok((header, _)) = IoctlHeader::read_from_prefix(&memory) {
            let _ = session.ioctl(&FlatMemory(memory.into()), 0, &header);
        }
    })
}

pub fn write(input: &[u8]) -> usize {
    in_session(input, |choices, driver, session| {
        let memory = FlatMemory(vec![0; 4096].into());
        let _ = session.write(&memory, &requests::write(choices, driver));
    })
}
