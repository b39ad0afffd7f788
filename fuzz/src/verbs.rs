//! The two ways into a verbs session on the host's kernel.

use abi::verbs::IoctlHeader;
use proxycore::schema::Driver;
use proxycore::{Caller, Session};
use zerocopy::FromBytes;

use super::choices::Choices;
use super::model::{Memory, Model};
use super::requests;

fn in_session(input: &[u8], step: fn(&mut Choices<'_>, &Driver, &Session)) -> usize {
    let mut choices = Choices(input);
    let model = Model::new(&mut choices);
    let session = Session::open(&model.device, Caller::default()).unwrap();
    choices.repeat(|choices| step(choices, model.device.driver, &session));
    drop(session);
    model.finish()
}

pub fn ioctl(input: &[u8]) -> usize {
    in_session(input, |choices, driver, session| {
        let memory = requests::ioctl(choices, driver);
        if let Ok((header, _)) = IoctlHeader::read_from_prefix(&memory) {
            let _ = session.ioctl(&Memory(memory.into()), 0, &header);
        }
    })
}

pub fn write(input: &[u8]) -> usize {
    in_session(input, |choices, driver, session| {
        let memory = Memory(vec![0; 4096].into());
        let _ = session.write(&memory, &requests::write(choices, driver));
    })
}
