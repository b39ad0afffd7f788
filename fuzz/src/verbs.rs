//! The three ways into a verbs session.

use messages::tunnel::{CALL, Frame, MAGIC, MAX_LEN, Region, WANTS};
use proxycore::schema::Driver;
use proxycore::wire::IoctlHeader;
use proxycore::{Caller, Session};
use zerocopy::{FromBytes, IntoBytes};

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

/// Plays the preload: sends the frame again with whatever the worker asks for.
pub fn tunnel(input: &[u8]) -> usize {
    in_session(input, |choices, driver, session| {
        let memory = requests::ioctl(choices, driver);
        let mut frame = Frame {
            magic: MAGIC,
            kind: CALL,
            ..Frame::default()
        };
        let mut regions = Vec::new();
        for _ in 0..6 {
            let mut bytes = [frame.as_bytes(), &regions].concat();
            choices.damage(&mut bytes);
            let Ok(answer) = cusedev::tunnel::answer(session, Caller::default(), 0, &bytes) else {
                return;
            };
            assert!(answer.len() <= MAX_LEN);
            let (asked, mut rest) = Frame::read_from_prefix(&answer).unwrap();
            if asked.kind != WANTS {
                return;
            }
            for _ in 0..asked.regions {
                let region;
                (region, rest) = Region::read_from_prefix(rest).unwrap();
                let from = memory.get(region.address as usize..);
                let Some(part) = from.and_then(|from| from.get(..region.length as usize)) else {
                    return;
                };
                regions.extend([region.as_bytes(), part].concat());
                frame.regions += 1;
            }
        }
    })
}
