//! The broker's end of a channel: a socket on which the parser sends one request at a time.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use common::packet;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, shutdown};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use zerocopy::IntoBytes;

use crate::Error;
use crate::message::{Reply, ReplyWords, Request, RequestWords};

/// One channel. The broker made the socket itself, so it knows that the other end is no kernel interface.
pub struct Channel(pub OwnedFd);

/// A well-formed request, and what came with it.
pub struct Received<'a> {
    /// The request.
    pub request: Request,
    /// Its descriptor, if it takes one.
    pub descriptor: Option<OwnedFd>,
    /// The bytes after it.
    pub payload: &'a [u8],
    /// The CPU on which the sender says it runs.
    pub cpu: u32,
}

impl Channel {
    /// Waits for a request, whose further bytes go to `buffer`. A malformed one is an error, which the caller answers.
    /// Returns `None` once the parser has closed the channel.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<Result<Received<'a>, Error>> {
        let mut words = RequestWords::default();
        let parts = &mut [
            IoSliceMut::new(words.as_mut_bytes()),
            IoSliceMut::new(buffer),
        ];
        let (len, mut descriptors) = match packet::receive(self, parts, RecvFlags::empty()) {
            Err(Errno::MSGSIZE) => return Some(Err(Error::invalid())),
            Ok((0, _)) | Err(_) => return None,
            Ok(received) => received,
        };
        let received = len.checked_sub(size_of_val(&words)).and_then(|len| {
            Some(Received {
                request: Request::decode(&words, descriptors.len(), len)?,
                descriptor: descriptors.pop(),
                payload: &buffer[..len],
                cpu: words.cpu,
            })
        });
        Some(received.ok_or_else(Error::invalid))
    }

    /// Answers a request. The answer is dropped if the parser has gone, or has left earlier ones unread.
    pub fn reply(&self, result: Result<Reply, Error>) {
        let (words, bytes) = ReplyWords::encode(&result);
        let descriptors = result.iter().flat_map(|reply| &reply.descriptors);
        let descriptors: Vec<_> = descriptors.map(AsFd::as_fd).collect();
        let parts = [IoSlice::new(words.as_bytes()), IoSlice::new(bytes)];
        if packet::send(self, &parts, &descriptors, SendFlags::DONTWAIT).is_err() {
            // The parser must not wait for an answer that never comes.
            let _ = shutdown(self, Shutdown::Both);
        }
    }

    /// Whether the parser has closed the channel, or will send nothing more.
    pub fn is_closed(&self) -> bool {
        let mut polled = [PollFd::new(self, PollFlags::RDHUP)];
        poll(&mut polled, Some(&Timespec::default())) == Ok(1)
    }

    /// Takes no more requests, and answers one that is waiting with [`Error::Ended`].
    pub fn stop_receiving(&self) {
        if shutdown(self, Shutdown::Read).is_ok() && self.receive(&mut []).is_some() {
            self.reply(Err(Error::Ended));
        }
    }
}

impl Received<'_> {
    /// Binds this thread to the sender's CPU, which is free while the sender waits. The scheduler would otherwise pick
    /// the program's, and then have to switch from this thread to the program's address space there.
    pub fn follow_sender(&self) {
        let (cpu, mut cpus) = (self.cpu as usize, CpuSet::new());
        if cpu < CpuSet::MAX_CPU && cpu != sched_getcpu() {
            cpus.set(cpu);
            let _ = sched_setaffinity(None, &cpus);
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
