//! Fuzzes the tunnel, by which requests leave a gVisor sandbox as frames written to a file.
//!
//! It plays both the preload, our library that sends the frames, and the sentry, gVisor's kernel,
//! which can take pinned pages away.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use abi::cast::to_usize;
use abi::tunnel::{
    AnswerHeader, BYTES, FrameHeader, IN_SLOT, IOCTL, MAGIC, MemoryRange, SEND, SLOT_AREA,
    SLOT_LEN, TICKETS, TunnelKey, WRITE, answer_room,
};
use abi::verbs::RDMA_VERBS_IOCTL;
use cusedev::tunnel::{EventsNode, TunnelFile, TunnelNode};
use cusedev::{CuseNode, UverbsNode};
use parking_lot::Mutex;
use proxycore::{
    Caller, Failure, Loss, Need, OnLoss, OnReady, Program, Programs, Token, UverbsSession, Watch,
};
use zerocopy::{FromBytes, IntoBytes};

use crate::choices::Choices;
use crate::memory::FlatMemory;
use crate::model::ModelGrant;
use crate::requests;

/// The address of the program's only slot, and its words.
const SLOT: u64 = 1 << 40;
static SLOT_WORDS: [AtomicU32; SLOT_LEN / 4] = [const { AtomicU32::new(0) }; SLOT_LEN / 4];

/// A gVisor sandbox of one program, which is attached from the start.
#[derive(Clone, Default)]
struct FakeSentry {
    watches: Arc<Mutex<Vec<Weak<OnLoss>>>>,
}

impl Programs for FakeSentry {
    fn attach(&self, _: Caller, _: Token, _: u64) -> Result<(), Failure> {
        Ok(())
    }

    fn enter(&self, _: Token) -> Option<Box<dyn Program>> {
        Some(Box::new(self.clone()))
    }

    fn watch_file(&self, _: BorrowedFd<'_>, _: OnReady) -> Result<Watch, Failure> {
        Ok(Box::new(()))
    }

    fn can_attach(&self) -> bool {
        true
    }
}

impl Program for FakeSentry {
    fn id(&self) -> u64 {
        0
    }

    fn watch(
        &self,
        pages: Range<u64>,
        is_touched: bool,
        on_loss: OnLoss,
    ) -> Result<Watch, Failure> {
        assert!(pages.start < pages.end && (pages.start | pages.end).is_multiple_of(4096));
        if !is_touched {
            return Err(Failure::Needs(Need::Memory));
        }
        let watch = Arc::new(on_loss);
        self.watches.lock().push(Arc::downgrade(&watch));
        Ok(Box::new(watch))
    }

    fn take_unpinned(&self, _: usize) -> Vec<Range<u64>> {
        Vec::new()
    }

    fn shared_memory(&self) -> (u64, &[AtomicU32]) {
        (SLOT, &SLOT_WORDS)
    }
}

impl FakeSentry {
    /// Reports the loss of the pinned pages that have been watched longest, and asserts that they
    /// were unpinned.
    fn take_pages(&self) {
        let oldest = self.watches.lock().iter().find_map(Weak::upgrade);
        if let Some(watch) = oldest {
            watch(Loss::Unmapped);
            assert_eq!(Arc::strong_count(&watch), 1, "lost pages are still pinned");
        }
    }
}

/// Sends a few verbs requests through the tunnel, and sometimes takes pages away between them.
/// Returns how many calls reached the host.
pub fn tunnel(input: &[u8]) -> usize {
    let mut choices = Choices(input);
    let (model, sentry) = (ModelGrant::new(&mut choices), FakeSentry::default());
    let node = TunnelNode {
        endpoint: UverbsNode {
            device: model.device.clone(),
            sandbox: Arc::new(FlatMemory::default()),
            host_device: 0,
        },
        programs: Arc::new(sentry.clone()),
        events: EventsNode::new(&model.device.grant),
    };
    let file = node.open(Caller::default()).unwrap();
    choices.repeat(|choices| {
        let (kind, memory) = match choices.byte() % 4 {
            0 => (WRITE, requests::write(choices, model.device.driver)),
            _ => (IOCTL, requests::ioctl(choices, model.device.driver)),
        };
        call(choices, &node, &file, kind, &memory);
        if choices.rarely() {
            sentry.take_pages();
        }
    });
    drop(file);
    assert!(
        sentry
            .watches
            .lock()
            .iter()
            .all(|watch| watch.strong_count() == 0)
    );
    model.finish()
}

/// Sends one request, and repeats it with whatever memory the proxy asks for. Returns `None` if the
/// exchange ends early.
fn call(
    choices: &mut Choices<'_>,
    node: &TunnelNode<UverbsNode>,
    file: &TunnelFile<UverbsSession>,
    kind: u32,
    memory: &[u8],
) -> Option<()> {
    let key = TunnelKey {
        magic: MAGIC,
        token: [1, 2],
    };
    let mut frame = FrameHeader {
        kind,
        request: RDMA_VERBS_IOCTL,
        length: memory.len() as u64,
        ..FrameHeader::default()
    };
    let (mut regions, mut copies) = (Vec::new(), Vec::new());
    for _ in 0..8 {
        let mut bytes = [key.as_bytes(), frame.as_bytes(), &regions, &copies].concat();
        choices.damage(&mut bytes);
        // The count that the write returns is a ticket, which the read adds to its length to name
        // the answer.
        let count = node.take_frame(file, Caller::default(), &bytes).ok();
        let ticket = count.filter(|count| *count != bytes.len())?;
        assert!((1..TICKETS).contains(&ticket));
        let room = answer_room(bytes.len());
        let answer = match ticket {
            IN_SLOT => (SLOT_WORDS.iter())
                .flat_map(|word| word.load(Ordering::Relaxed).to_ne_bytes())
                .collect(),
            _ => node.take_answer(file, room + ticket).unwrap(),
        };
        assert!(answer.len() <= room);
        let (head, mut rest) = AnswerHeader::read_from_prefix(&answer).unwrap();
        for _ in 0..head.regions {
            let region;
            (region, rest) = MemoryRange::read_from_prefix(rest).unwrap();
            match region.kind {
                BYTES => rest = &rest[to_usize(region.length)..],
                SEND => {
                    copies.extend(
                        memory
                            .get(to_usize(region.address)..)?
                            .get(..to_usize(region.length))?,
                    );
                    regions.extend(region.as_bytes());
                    frame.regions += 1;
                }
                SLOT_AREA => frame.slot = choices.among(&[region.address, 0, region.address + 4]),
                _ => frame.is_touched = 1,
            }
        }
        assert!(rest.is_empty() || ticket == IN_SLOT);
        if head.errno != abi::need::MEMORY {
            break;
        }
    }
    Some(())
}
