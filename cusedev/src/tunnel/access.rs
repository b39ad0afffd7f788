//! Gives `proxycore` access to a caller under gVisor. There each call comes as a frame of the tunnel (`abi::tunnel`): a
//! message that the preload, our library in the sandbox, writes to the node with copies of the call's memory.
//!
//! No address is ever followed on the host. A read is served from the copies in the frame, or else asks the preload
//! to send that memory. A write is added to the answer, for the preload to store.

use std::cell::RefCell;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU32;

use abi::tunnel::{
    AnswerHeader, BYTES, FrameHeader, MemoryRange, PINNED, SEND, SLOT_AREA, SLOT_LEN, TOUCH,
    UNPINNED,
};
use proxycore::{
    Caller, CallerAccess, Errno, Failure, Handover, Need, OnLoss, Program, Programs, Token, Watch,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::events::BoundEventFiles;
use super::frame::ParsedFrame;
use crate::mailbox::store_bytes;

/// The most unpinned ranges that one answer reports. No call pins as many, so they do not pile up.
const MAX_UNPINNED_PER_ANSWER: usize = 16;

/// The errors that gVisor's kernel (the sentry) acts on itself if a `write` fails with them. They are sent in an
/// answer instead.
const ERRNOS_HIDDEN_FROM_SENTRY: [i32; 4] = [libc::EAGAIN, libc::EINTR, libc::EFBIG, libc::EPIPE];

/// How a call's answer reaches the preload.
pub(super) enum Answer {
    /// The result of the `write` says all of it.
    None,
    /// It has been put in the frame's slot.
    InSlot,
    /// These bytes must be kept for a `read`.
    ToRead(Vec<u8>),
}

/// Access to the caller of one frame. It collects the frame's answer.
pub struct TunnelAccess<'a> {
    request: ParsedFrame<'a>,
    caller: Caller,
    /// The program that the frame's token names, or `None` if it has not attached yet, which is how its host process is
    /// found.
    program: Option<Box<dyn Program>>,
    /// Whether programs of this sandbox can attach at all.
    can_attach: bool,
    event_files: &'a BoundEventFiles,
    /// Whether the frame names an event file that can stand in for a descriptor which the call creates.
    has_fd_socket: bool,
    /// The number of regions in the answer so far, and their bytes.
    answer: RefCell<(u32, Vec<u8>)>,
}

impl<'a> TunnelAccess<'a> {
    pub(super) fn new(
        request: ParsedFrame<'a>,
        caller: Caller,
        programs: &dyn Programs,
        event_files: &'a BoundEventFiles,
        has_fd_socket: bool,
    ) -> TunnelAccess<'a> {
        let program = programs.enter(request.token);
        TunnelAccess {
            request,
            caller: Caller {
                program: program.as_ref().map(|program| program.id()),
                ..caller
            },
            program,
            can_attach: programs.can_attach(),
            event_files,
            has_fd_socket,
            answer: RefCell::default(),
        }
    }

    pub(super) fn frame(&self) -> FrameHeader {
        self.request.frame
    }

    pub(crate) fn token(&self) -> Token {
        self.request.token
    }

    /// Serves an ioctl whose argument is a message, which the answer overwrites.
    pub(super) fn exchange<M: FromBytes + IntoBytes + Immutable>(
        &self,
        answer: impl FnOnce(M) -> Result<M, Failure>,
    ) -> Result<Option<Handover>, Failure> {
        let (mut message, address) = (M::new_zeroed(), self.request.frame.argument);
        self.read(&mut [(address, message.as_mut_bytes())])?;
        self.write(&[(address, answer(message)?.as_bytes())])?;
        Ok(None)
    }

    /// Ends a call that had the error `errno`, if any, and returns its answer.
    pub(super) fn into_answer(self, errno: Option<Errno>) -> Answer {
        let unpinned = self
            .program
            .iter()
            .flat_map(|program| program.take_unpinned(MAX_UNPINNED_PER_ANSWER));
        unpinned.for_each(|pages| self.push_pages(UNPINNED, &pages));
        let errno = errno.map_or(0, |errno| errno.0);
        if self.answer.borrow().0 == 0 && !ERRNOS_HIDDEN_FROM_SENTRY.contains(&errno) {
            return Answer::None;
        }
        let slot = self.find_slot();
        let (regions, body) = self.answer.take();
        let bytes = [AnswerHeader { errno, regions }.as_bytes(), &body].concat();
        match slot.filter(|_| bytes.len() <= SLOT_LEN) {
            Some(slot) => {
                store_bytes(slot, &bytes);
                Answer::InSlot
            }
            None => Answer::ToRead(bytes),
        }
    }

    /// Returns the slot that the frame names, if that is the program's. Otherwise the answer says where those are.
    fn find_slot(&self) -> Option<&[AtomicU32]> {
        let (area, words) = self.program.as_ref()?.shared_memory();
        let mut slots = (area..)
            .step_by(SLOT_LEN)
            .zip(words.chunks_exact(SLOT_LEN / 4));
        let slot = slots.find(|(address, _)| *address == self.request.frame.slot);
        if slot.is_none() {
            self.push(SLOT_AREA, area, size_of_val(words) as u64, &[]);
        }
        slot.map(|(_, words)| words)
    }

    /// Adds a region to the answer.
    fn push(&self, kind: u64, address: u64, length: u64, bytes: &[u8]) {
        let (count, body) = &mut *self.answer.borrow_mut();
        *count += 1;
        body.extend(
            MemoryRange {
                address,
                length,
                kind,
            }
            .as_bytes(),
        );
        body.extend(bytes);
    }

    /// Adds a region that names pages, and has no bytes.
    fn push_pages(&self, kind: u64, pages: &Range<u64>) {
        self.push(kind, pages.start, pages.end - pages.start, &[]);
    }
}

impl CallerAccess for TunnelAccess<'_> {
    fn caller(&self) -> Caller {
        self.caller
    }

    fn read(&self, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure> {
        let mut result = Ok(());
        for (address, buffer) in parts {
            match self.request.copy_of(*address, buffer.len()) {
                Some(bytes) => buffer.copy_from_slice(bytes),
                None => {
                    self.push(SEND, *address, buffer.len() as u64, &[]);
                    result = Err(Failure::Needs(Need::Memory));
                }
            }
        }
        result
    }

    fn write(&self, parts: &[(u64, &[u8])]) -> Result<(), Failure> {
        for (address, bytes) in parts {
            self.push(BYTES, *address, bytes.len() as u64, bytes);
        }
        Ok(())
    }

    fn descriptor(&self, number: i32) -> Result<Option<OwnedFd>, Failure> {
        self.event_files
            .copy_of(self.request.token, number)
            .map(Some)
    }

    fn has_fd_socket(&self) -> bool {
        self.has_fd_socket
    }

    fn watch(&self, pages: Range<u64>, on_loss: OnLoss) -> Result<Option<Watch>, Failure> {
        let Some(program) = &self.program else {
            // If no program can attach, the call is refused later, with the reason, before it pins anything.
            return if self.can_attach {
                Err(Failure::Needs(Need::Delegate))
            } else {
                Ok(None)
            };
        };
        let watch = program.watch(pages.clone(), self.request.frame.is_touched != 0, on_loss);
        match &watch {
            Ok(_) => self.push_pages(PINNED, &pages),
            Err(Failure::Needs(Need::Memory)) => self.push_pages(TOUCH, &pages),
            Err(_) => {}
        }
        watch.map(Some)
    }
}
