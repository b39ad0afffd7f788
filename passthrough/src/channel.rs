//! The parser's end of its channels to the broker, the privileged process that acts on the sandbox's tasks for it.

use std::cell::RefCell;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use abi::cast::low_u32;
use broker::Error;
use broker::message::{MAX_PAYLOAD, Reply, ReplyWords, Request};
use common::packet;
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{RecvFlags, SendFlags};
use zerocopy::IntoBytes;

/// How often a thread that waits for the broker wakes to ask whether it should go on.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(25);

/// How many unused channels are kept. Each has a thread in the broker.
const MAX_IDLE_CHANNELS: usize = 4;

thread_local! {
    /// Where this thread receives the bytes of a reply.
    static PAYLOAD: RefCell<Vec<u8>> = RefCell::new(vec![0; MAX_PAYLOAD]);
}

/// The connection to the broker, which any number of threads can use at once.
pub struct Broker {
    /// The channel on which the others are asked for.
    first: Mutex<Channel>,
    idle: Mutex<Vec<Channel>>,
}

impl Broker {
    /// Wraps the socket whose other end the broker was started with.
    pub fn new(first: OwnedFd) -> Broker {
        Broker {
            first: Mutex::new(Channel(first)),
            idle: Mutex::default(),
        }
    }

    /// Makes a request, and waits for the reply with no timeout.
    pub fn ask(&self, request: Request) -> Result<Reply, Error> {
        self.ask_with(request, &[], None)
    }

    /// Makes a request that is followed by bytes, or comes with a descriptor.
    pub fn ask_with(
        &self,
        request: Request,
        payload: &[u8],
        descriptor: Option<BorrowedFd<'_>>,
    ) -> Result<Reply, Error> {
        let idle = self.idle.lock().pop();
        let channel = idle.map_or_else(|| self.connect(), Ok)?;
        let result = channel.ask(request, payload, descriptor, || true);
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE_CHANNELS && !matches!(result, Err(Error::Ended | Error::Lost)) {
            idle.push(channel);
        }
        result
    }

    /// Makes a new channel.
    pub fn connect(&self) -> Result<Channel, Error> {
        let socket = descriptor_of(self.first.lock().ask(
            Request::Connect {},
            &[],
            None,
            || true,
        )?)?;
        set_socket_timeout(&socket, Timeout::Recv, Some(CHECK_INTERVAL))?;
        Ok(Channel(socket))
    }
}

/// Takes the last descriptor of a reply.
pub fn descriptor_of(mut reply: Reply) -> Result<OwnedFd, Error> {
    reply.descriptors.pop().ok_or(Error::Kernel(libc::EBADMSG))
}

/// One channel. It takes one request at a time.
pub struct Channel(OwnedFd);

impl Channel {
    /// Makes a request, and waits for the reply. `may_wait` is called at each [`CHECK_INTERVAL`]. If that returns
    /// false the request is [`Error::Lost`], and the channel must not be used for another.
    pub fn ask(
        &self,
        request: Request,
        payload: &[u8],
        descriptor: Option<BorrowedFd<'_>>,
        mut may_wait: impl FnMut() -> bool,
    ) -> Result<Reply, Error> {
        let words = request.encode(low_u32(rustix::thread::sched_getcpu() as u64));
        let parts = [IoSlice::new(words.as_bytes()), IoSlice::new(payload)];
        packet::send(self, &parts, descriptor.as_slice(), SendFlags::empty())
            .map_err(unless_ended)?;
        loop {
            match self.receive() {
                Some(result) => return result,
                None if may_wait() => {}
                None => return Err(Error::Lost),
            }
        }
    }

    /// Receives a reply, or returns `None` if none comes in time.
    fn receive(&self) -> Option<Result<Reply, Error>> {
        let mut words = ReplyWords::default();
        PAYLOAD.with_borrow_mut(|payload| {
            let parts = &mut [
                IoSliceMut::new(words.as_mut_bytes()),
                IoSliceMut::new(payload),
            ];
            Some(match packet::receive(self, parts, RecvFlags::empty()) {
                Ok((len, descriptors)) => match len.checked_sub(size_of_val(&words)) {
                    Some(len) => words.decode(&payload[..len], descriptors),
                    None => Err(Error::Lost),
                },
                Err(Errno::AGAIN) => return None,
                Err(errno) => Err(unless_ended(errno)),
            })
        })
    }
}

/// Converts a socket's error. Two of them mean that the broker has closed the channel without reading the request.
fn unless_ended(errno: Errno) -> Error {
    match errno {
        Errno::PIPE | Errno::CONNRESET => Error::Ended,
        other => other.into(),
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
