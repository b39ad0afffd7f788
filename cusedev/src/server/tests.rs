//! Tests of the server, which play the kernel over a socket pair.

use std::io::{Read, Write as _};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use zerocopy::IntoBytes;

use super::*;
use crate::wire::{IoctlOut, OpenOut, OutHeader};

/// How long a test waits before it fails instead of hanging.
const TIMEOUT: Duration = Duration::from_secs(60);

/// The ioctl that a [`TestNode`] answers at once.
const QUICK: u32 = 1;
/// The ioctl that blocks until the test lets it go.
const SLOW: u32 = 2;

/// A node that takes an interrupt only for a slow call that has begun.
struct TestNode<const REPLIES_LAST: bool> {
    /// Tells the test the id of each slow call that begins.
    begun: Sender<u64>,
    /// Ends each slow call that is under way, by its id.
    blocked: Mutex<HashMap<u64, Sender<Result<(), Errno>>>>,
}

impl<const LAST: bool> TestNode<LAST> {
    /// Ends a slow call, and returns whether it was under way.
    fn end(&self, unique: u64, result: Result<(), Errno>) -> bool {
        let call = self.blocked.lock().remove(&unique);
        call.is_some_and(|call| call.send(result).is_ok())
    }
}

impl<const LAST: bool> CuseNode for TestNode<LAST> {
    type File = ();

    const REPLIES_LAST: bool = LAST;

    fn open(&self, _: Caller) -> Result<(), Errno> {
        Ok(())
    }

    fn ioctl(&self, _: &(), ioctl: Ioctl<'_>, reply: Reply) {
        let mut result = Ok(());
        if ioctl.request == SLOW {
            let (sender, ended) = mpsc::channel();
            self.blocked.lock().insert(reply.unique(), sender);
            self.begun.send(reply.unique()).unwrap();
            result = ended.recv().unwrap();
        }
        reply.ioctl(result.map(|()| &[][..]));
    }

    fn write(&self, _: &(), write: Write<'_>, reply: Reply) {
        reply.written(write.bytes.len());
    }

    fn interrupt(&self, unique: u64) -> bool {
        self.end(unique, Err(Errno::EINTR))
    }
}

/// The kernel's end of a running server, with one file open.
struct FakeKernel<const REPLIES_LAST: bool> {
    socket: UnixStream,
    server: Arc<CuseServer<TestNode<REPLIES_LAST>>>,
    begun: Receiver<u64>,
    last_unique: u64,
    file: u64,
}

impl<const LAST: bool> FakeKernel<LAST> {
    fn start() -> Self {
        let (ours, theirs) = socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )
        .unwrap();
        let (sender, begun) = mpsc::channel();
        let node = TestNode {
            begun: sender,
            blocked: Mutex::default(),
        };
        let server = CuseServer::new(CuseChannel::over(theirs.into()), node).unwrap();
        server.spawn().unwrap();
        let mut kernel = FakeKernel {
            socket: ours.into(),
            server,
            begun,
            last_unique: 0,
            file: 0,
        };
        kernel.socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        kernel.send(wire::OPEN, i64::from(libc::O_RDWR).as_bytes());
        kernel.file = OpenOut::read_from_bytes(&kernel.receive().1).unwrap().fh;
        kernel
    }

    /// Sends a request, and returns its id.
    fn send(&mut self, opcode: u32, body: &[u8]) -> u64 {
        self.last_unique += 1;
        let header = InHeader {
            opcode,
            unique: self.last_unique,
            ..InHeader::default()
        };
        self.socket
            .write_all(&[header.as_bytes(), body].concat())
            .unwrap();
        self.last_unique
    }

    fn send_ioctl(&mut self, cmd: u32) -> u64 {
        let ioctl = IoctlIn {
            fh: self.file,
            cmd,
            ..IoctlIn::default()
        };
        self.send(wire::IOCTL, ioctl.as_bytes())
    }

    /// Waits until a slow call begins, and returns its id.
    fn next_begun(&self) -> u64 {
        self.begun.recv_timeout(TIMEOUT).unwrap()
    }

    fn receive(&mut self) -> (OutHeader, Vec<u8>) {
        let mut message = [0; 64];
        let len = self.socket.read(&mut message).unwrap();
        let (header, body) = OutHeader::read_from_prefix(&message[..len]).unwrap();
        assert_eq!(header.len as usize, len);
        (header, body.to_vec())
    }

    /// Returns the id of the next request to be answered, and its errno or 0.
    fn next_answer(&mut self) -> (u64, i32) {
        let (header, body) = self.receive();
        let error = IoctlOut::read_from_bytes(&body).map_or(header.error, |ioctl| ioctl.result);
        (header.unique, -error)
    }

    /// Checks that a quick call succeeds, and that nothing else is answered before it.
    fn check_quick_call(&mut self) {
        let quick = self.send_ioctl(QUICK);
        assert_eq!(self.next_answer(), (quick, 0));
    }
}

#[test]
fn a_slow_call_does_not_hold_up_another() {
    fn check<const LAST: bool>() {
        let mut kernel = FakeKernel::<LAST>::start();
        // Over many rounds, the slow call is taken both by a spinner and by a thread that slept.
        for _ in 0..50 {
            let slow = kernel.send_ioctl(SLOW);
            assert_eq!(kernel.next_begun(), slow);
            kernel.check_quick_call();
            assert!(kernel.server.node.end(slow, Ok(())));
            assert_eq!(kernel.next_answer(), (slow, 0));
        }
    }
    check::<true>();
    check::<false>();
}

#[test]
fn calls_past_the_thread_limit_wait_for_a_thread() {
    let mut kernel = FakeKernel::<true>::start();
    let mut running = Vec::new();
    for _ in 0..MAX_THREADS {
        running.push(kernel.send_ioctl(SLOW));
        kernel.next_begun();
    }
    assert_eq!(kernel.server.threads.lock().all, MAX_THREADS);
    assert_eq!(kernel.server.threads.lock().idle, 0);

    let waiting = kernel.send_ioctl(QUICK);
    let first = running.remove(0);
    kernel.server.node.end(first, Ok(()));
    assert_eq!(
        [kernel.next_answer(), kernel.next_answer()],
        [(first, 0), (waiting, 0)]
    );
    for slow in running {
        kernel.server.node.end(slow, Ok(()));
        assert_eq!(kernel.next_answer(), (slow, 0));
    }
    kernel.check_quick_call();
}

#[test]
fn an_interrupt_that_the_node_takes_gets_no_answer_of_its_own() {
    let mut kernel = FakeKernel::<false>::start();
    let slow = kernel.send_ioctl(SLOW);
    kernel.next_begun();
    kernel.send(wire::INTERRUPT, slow.as_bytes());
    assert_eq!(kernel.next_answer(), (slow, libc::EINTR));
    kernel.check_quick_call();
}

#[test]
fn an_interrupt_that_overtakes_its_request_is_asked_for_again() {
    let mut kernel = FakeKernel::<false>::start();
    let interrupt = kernel.send(wire::INTERRUPT, 1000u64.as_bytes());
    assert_eq!(kernel.next_answer(), (interrupt, libc::EAGAIN));
}

#[test]
fn malformed_requests_fail_and_the_next_call_works() {
    let mut kernel = FakeKernel::<true>::start();
    let fh = kernel.file;
    let unknown_file = IoctlIn {
        fh: fh + 1,
        ..IoctlIn::default()
    };
    let compat = IoctlIn {
        fh,
        flags: wire::IOCTL_COMPAT,
        ..IoctlIn::default()
    };
    let cases = [
        (wire::IOCTL, fh.as_bytes(), libc::EIO),
        (wire::WRITE, fh.as_bytes(), libc::EIO),
        (wire::READ, fh.as_bytes(), libc::EIO),
        (wire::POLL, fh.as_bytes(), libc::EIO),
        (wire::IOCTL, &[], libc::EBADF),
        (wire::IOCTL, unknown_file.as_bytes(), libc::EBADF),
        (wire::IOCTL, compat.as_bytes(), libc::EPERM),
        (999, fh.as_bytes(), libc::EINVAL),
    ];
    for (opcode, body, errno) in cases {
        let unique = kernel.send(opcode, body);
        assert_eq!(kernel.next_answer(), (unique, errno), "opcode {opcode}");
        kernel.check_quick_call();
    }
    // A message with no whole header has no id to answer.
    kernel
        .socket
        .write_all(&[0; size_of::<InHeader>() - 1])
        .unwrap();
    kernel.check_quick_call();
}

#[test]
fn a_closed_file_takes_no_more_calls() {
    let mut kernel = FakeKernel::<true>::start();
    let fh = kernel.file;
    let release = kernel.send(wire::RELEASE, fh.as_bytes());
    assert_eq!(kernel.next_answer(), (release, 0));
    let late = kernel.send_ioctl(QUICK);
    assert_eq!(kernel.next_answer(), (late, libc::EBADF));
}
