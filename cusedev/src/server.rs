//! The CUSE server: reads a channel's requests, keeps its table of open files, and calls a [`CuseNode`].
//!
//! Each request is served on the thread that read it. The pool grows so that one thread is always idle, up to
//! [`MAX_THREADS`], and shrinks again when many are.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use abi::cast::low_u32;
use parking_lot::{Mutex, RwLock};
use proxycore::{Caller, Errno};
use zerocopy::FromBytes;

use crate::channel::{BUFFER_LEN, CuseChannel};
use crate::mailbox::Mailbox;
use crate::node::{CuseNode, Ioctl, Write};
use crate::reader::{RequestReader, Taken};
use crate::reply::{Reply, Waker};
use crate::wire::{self, InHeader, IoctlIn, PollIn, TransferIn};

#[cfg(test)]
mod tests;

/// The most calls that one node serves at once. Further ones wait in the kernel, where their callers can be killed.
const MAX_THREADS: usize = 64;
/// The slack in the pool. A thread that has finished a request exits if the idle threads already number this many more
/// than half of the pool, and at least twice this many.
const SPARE_THREADS: usize = 2;

/// The state that one node's threads share.
struct CuseServer<N: CuseNode> {
    channel: Arc<CuseChannel>,
    reader: Arc<RequestReader>,
    node: N,
    /// The open files, by the handle that the kernel sends with each request.
    files: RwLock<HashMap<u64, Arc<FileEntry<N::File>>>>,
    next_file: AtomicU64,
    /// The ids of the opens and closes under way. Their interrupts are dropped, since no node would ever accept one.
    uninterruptible: Mutex<HashSet<u64>>,
    threads: Mutex<ThreadCounts>,
}

/// One entry of the table of open files.
struct FileEntry<F> {
    /// The node's state, until the file is closed. A request holds the read lock, so that a close waits for a thread
    /// that has replied but still holds the state.
    file: RwLock<Option<F>>,
    opener: Caller,
    /// Whether [`CuseNode::closed_unused`] is due if the file is closed now.
    is_unused: AtomicBool,
}

/// A file whose mailbox a thread listens to.
struct Listening<F> {
    open: Arc<FileEntry<F>>,
    mailbox: Arc<Mailbox>,
}

/// The size of the pool, and how many of its threads are waiting for a request.
struct ThreadCounts {
    all: usize,
    idle: usize,
}

/// Serves `node` in the background until the process ends or the connection is aborted.
pub fn serve<N: CuseNode>(channel: Arc<CuseChannel>, node: N) -> io::Result<()> {
    CuseServer::new(channel, node)?.spawn()
}

impl<N: CuseNode> CuseServer<N> {
    /// Returns a server that already counts its first thread, which the caller must spawn.
    fn new(channel: Arc<CuseChannel>, node: N) -> io::Result<Arc<Self>> {
        Ok(Arc::new(CuseServer {
            reader: Arc::new(RequestReader::new(&channel)?),
            channel,
            node,
            files: RwLock::default(),
            next_file: AtomicU64::new(1),
            uninterruptible: Mutex::default(),
            threads: Mutex::new(ThreadCounts { all: 1, idle: 1 }),
        }))
    }

    fn spawn(self: &Arc<Self>) -> io::Result<()> {
        let server = Arc::clone(self);
        common::threads::small_thread("cuse", 256)
            .spawn(move || server.work())
            .map(drop)
    }

    /// One thread's loop. It ends when the channel fails, or when enough other threads are idle.
    fn work(self: Arc<Self>) {
        let mut buffer = vec![0; BUFFER_LEN];
        let (mut is_spinner, mut listening) = (false, None::<Listening<N::File>>);
        while let Ok(taken) = (self.reader).next(
            &mut buffer,
            is_spinner,
            listening.as_ref().map(|it| &*it.mailbox),
        ) {
            let is_alone = self.mark_busy();
            let turn = self.reader.next_turn();
            listening = match taken {
                // While other calls are under way, polling for this one would take the CPUs from them.
                Taken::Request { len, is_in_burst } => {
                    self.serve_request(&buffer[..len], is_in_burst && is_alone, turn)
                }
                Taken::Posted { len } => {
                    listening.filter(|it| self.serve_posted(it, &buffer[..len], turn))
                }
            };
            is_spinner = self.reader.is_claimed_by(turn);
            let mut threads = self.threads.lock();
            if !is_spinner && threads.idle >= SPARE_THREADS.max(threads.all / 2) + SPARE_THREADS {
                threads.all -= 1;
                return;
            }
            threads.idle += 1;
        }
    }

    /// Serves a CUSE request. If this thread is to spin for more of a burst, it starts to listen to the file's mailbox.
    fn serve_request(
        &self,
        request: &[u8],
        is_in_burst: bool,
        turn: u64,
    ) -> Option<Listening<N::File>> {
        let (header, body) = InHeader::read_from_prefix(request).ok()?;
        let caller = Caller {
            tid: header.pid,
            uid: header.uid,
            gid: header.gid,
            is_in_burst,
            ..Caller::default()
        };
        let open = self.dispatch(&header, caller, body, turn);
        if !N::REPLIES_LAST {
            self.reader.claim(turn);
        }
        let open = open.filter(|_| is_in_burst && self.reader.is_claimed_by(turn))?;
        let mailbox = self.node.mailbox(open.file.try_read()?.as_ref()?)?;
        mailbox.listen().then_some(Listening { open, mailbox })
    }

    /// Serves a message from a mailbox. Returns whether this thread goes on listening there.
    fn serve_posted(
        &self,
        Listening { open, mailbox }: &Listening<N::File>,
        message: &[u8],
        turn: u64,
    ) -> bool {
        let is_in_burst = mailbox.is_sender_polling();
        match &*open.file.read() {
            Some(file) => self.node.posted(file, message, mailbox),
            None => mailbox.turn_away(),
        }
        self.reader.claim(turn);
        let goes_on = is_in_burst && self.reader.is_claimed_by(turn);
        mailbox.announce(goes_on);
        goes_on
    }

    /// Counts this thread as busy, and starts another if it was the last idle one. That keeps a short call, such as a
    /// doorbell, from queueing behind a long memory registration. Returns whether no other thread is busy.
    fn mark_busy(self: &Arc<Self>) -> bool {
        let mut threads = self.threads.lock();
        threads.idle -= 1;
        if threads.idle == 0 && threads.all < MAX_THREADS && self.spawn().is_ok() {
            threads.all += 1;
            threads.idle += 1;
        }
        threads.all - threads.idle == 1
    }

    /// Answers one request, and returns the open file that it was for. `turn` is from [`RequestReader::next_turn`].
    fn dispatch(
        &self,
        header: &InHeader,
        caller: Caller,
        body: &[u8],
        turn: u64,
    ) -> Option<Arc<FileEntry<N::File>>> {
        // A body starts with a file handle, except that INTERRUPT's has a request's id and OPEN's the flags.
        let first_word = u64::read_from_prefix(body).map_or(0, |(first, _)| first);
        let reader = || N::REPLIES_LAST.then(|| (Arc::clone(&self.reader), turn));
        let reply = || Reply::new(&self.channel, header.unique, reader());
        match header.opcode {
            wire::INTERRUPT
                if self.node.interrupt(first_word)
                    || self.uninterruptible.lock().contains(&first_word) => {}
            wire::INTERRUPT => reply().error(Errno::EAGAIN),
            wire::OPEN | wire::RELEASE => {
                self.uninterruptible.lock().insert(header.unique);
                match header.opcode {
                    wire::OPEN => self.open(caller, low_u32(first_word).cast_signed(), reply()),
                    _ => self.release(first_word, reply()),
                }
                self.uninterruptible.lock().remove(&header.unique);
            }
            opcode => {
                let Some(open) = self.files.read().get(&first_word).cloned() else {
                    reply().error(Errno::EBADF);
                    return None;
                };
                // A poll does not count as use, since gVisor polls each file that it opens.
                if opcode != wire::POLL {
                    open.is_unused.store(false, Ordering::Relaxed);
                }
                match &*open.file.read() {
                    Some(file) => _ = self.dispatch_to_file(file, opcode, caller, body, reply()),
                    None => reply().error(Errno::EBADF),
                }
                return Some(open);
            }
        }
        None
    }

    fn open(&self, caller: Caller, flags: i32, reply: Reply) {
        if N::IGNORES_READERS && flags & libc::O_ACCMODE == libc::O_RDONLY {
            // This answers with the handle 0, which no file has, so every later request gets EBADF.
            return reply.opened(0);
        }
        match self.node.open(caller) {
            Ok(file) => {
                let fh = self.next_file.fetch_add(1, Ordering::Relaxed);
                let open = FileEntry {
                    file: RwLock::new(Some(file)),
                    opener: caller,
                    is_unused: AtomicBool::new(flags & libc::O_ACCMODE == libc::O_RDWR),
                };
                self.files.write().insert(fh, Arc::new(open));
                reply.opened(fh);
            }
            Err(errno) => reply.error(errno),
        }
    }

    /// Closes a file. The node's state is dropped before the reply, and so before the caller's `close` returns.
    fn release(&self, handle: u64, reply: Reply) {
        let open = self.files.write().remove(&handle);
        if let Some(open) = open {
            if open.is_unused.load(Ordering::Relaxed) {
                self.node.closed_unused(open.opener);
            }
            drop(open.file.write().take());
        }
        reply.bytes(&[]);
    }

    /// Serves a request on an open file. If the body is too short, it returns `None` and drops the reply, which
    /// answers `EIO`.
    fn dispatch_to_file(
        &self,
        file: &N::File,
        opcode: u32,
        caller: Caller,
        body: &[u8],
        reply: Reply,
    ) -> Option<()> {
        match opcode {
            wire::IOCTL => match IoctlIn::read_from_prefix(body).ok()? {
                // A 32-bit program is not supported: it cannot load our 64-bit library, and the task that made calls in
                // its address space would be of another architecture.
                (ioctl, _) if ioctl.flags & wire::IOCTL_COMPAT != 0 => {
                    reply.ioctl(Err(Errno::EPERM))
                }
                (ioctl, input) => {
                    let ioctl = Ioctl {
                        caller,
                        request: ioctl.cmd,
                        address: ioctl.arg,
                        input,
                    };
                    self.node.ioctl(file, ioctl, reply);
                }
            },
            wire::WRITE => {
                let (write, bytes) = TransferIn::read_from_prefix(body).ok()?;
                let write = Write {
                    caller,
                    is_nonblocking: write.flags.cast_signed() & libc::O_NONBLOCK != 0,
                    bytes,
                };
                self.node.write(file, write, reply);
            }
            wire::READ => {
                let (read, _) = TransferIn::read_from_prefix(body).ok()?;
                self.node.read(file, read.size as usize, reply);
            }
            wire::POLL => {
                let (poll, _) = PollIn::read_from_prefix(body).ok()?;
                let waker = (poll.flags & wire::POLL_SCHEDULE_NOTIFY != 0)
                    .then(|| Waker::new(&self.channel, poll.kh));
                reply.polled(self.node.poll(file, waker));
            }
            _ => reply.error(Errno::EINVAL),
        }
        Some(())
    }
}
