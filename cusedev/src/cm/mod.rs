//! `/dev/infiniband/rdma_cm`

mod tunnel;
mod waiting;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use abi::{AwaitEvent, Identify, Message, RESTART};
use parking_lot::Mutex;
use proxycore::cm::{self, Command, Kind, Manager, Session};
use proxycore::decode::Rejected;
use proxycore::{Caller, CallerAccess, Errno, Failure, Image, ProcessAccess, Subject};

use crate::access::DirectAccess;
use crate::greeting::{Attachments, errno_of, exchange};
use crate::{Ioctl, Node, Reply, Waker, Write};
use waiting::{Request, Waiting};

/// Whether a caller's descriptor is an open of this node. ENOENT if it is closed.
pub type IsOurs = Box<dyn Fn(Caller, i32) -> Result<bool, Errno> + Send + Sync>;

pub struct CmNode(Arc<Shared>);

struct Shared {
    manager: Arc<Manager>,
    sandbox: Arc<dyn ProcessAccess>,
    /// The host node's `st_rdev`.
    host_device: u64,
    is_ours: IsOurs,
    files: Mutex<HashMap<u64, Arc<Open>>>,
    next_key: AtomicU64,
    waiting: Waiting,
}

struct Open {
    key: u64,
    session: Session,
    attachments: Attachments,
    waker: Mutex<Option<Waker>>,
}

impl Open {
    fn poll(&self, waker: Option<Waker>) -> i16 {
        if waker.is_some() {
            *self.waker.lock() = waker;
        }
        match self.session.has_event() {
            true => libc::POLLIN | libc::POLLRDNORM,
            false => 0,
        }
    }
}

pub struct CmFile {
    node: Arc<Shared>,
    open: Arc<Open>,
}

impl Drop for CmFile {
    fn drop(&mut self) {
        self.node.files.lock().remove(&self.open.key);
        self.open.session.close();
    }
}

impl CmNode {
    pub fn new(
        manager: Arc<Manager>,
        sandbox: Arc<dyn ProcessAccess>,
        host_device: u64,
        is_ours: IsOurs,
    ) -> CmNode {
        CmNode(Arc::new(Shared {
            manager,
            sandbox,
            host_device,
            is_ours,
            files: Mutex::default(),
            next_key: AtomicU64::new(0),
            waiting: Waiting::default(),
        }))
    }
}

impl Node for CmNode {
    type File = CmFile;

    fn open(&self, caller: Caller) -> Result<CmFile, Errno> {
        let (node, started) = (&self.0, Instant::now());
        let opened = node.open(caller);
        let failure = opened.as_ref().err();
        node.manager
            .finish(caller, Subject::Named("open"), failure, started);
        opened.map_err(|failure| errno_of(&failure))
    }

    fn ioctl(&self, file: &Arc<CmFile>, ioctl: Ioctl<'_>, reply: Reply) {
        let Ioctl {
            caller,
            request,
            input,
            ..
        } = ioctl;
        match request {
            Identify::REQUEST => exchange(input, reply, |asked| {
                file.open
                    .attachments
                    .identify(&*self.0.sandbox, caller, asked, self.0.host_device)
            }),
            AwaitEvent::REQUEST => {
                let write = Write {
                    caller,
                    is_nonblocking: false,
                    bytes: input,
                };
                self.0.serve(&file.open, write, None, reply)
            }
            _ => reply.ioctl(Err(Errno::ENOTTY)),
        }
    }

    fn write(&self, file: &Arc<CmFile>, write: Write<'_>, reply: Reply) {
        let count = Some(write.bytes.len());
        self.0.serve(&file.open, write, count, reply);
    }

    fn poll(&self, file: &Arc<CmFile>, waker: Option<Waker>) -> i16 {
        file.open.poll(waker)
    }

    fn interrupt(&self, unique: u64) -> bool {
        let Some(parked) = self.0.waiting.interrupt(unique) else {
            return false;
        };
        if let Some(request) = parked {
            self.0.finish(request, Err(Errno::EINTR.into()));
        }
        true
    }
}

impl Shared {
    fn open(self: &Arc<Shared>, caller: Caller) -> Result<CmFile, Failure> {
        let open = Arc::new(Open {
            key: self.next_key.fetch_add(1, Ordering::Relaxed),
            session: Session::open(&self.manager, caller)?,
            attachments: Attachments::default(),
            waker: Mutex::default(),
        });
        let (node, watched) = (Arc::clone(self), Arc::downgrade(&open));
        open.session.watch(Arc::new(move || {
            if let Some(open) = watched.upgrade() {
                node.announce(&open);
            }
        }))?;
        self.files.lock().insert(open.key, Arc::clone(&open));
        Ok(CmFile {
            node: Arc::clone(self),
            open,
        })
    }

    /// `count` is as in [`Request`].
    fn serve(&self, open: &Open, write: Write<'_>, count: Option<usize>, reply: Reply) {
        let started = Instant::now();
        let command = match self.decode(open, &write) {
            Ok(command) => command,
            Err(Rejected { operation, failure }) => {
                let subject = Subject::Named(operation);
                self.manager
                    .finish(write.caller, subject, Some(&failure), started);
                return reply.error(errno_of(&failure));
            }
        };
        self.waiting.begin(open.key, reply.unique());
        let request = Request {
            caller: write.caller,
            may_wait: command.kind() == Kind::GetEvent && !write.is_nonblocking,
            command,
            count,
            started,
            reply,
        };
        self.attempt(open, request);
        // An event may have come just before it was parked, or another may now be first in line.
        self.announce(open);
    }

    fn decode(&self, open: &Open, write: &Write<'_>) -> Result<Command, Rejected> {
        let unread = |failure| Rejected {
            operation: "write",
            failure,
        };
        // Even one with no pointer: the kernel, too, takes none from a set-uid program that inherited the file.
        open.attachments
            .require(&*self.sandbox, write.caller)
            .map_err(unread)?;
        cm::decode(
            &DirectAccess::of_ioctl(&*self.sandbox, write.caller),
            write.bytes,
        )
    }

    /// Answers a request, or parks it until an event comes.
    fn attempt(&self, open: &Open, mut request: Request) {
        let access = DirectAccess::of_ioctl(&*self.sandbox, request.caller);
        let caller = request.caller;
        let result = self.perform(open, &access, &mut request.command, |command| {
            if !(self.is_ours)(caller, command.old_descriptor())? {
                return Err(Errno::EINVAL.into());
            }
            self.sandbox.image(caller)
        });
        if !request.may_wait || result != Err(Errno::EAGAIN.into()) {
            self.finish(request, result);
        } else if let Some(interrupted) = self.waiting.park(request) {
            self.finish(interrupted, Err(Errno::EINTR.into()));
        }
    }

    /// Runs a command, and waits for no event. `program` names the caller's, if an id is to be migrated.
    fn perform(
        &self,
        open: &Open,
        access: &dyn CallerAccess,
        command: &mut Command,
        program: impl FnOnce(&Command) -> Result<Image, Failure>,
    ) -> Result<(), Failure> {
        if command.kind() != Kind::Migrate {
            return open.session.perform(access, command);
        }
        let from = self.source(&program(command)?, command.id())?;
        let result = open.session.adopt(access, &from.session, command);
        self.announce(&from);
        result
    }

    /// The file that an id is to leave. Nothing tells which of our files a descriptor is, so it is the one
    /// that has the id, among those that the caller's program opened.
    fn source(&self, program: &Image, id: u32) -> Result<Arc<Open>, Errno> {
        let files: Vec<_> = self.files.lock().values().cloned().collect();
        let is_it =
            |open: &Arc<Open>| open.attachments.contains(program) && open.session.has_id(id);
        files.into_iter().find(is_it).ok_or(Errno::EINVAL)
    }

    /// Hands events to blocked callers, and wakes pollers for any that is left.
    fn announce(&self, open: &Open) {
        while open.session.has_event() {
            let Some(request) = self.waiting.resume(open.key) else {
                let waker = open.waker.lock().clone();
                return waker.iter().for_each(Waker::wake);
            };
            self.attempt(open, request);
        }
    }

    fn finish(&self, request: Request, result: Result<(), Failure>) {
        let subject = Subject::Other(request.command.name(), &request.command);
        self.manager.finish(
            request.caller,
            subject,
            result.as_ref().err(),
            request.started,
        );
        self.waiting.end(request.reply.unique());
        match (result.map_err(|failure| errno_of(&failure)), request.count) {
            (Ok(()), Some(count)) => request.reply.written(count),
            (Ok(()), None) => request.reply.ioctl(Ok(&[])),
            (Err(Errno::EINTR), None) => request.reply.ioctl(Err(Errno(RESTART))),
            (Err(errno), _) => request.reply.error(errno),
        }
    }
}
