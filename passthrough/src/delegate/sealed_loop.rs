//! Drives a delegate that runs its sealed loop, with no help from the broker. [`broker::command`] has the protocol.
//!
//! A delegate is a task that makes system calls for us in an application's address space. Its commands lie at the start
//! of the sealed half of its window, which only this process can write.

use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};

use broker::Error;
use broker::command::{self, BEGUN, BIAS, Operation, WAITING};
use broker::message::{Reply, Request};
use common::packet;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{SeekFrom, seek};
use rustix::net::{RecvFlags, SendFlags};

use crate::channel::{CHECK_INTERVAL, Channel, descriptor_of};
use crate::sys::memory::SharedWords;

/// How many words of a window the loop takes: a command, and the `msghdr` with which it receives descriptors.
pub const WORDS: usize = command::WORDS + size_of::<libc::msghdr>() / size_of::<u64>();

/// How many times each side looks for the other's next step in a burst, before it sleeps.
const POLLS: u64 = 128;

/// The parser's ends of one loop.
pub struct SealedLoop {
    /// This process's mapping of the [`WORDS`].
    words: Arc<SharedWords>,
    /// Their address in the application.
    address: u64,
    socket: OwnedFd,
    result: OwnedFd,
    wake: OwnedFd,
    done: OwnedFd,
    /// Whether polling has just failed to bring a result. The loop may be waiting for this thread's CPU, so it is let
    /// sleep once, and the kernel then wakes it on an idle one.
    has_missed: AtomicBool,
}

/// The delegate's channel to the broker, and whether to go on waiting, which is asked at each [`CHECK_INTERVAL`].
pub struct Supervision<'a> {
    pub channel: &'a Channel,
    pub may_wait: &'a mut dyn FnMut() -> bool,
}

impl Supervision<'_> {
    /// Makes a request to the broker.
    pub fn ask(&mut self, request: Request) -> Result<Reply, Error> {
        self.channel.ask(request, &[], None, &mut *self.may_wait)
    }
}

impl SealedLoop {
    /// Clears what an earlier task has left in `words`. It must come before the loop starts. `scratch` is memory that
    /// the delegate can write.
    pub fn prepare(words: &SharedWords, scratch: u64) {
        words.iter().for_each(|word| word.store(0, Relaxed));
        let header = |offset| &words[command::WORDS + offset / size_of::<u64>()];
        header(offset_of!(libc::msghdr, msg_control)).store(scratch, Relaxed);
        header(offset_of!(libc::msghdr, msg_controllen)).store(packet::CONTROL_LEN as u64, Relaxed);
    }

    /// Takes the descriptors of the broker's reply to `StartLoop`. Returns `None` if no loop was started.
    pub fn new(words: Arc<SharedWords>, address: u64, reply: Reply) -> Option<SealedLoop> {
        let [socket, result, wake, done] = reply.descriptors.try_into().ok()?;
        Some(SealedLoop {
            words,
            address,
            socket,
            result,
            wake,
            done,
            has_missed: AtomicBool::new(false),
        })
    }

    /// Sets whether both sides poll for a moment. That spares waking them, but on a shared CPU it is only in the way.
    pub fn set_polling(&self, polls: bool) {
        let polls = polls && !self.has_missed.swap(false, Relaxed);
        self.words[command::POLLS].store(if polls { POLLS } else { 0 }, Relaxed);
    }

    /// Has the delegate make one system call, and returns its raw result. It fails as a request to the broker would.
    pub fn call(
        &self,
        broker: &mut Supervision<'_>,
        operation: Operation,
        arguments: &[u64],
    ) -> Result<u64, Error> {
        seek(&self.result, SeekFrom::Start(WAITING))?;
        let values = [operation as u64]
            .into_iter()
            .chain(arguments.iter().copied());
        for (word, value) in self.words[1..command::POLLS].iter().zip(values) {
            word.store(value, Relaxed);
        }
        let sequence = self.words[0].fetch_add(1, Release) + 1;
        rustix::io::write(&self.wake, &1u64.to_ne_bytes())?;

        let polls = self.words[command::POLLS].load(Relaxed);
        // The first look is worth it even without polling: on this CPU, the loop may already have run.
        if let Some(result) = (0..=polls).find_map(|_| self.take_announced()) {
            return Ok(result);
        }
        self.has_missed.fetch_or(polls > 0, Relaxed);
        let failure = loop {
            let mut polled = [
                PollFd::new(&self.done, PollFlags::IN),
                PollFd::new(broker.channel, PollFlags::RDHUP),
            ];
            let ready = poll(
                &mut polled,
                Timespec::try_from(CHECK_INTERVAL).ok().as_ref(),
            );
            if let Some(result) = self.take_announced() {
                return Ok(result);
            } else if !polled[1].revents().is_empty() {
                break Error::Ended;
            } else if ready != Ok(0) {
                continue;
            } else if !(broker.may_wait)() {
                break Error::Lost;
            }
            // The caller cannot be frozen until it has an answer, so a frozen delegate must not be waited for.
            match broker.ask(Request::Withdraw { sequence }) {
                Ok(Reply {
                    values: [1, result, _],
                    ..
                }) => return Ok(result),
                // The broker stops answering before it kills a delegate, which may begin the call until it has died.
                Ok(_) | Err(Error::Ended) => {}
                Err(error) => break error,
            }
        };
        match (self.offset(), failure) {
            (BEGUN, Error::Ended) => Err(Error::Lost),
            (WAITING | BEGUN, failure) => Err(failure),
            (offset, _) => Ok(offset.wrapping_sub(BIAS)),
        }
    }

    /// Returns the result, if the loop has announced one. An announcement may be left over from an earlier command.
    fn take_announced(&self) -> Option<u64> {
        rustix::io::read(&self.done, &mut [0; 8]).ok()?;
        let offset = self.offset();
        (offset > BEGUN).then(|| offset.wrapping_sub(BIAS))
    }

    fn offset(&self) -> u64 {
        rustix::fs::tell(&self.result).unwrap_or(BEGUN)
    }

    /// Passes a descriptor to the delegate, and returns whether it got `number`. If this fails because the delegate is
    /// frozen, that number may or may not be open.
    pub fn give(
        &self,
        broker: &mut Supervision<'_>,
        descriptor: BorrowedFd<'_>,
        number: u32,
    ) -> Result<bool, Error> {
        if self.is_open(broker, number)? {
            return Ok(false);
        }
        packet::send(&self.socket, &[], &[descriptor], SendFlags::DONTWAIT)
            .or(Err(Error::Ended))?;
        // The header is sealed, so the kernel installs the descriptor and then fails to update it. The result therefore
        // says nothing.
        let header = self.address + (command::WORDS * size_of::<u64>()) as u64;
        let received = self.call(broker, Operation::Receive, &[0, header]);
        if received == Err(Error::Frozen) {
            // The delegate's next receive must not get this descriptor.
            let theirs = descriptor_of(broker.ask(Request::Take {
                number: command::SOCKET,
            })?)?;
            let _ = packet::receive(theirs.as_fd(), &mut [], RecvFlags::DONTWAIT);
        }
        received?;
        // Nobody else can send to the delegate, so a descriptor that has appeared under that number is ours.
        self.is_open(broker, number)
    }

    fn is_open(&self, broker: &mut Supervision<'_>, number: u32) -> Result<bool, Error> {
        Ok(self
            .call(broker, Operation::Test, &[number.into()])?
            .cast_signed()
            >= 0)
    }
}
