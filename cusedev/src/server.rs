//! Reads a channel's requests on as many threads as are busy, plus one, and hands them to a node.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::{Mutex, RwLock};
use proxycore::{Caller, Errno};
use zerocopy::{FromBytes, IntoBytes};

use crate::channel::{BUFFER_LEN, Channel, Reply, Waker};
use crate::intake::Intake;
use crate::wire::{self, InHeader, IoctlIn, OpenOut, PollIn, PollOut, TransferIn};

/// Past this many calls at once on one node, the rest wait in the kernel, where they can be killed.
const MAX_THREADS: usize = 64;
const MAX_IDLE_THREADS: usize = 2;

/// What `poll` says of a device that has no such operation.
pub(crate) const ALWAYS_READY: i16 =
    libc::POLLIN | libc::POLLOUT | libc::POLLRDNORM | libc::POLLWRNORM;

/// What a character device does. Calls may block: another thread takes the next request.
pub trait Node: Send + Sync + 'static {
    /// One open of the node. It is dropped at the last close, before the closer goes on.
    type File: Send + Sync;

    /// Whether each reply is the last thing that the call which was given it does.
    const REPLIES_LAST: bool = false;

    /// Whether an open that is only for reading gives a file on which every call fails. gVisor opens each node
    /// so for itself, keeps it for good, and would use up the grant's `open_files`.
    const IGNORES_READERS: bool = false;

    fn open(&self, caller: Caller) -> Result<Self::File, Errno>;

    /// A file that was opened for reading and writing has been closed, with no request in between.
    fn closed_unused(&self, _opener: Caller) {}

    fn ioctl(&self, file: &Arc<Self::File>, request: Ioctl<'_>, reply: Reply);

    fn write(&self, file: &Arc<Self::File>, request: Write<'_>, reply: Reply);

    fn read(&self, _file: &Arc<Self::File>, _most: usize, reply: Reply) {
        reply.error(Errno::EINVAL);
    }

    /// The events that are ready. With a waker, the caller is about to sleep.
    fn poll(&self, _file: &Arc<Self::File>, _waker: Option<Waker>) -> i16 {
        ALWAYS_READY
    }

    /// The caller of that request has a signal. This can come before the request, or after its reply.
    /// Returning false has the kernel send it again for as long as the request is unanswered.
    fn interrupt(&self, _unique: u64) -> bool {
        true
    }
}

pub struct Ioctl<'a> {
    pub caller: Caller,
    pub request: u32,
    pub address: u64,
    /// As many bytes of the argument as the request's number says.
    pub input: &'a [u8],
}

pub struct Write<'a> {
    pub caller: Caller,
    pub is_nonblocking: bool,
    pub bytes: &'a [u8],
}

struct Server<N: Node> {
    channel: Arc<Channel>,
    intake: Arc<Intake>,
    node: N,
    files: RwLock<HashMap<u64, Arc<Slot<N::File>>>>,
    next_file: AtomicU64,
    /// The opens and closes under way, for which no node takes an interrupt.
    uninterruptible: Mutex<HashSet<u64>>,
    threads: Mutex<Threads>,
}

struct Slot<F> {
    /// Locked for reading during a request, so that a close waits for a thread that has replied and not yet let go.
    file: RwLock<Option<Arc<F>>>,
    opener: Caller,
    is_unused: AtomicBool,
}

struct Threads {
    all: usize,
    idle: usize,
}

/// Serves `node` in the background until the process ends or the connection is aborted.
pub fn serve<N: Node>(channel: Arc<Channel>, node: N) -> io::Result<()> {
    let threads = Mutex::new(Threads { all: 1, idle: 1 });
    Arc::new(Server {
        intake: Arc::new(Intake::new(&channel)?),
        channel,
        node,
        files: RwLock::default(),
        next_file: AtomicU64::new(1),
        uninterruptible: Mutex::default(),
        threads,
    })
    .spawn()
}

impl<N: Node> Server<N> {
    fn spawn(self: &Arc<Self>) -> io::Result<()> {
        let server = Arc::clone(self);
        std::thread::Builder::new()
            .name("cuse".to_owned())
            .stack_size(256 << 10)
            .spawn(move || server.work())
            .map(drop)
    }

    fn work(self: Arc<Self>) {
        let mut buffer = vec![0; BUFFER_LEN];
        let mut is_watcher = false;
        while let Ok(len) = self
            .intake
            .next(&mut buffer, std::mem::take(&mut is_watcher))
        {
            let Ok((header, body)) = InHeader::read_from_prefix(&buffer[..len]) else {
                continue;
            };
            self.leave_one_idle();
            let turn = self.intake.next_turn();
            self.dispatch(&header, body, turn);
            if !N::REPLIES_LAST {
                self.intake.claim(turn);
            }
            is_watcher = self.intake.is_claimed_by(turn);
            let mut threads = self.threads.lock();
            if !is_watcher
                && threads.idle >= MAX_IDLE_THREADS.max(threads.all / 2) + MAX_IDLE_THREADS
            {
                threads.all -= 1;
                return;
            }
            threads.idle += 1;
        }
    }

    /// Keeps a doorbell from queueing behind a long registration.
    fn leave_one_idle(self: &Arc<Self>) {
        let mut threads = self.threads.lock();
        threads.idle -= 1;
        if threads.idle == 0 && threads.all < MAX_THREADS && self.spawn().is_ok() {
            threads.all += 1;
            threads.idle += 1;
        }
    }

    fn dispatch(&self, header: &InHeader, body: &[u8], turn: u64) {
        let caller = Caller {
            tid: header.pid,
            uid: header.uid,
            gid: header.gid,
            program: None,
        };
        // A body starts with a file handle; for INTERRUPT with a request, and for OPEN with its flags.
        let subject = u64::read_from_prefix(body).map_or(0, |(first, _)| first);
        let reply = || {
            Reply::new(
                &self.channel,
                header.unique,
                N::REPLIES_LAST.then(|| (Arc::clone(&self.intake), turn)),
            )
        };
        match header.opcode {
            wire::INTERRUPT
                if self.node.interrupt(subject)
                    || self.uninterruptible.lock().contains(&subject) => {}
            wire::INTERRUPT => reply().error(Errno::EAGAIN),
            wire::OPEN | wire::RELEASE => {
                self.uninterruptible.lock().insert(header.unique);
                match header.opcode {
                    wire::OPEN => self.open(caller, subject as i32, reply()),
                    _ => self.release(subject, reply()),
                }
                self.uninterruptible.lock().remove(&header.unique);
            }
            opcode => {
                let Some(slot) = self.files.read().get(&subject).cloned() else {
                    return reply().error(Errno::EBADF);
                };
                // gVisor polls each file that it opens.
                if opcode != wire::POLL {
                    slot.is_unused.store(false, Ordering::Relaxed);
                }
                match &*slot.file.read() {
                    Some(file) => self.on_file(file, opcode, caller, body, reply()),
                    None => reply().error(Errno::EBADF),
                }
            }
        }
    }

    fn open(&self, caller: Caller, flags: i32, reply: Reply) {
        if N::IGNORES_READERS && flags & libc::O_ACCMODE == libc::O_RDONLY {
            // No file has the handle 0.
            return reply.bytes(OpenOut::default().as_bytes());
        }
        match self.node.open(caller) {
            Ok(file) => {
                let fh = self.next_file.fetch_add(1, Ordering::Relaxed);
                let slot = Slot {
                    file: RwLock::new(Some(Arc::new(file))),
                    opener: caller,
                    is_unused: AtomicBool::new(flags & libc::O_ACCMODE == libc::O_RDWR),
                };
                self.files.write().insert(fh, Arc::new(slot));
                reply.bytes(
                    OpenOut {
                        fh,
                        ..OpenOut::default()
                    }
                    .as_bytes(),
                );
            }
            Err(errno) => reply.error(errno),
        }
    }

    fn release(&self, handle: u64, reply: Reply) {
        let slot = self.files.write().remove(&handle);
        if let Some(slot) = slot {
            if slot.is_unused.load(Ordering::Relaxed) {
                self.node.closed_unused(slot.opener);
            }
            drop(slot.file.write().take());
        }
        reply.bytes(&[]);
    }

    /// A body that is too short drops the reply, which answers EIO.
    fn on_file(&self, file: &Arc<N::File>, opcode: u32, caller: Caller, body: &[u8], reply: Reply) {
        match opcode {
            wire::IOCTL => {
                let Ok((ioctl, input)) = IoctlIn::read_from_prefix(body) else {
                    return;
                };
                if ioctl.flags & wire::IOCTL_COMPAT != 0 {
                    // A 32-bit program has no preload, and its delegate would be of another architecture.
                    return reply.ioctl(Err(Errno::EPERM));
                }
                self.node.ioctl(
                    file,
                    Ioctl {
                        caller,
                        request: ioctl.cmd,
                        address: ioctl.arg,
                        input,
                    },
                    reply,
                );
            }
            wire::WRITE => {
                let Ok((write, bytes)) = TransferIn::read_from_prefix(body) else {
                    return;
                };
                let is_nonblocking = write.flags as i32 & libc::O_NONBLOCK != 0;
                self.node.write(
                    file,
                    Write {
                        caller,
                        is_nonblocking,
                        bytes,
                    },
                    reply,
                );
            }
            wire::READ => {
                let Ok((read, _)) = TransferIn::read_from_prefix(body) else {
                    return;
                };
                self.node.read(file, read.size as usize, reply);
            }
            wire::POLL => {
                let Ok((poll, _)) = PollIn::read_from_prefix(body) else {
                    return;
                };
                let waker = (poll.flags & wire::POLL_SCHEDULE_NOTIFY != 0)
                    .then(|| Waker::new(&self.channel, poll.kh));
                let revents = self.node.poll(file, waker) as u32;
                reply.bytes(
                    PollOut {
                        revents,
                        padding: 0,
                    }
                    .as_bytes(),
                );
            }
            _ => reply.error(Errno::EINVAL),
        }
    }
}
