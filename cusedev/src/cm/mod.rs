//! The node `/dev/infiniband/rdma_cm`, the RDMA connection manager.
//!
//! Each open of it is an event channel, and each `write` is a command, which a `proxycore` session checks and runs. A
//! `GET_EVENT` that must wait is parked, and is answered when an event or a signal comes.

mod pending;
mod tunnel;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use abi::{Identify, Message, Packed, RESTART};
use parking_lot::Mutex;
use proxycore::cm::{self, CmCommand, CmKind, CmSession, ConnectionManager};
use proxycore::decode::Rejected;
use proxycore::{Caller, CallerAccess, Errno, Failure, Image, ProcessAccess, TraceSubject};

use crate::access::{DirectAccess, wrapped_write};
use crate::attachments::Attachments;
use crate::packed::{PackedAccess, PackedCall};
use crate::reply::{errno_of, exchange};
use crate::{CuseNode, Ioctl, Reply, Waker, Write};
use pending::{CmRequest, Form, PendingRequests};

/// Tells whether a caller's descriptor is an open of this node. It fails with `ENOENT` if the descriptor is closed.
pub type IsOurs = Box<dyn Fn(Caller, i32) -> Result<bool, Errno> + Send + Sync>;

/// The rdma_cm node of one grant, the set of devices that a sandbox was given.
pub struct CmNode(Arc<CmState>);

/// The state of a [`CmNode`], which its open files and their event callbacks share.
struct CmState {
    manager: Arc<ConnectionManager>,
    sandbox: Arc<dyn ProcessAccess>,
    /// The host node's `st_rdev`.
    host_device: u64,
    is_ours: IsOurs,
    /// The open files, by key, for finding the one that an id (rdma_cm's counterpart of a socket) migrates from.
    files: Mutex<HashMap<u64, Arc<OpenChannel>>>,
    next_key: AtomicU64,
    pending: PendingRequests,
}

/// The state of one open of the node.
struct OpenChannel {
    /// The file's number among those of its node.
    key: u64,
    session: CmSession,
    attachments: Attachments,
    /// Wakes whoever last slept in `poll` on the file.
    waker: Mutex<Option<Waker>>,
}

impl OpenChannel {
    /// Returns the `POLL*` events that are ready, and keeps the waker for the next event.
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

/// One open of a [`CmNode`]. Dropping it closes the session.
pub struct CmFile {
    node: Arc<CmState>,
    open: Arc<OpenChannel>,
}

impl Drop for CmFile {
    fn drop(&mut self) {
        self.node.files.lock().remove(&self.open.key);
        self.open.session.close();
    }
}

impl CmNode {
    /// Returns a node whose commands go to `manager`. `host_device` is the host node's `st_rdev`.
    pub fn new(
        manager: Arc<ConnectionManager>,
        sandbox: Arc<dyn ProcessAccess>,
        host_device: u64,
        is_ours: IsOurs,
    ) -> CmNode {
        CmNode(Arc::new(CmState {
            manager,
            sandbox,
            host_device,
            is_ours,
            files: Mutex::default(),
            next_key: AtomicU64::new(0),
            pending: PendingRequests::default(),
        }))
    }
}

impl CuseNode for CmNode {
    type File = CmFile;

    fn open(&self, caller: Caller) -> Result<CmFile, Errno> {
        let (node, started) = (&self.0, Instant::now());
        let opened = node.open(caller);
        let failure = opened.as_ref().err();
        node.manager
            .finish(caller, TraceSubject::Named("open"), failure, started);
        opened.map_err(|failure| errno_of(&failure))
    }

    fn ioctl(&self, file: &CmFile, ioctl: Ioctl<'_>, reply: Reply) {
        let (node, open, caller) = (&self.0, &file.open, ioctl.caller);
        match ioctl.request {
            Identify::REQUEST => exchange(ioctl.input, reply, |asked| {
                open.attachments
                    .identify(&*node.sandbox, caller, asked, node.host_device)
            }),
            request if Packed::is_request(request) => match PackedCall::parse(ioctl.input) {
                Some(packed) if packed.head.count != 0 => {
                    let write = Write {
                        caller: caller.with_nonce(packed.head.nonce),
                        is_nonblocking: packed.head.may_wait == 0,
                        bytes: &[],
                    };
                    node.serve(open, write, Form::Packed(Box::new(packed)), reply)
                }
                _ => reply.ioctl(Err(Errno::ENOTTY)),
            },
            _ => reply.ioctl(Err(Errno::ENOTTY)),
        }
    }

    fn write(&self, file: &CmFile, write: Write<'_>, reply: Reply) {
        let form = Form::Write(write.bytes.len());
        self.0.serve(&file.open, write, form, reply);
    }

    fn poll(&self, file: &CmFile, waker: Option<Waker>) -> i16 {
        file.open.poll(waker)
    }

    fn interrupt(&self, unique: u64) -> bool {
        let Some(parked) = self.0.pending.interrupt(unique) else {
            return false;
        };
        if let Some(request) = parked {
            self.0.finish(request, Err(Errno::EINTR.into()));
        }
        true
    }
}

impl CmState {
    /// Opens a session, and arranges for its events to be delivered as they come.
    fn open(self: &Arc<CmState>, caller: Caller) -> Result<CmFile, Failure> {
        let open = Arc::new(OpenChannel {
            key: self.next_key.fetch_add(1, Ordering::Relaxed),
            session: CmSession::open(&self.manager, caller)?,
            attachments: Attachments::default(),
            waker: Mutex::default(),
        });
        let (node, watched) = (Arc::clone(self), Arc::downgrade(&open));
        open.session.watch(Arc::new(move || {
            if let Some(open) = watched.upgrade() {
                node.deliver_events(&open);
            }
        }))?;
        self.files.lock().insert(open.key, Arc::clone(&open));
        Ok(CmFile {
            node: Arc::clone(self),
            open,
        })
    }

    /// Decodes a command and runs it. The bytes of a packed one are in `form`, and not in `write`.
    fn serve(&self, open: &OpenChannel, write: Write<'_>, mut form: Form, reply: Reply) {
        let started = Instant::now();
        let command = match self.decode(open, &write, &mut form) {
            Ok(command) => command,
            Err(Rejected { operation, failure }) => {
                self.report(write.caller, operation, &failure, started);
                return reply.error(errno_of(&failure));
            }
        };
        self.pending.begin(open.key, reply.unique());
        let request = CmRequest {
            caller: write.caller,
            may_wait: command.kind() == CmKind::GetEvent && !write.is_nonblocking,
            command,
            form,
            started,
            reply,
        };
        self.attempt(open, request);
        // An event may have come just before the request was parked, or the command may have made one ready.
        self.deliver_events(open);
    }

    /// Decodes a command, if the caller's program is attached to the file: it has shown by an ioctl that it means to
    /// use the node.
    fn decode(
        &self,
        open: &OpenChannel,
        write: &Write<'_>,
        form: &mut Form,
    ) -> Result<CmCommand, Rejected> {
        let unread = |failure| Rejected {
            operation: "write",
            failure,
        };
        // A command with no pointer needs the attachment too: the kernel also refuses every command from a set-uid
        // program that inherited the file.
        let (sandbox, caller) = (&*self.sandbox, write.caller);
        match form {
            // Attaching the opener lets it migrate ids from the file.
            Form::Packed(packed) if packed.head.is_own_node != 0 => {
                match open.attachments.is_empty() {
                    true => open.attachments.attach(sandbox, caller),
                    false => Ok(()),
                }
            }
            _ => open.attachments.require(sandbox, caller),
        }
        .map_err(unread)?;
        // `of_write` would only repeat that check.
        let outer = DirectAccess::of_ioctl(sandbox, caller);
        let Form::Packed(packed) = form else {
            return cm::decode(&outer, write.bytes);
        };
        let Packed {
            argument, count, ..
        } = packed.head;
        let access = PackedAccess::new(&outer, packed);
        cm::decode(
            &access,
            &wrapped_write(&access, argument, count.into()).map_err(unread)?,
        )
    }

    /// Runs a request and answers it, or parks it until an event comes.
    fn attempt(&self, open: &OpenChannel, mut request: CmRequest) {
        let caller = request.caller;
        let outer = DirectAccess::of_ioctl(&*self.sandbox, caller);
        let access: &dyn CallerAccess = match &mut request.form {
            Form::Write(_) => &outer,
            Form::Packed(packed) => &PackedAccess::new(&outer, packed),
        };
        let result = self.perform(open, access, &mut request.command, |command| {
            if !(self.is_ours)(caller, command.old_descriptor())? {
                return Err(Errno::EINVAL.into());
            }
            self.sandbox.image(caller)
        });
        if !request.may_wait || result != Err(Errno::EAGAIN.into()) {
            self.finish(request, result);
        } else if let Some(interrupted) = self.pending.park(request) {
            self.finish(interrupted, Err(Errno::EINTR.into()));
        }
    }

    /// Runs a command without waiting for an event. `program` is called only for `MIGRATE_ID`, and returns the
    /// caller's program.
    fn perform(
        &self,
        open: &OpenChannel,
        access: &dyn CallerAccess,
        command: &mut CmCommand,
        program: impl FnOnce(&CmCommand) -> Result<Image, Failure>,
    ) -> Result<(), Failure> {
        if command.kind() != CmKind::Migrate {
            return open.session.perform(access, command);
        }
        let from = self.migration_source(&program(command)?, command.id())?;
        let result = open.session.adopt(access, &from.session, command);
        self.deliver_events(&from);
        result
    }

    /// Returns the file that an id is to leave. The command names it by a descriptor, but nothing tells which of our
    /// files a descriptor is. So this picks the file that has the id, among those to which the program is attached.
    fn migration_source(&self, program: &Image, id: u32) -> Result<Arc<OpenChannel>, Errno> {
        let files: Vec<_> = self.files.lock().values().cloned().collect();
        let has_id =
            |open: &Arc<OpenChannel>| open.attachments.contains(program) && open.session.has_id(id);
        files.into_iter().find(has_id).ok_or(Errno::EINVAL)
    }

    /// Gives the file's events to its parked requests, and wakes its pollers if any event is left.
    fn deliver_events(&self, open: &OpenChannel) {
        while open.session.has_event() {
            let Some(request) = self.pending.resume(open.key) else {
                let waker = open.waker.lock().clone();
                return waker.iter().for_each(Waker::wake);
            };
            self.attempt(open, request);
        }
    }

    /// Logs and counts a failure that came before any command could be run.
    fn report(&self, caller: Caller, operation: &'static str, failure: &Failure, started: Instant) {
        let subject = TraceSubject::Named(operation);
        self.manager.finish(caller, subject, Some(failure), started);
    }

    /// Logs and counts a request, and answers it. An interrupted ioctl asks the kernel to restart the call.
    fn finish(&self, request: CmRequest, result: Result<(), Failure>) {
        let subject = TraceSubject::Other(request.command.name(), &request.command);
        let failure = result.as_ref().err();
        self.manager
            .finish(request.caller, subject, failure, request.started);
        self.pending.end(request.reply.unique());
        match (result.map_err(|failure| errno_of(&failure)), request.form) {
            (Ok(()), Form::Write(count)) => request.reply.written(count),
            (Ok(()), Form::Packed(mut packed)) => request.reply.ioctl(Ok(packed.answer(0))),
            (Err(Errno::EINTR), Form::Packed(_)) => request.reply.ioctl(Err(Errno(RESTART))),
            (Err(errno), _) => request.reply.error(errno),
        }
    }
}
