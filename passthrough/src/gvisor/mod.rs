//! Finds the host process in which a gVisor program runs, for the parser, the process that serves the sandbox's calls.
//!
//! gVisor's kernel, the *sentry*, runs each program's address space in a host process called a *stub*. Every
//! request reaches the parser from the sentry, so a program must prove which stub is its own. It chooses a
//! secret token, and maps the page of the *marker file* that the token names. The parser *attaches* the program
//! by finding the stub with that mapping. From then on the token identifies the program's requests.

mod pins;
mod program;

use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use abi::tunnel::marker_offset;
use broker::message::Request;
use parking_lot::{Mutex, RwLock};
use proxycore::{Caller, Errno, Failure, OnReady, Programs, Token, Watch};

use crate::channel::{Broker, descriptor_of};
use crate::delegate::{Stub, unknown_layout};
use crate::delegates::Delegates;
use crate::error::cannot;
use crate::maps::{FileId, Vma, overlapping};
use crate::sys::userfault::Userfault;
use crate::threads::Threads;
use program::AttachedProgram;

/// How many buffers a sandbox's programs may have pinned at once. It bounds the parser's memory.
pub const MAX_WATCHES: u64 = 1 << 20;

/// What the parser must know about a gVisor sandbox.
pub struct GvisorConfig {
    /// How gVisor runs the sandbox's programs.
    pub platform: Platform,
    /// Logs a failure that belongs to no call.
    pub warn: fn(&str),
}

/// gVisor's platform. It decides whether a program has an address space on the host, which a delegate, the task
/// that makes the program's calls there, could share.
pub enum Platform {
    /// The systrap platform, which runs each program in a stub process.
    Systrap {
        /// The marker file, by whose mappings programs are found.
        marker: FileId,
    },
    /// A platform without delegates, where devices can only be queried. The text is the reason that other calls
    /// are refused with.
    Other(String),
}

/// Checks that this kernel can report when the sentry takes a pinned page away. The error names the fix.
pub fn check_kernel() -> io::Result<()> {
    Userfault::probe().map_err(|error| {
        io::Error::other(format!(
            "this kernel's userfaultfd cannot watch shared memory ({error}), so pinned pages would not be \
             safe under gVisor; use Linux 5.19 or later, with CONFIG_USERFAULTFD"
        ))
    })
}

/// The attached programs of one sandbox.
pub(crate) struct GvisorSandbox {
    /// What the parser was told about the sandbox.
    pub config: GvisorConfig,
    delegates: Arc<Delegates>,
    threads: Arc<Threads>,
    /// The program that was last attached in each stub, by the stub's pid, and locked during an attachment.
    /// The sentry reuses its stubs, and never ends one.
    stubs: Mutex<HashMap<u32, Arc<Mutex<Weak<AttachedProgram>>>>>,
    by_token: RwLock<HashMap<Token, Arc<AttachedProgram>>>,
    /// The programs by the id that a [`Caller`] carries.
    by_id: RwLock<HashMap<u64, Arc<AttachedProgram>>>,
    next_id: AtomicU64,
    /// How many buffers are pinned, against [`MAX_WATCHES`].
    watches: AtomicU64,
}

impl GvisorSandbox {
    /// Makes a sandbox with no attached program.
    pub fn new(
        config: GvisorConfig,
        delegates: &Arc<Delegates>,
        threads: &Arc<Threads>,
    ) -> Arc<GvisorSandbox> {
        Arc::new(GvisorSandbox {
            config,
            delegates: Arc::clone(delegates),
            threads: Arc::clone(threads),
            stubs: Mutex::default(),
            by_token: RwLock::default(),
            by_id: RwLock::default(),
            next_id: AtomicU64::new(0),
            watches: AtomicU64::new(0),
        })
    }

    /// Returns the program that a call is for. The request must have passed [`Programs::enter`].
    pub fn program_of(&self, caller: Caller) -> Result<Arc<AttachedProgram>, Failure> {
        if let Platform::Other(reason) = &self.config.platform {
            return Err(Failure::refused(Errno::EOPNOTSUPP, reason));
        }
        let program = caller
            .program
            .and_then(|id| self.by_id.read().get(&id).cloned());
        program.ok_or(Failure::Needs(proxycore::Need::Delegate))
    }

    /// Finds the stub that maps the token's page of the marker file at `address`, and gives its program the token.
    fn attach(self: &Arc<Self>, caller: Caller, token: Token, address: u64) -> Result<(), Failure> {
        let Platform::Systrap { marker } = &self.config.platform else {
            return self.program_of(caller).map(drop);
        };
        let failed = cannot("search the sandbox's stub processes");
        let marker = MarkerMapping {
            file: *marker,
            address,
            offset: marker_offset(token),
        };
        let sentry = self
            .threads
            .open(caller.tid)
            .and_then(|thread| self.threads.open(thread.process));
        let (sentry, broker) = (sentry.map_err(failed)?, &self.delegates.broker);
        let stubs = sentry.children();
        let process = stubs
            .iter()
            .copied()
            .rev()
            .find(|pid| marker.is_in(broker, *pid));
        let process = process
            .ok_or_else(|| unknown_layout("no child of its sentry has the program's memory"))?;

        let state = {
            let mut states = self.stubs.lock();
            // Forget the stubs that have died, once they make up most of the table.
            if states.len() > 2 * stubs.len() {
                states.retain(|pid, _| stubs.contains(pid));
            }
            Arc::clone(states.entry(process).or_default())
        };
        let mut last = state.lock();
        let program = match last.upgrade().filter(|program| !program.has_ended()) {
            Some(program) => program,
            None => {
                let stub = Stub::open(broker, &self.threads, process)?;
                let userfault = self.userfault_of(&stub, sentry.tid)?;
                let id = self.next_id.fetch_add(1, Ordering::Relaxed);
                AttachedProgram::start(self, id, sentry, stub, userfault)?
            }
        };
        *last = Arc::downgrade(&program);
        // The marker is checked again: the stub may have gone to another program before the watch for that began.
        program.set_token(token, || marker.is_in(broker, process))
    }

    /// Makes a stub known to the broker, and returns a copy of its userfaultfd, which it creates the first time.
    fn userfault_of(&self, stub: &Stub, sentry: u32) -> Result<Userfault, Failure> {
        let failed = cannot("give a stub process a userfaultfd");
        let request = Request::AttachStub {
            task: stub.thread.tid,
            code: stub.reserved.end,
            sentry,
        };
        let reply = self.delegates.broker.ask(request).map_err(&failed)?;
        let is_new = reply.values[0] != 0;
        let userfault = Userfault(descriptor_of(reply).map_err(&failed)?);
        if is_new {
            userfault.enable().map_err(|error| failed(error.into()))?;
        }
        Ok(userfault)
    }
}

/// The mapping that identifies a program: the page at `offset` of the marker file, mapped at `address`.
struct MarkerMapping {
    file: FileId,
    address: u64,
    offset: u64,
}

impl MarkerMapping {
    /// Whether the process `task` has this mapping. The file that is mapped at its address rules most processes out
    /// cheaply, but only `maps` shows the offset.
    fn is_in(&self, broker: &Broker, task: u32) -> bool {
        let (start, end) = (
            self.address,
            self.address
                .saturating_add(rustix::param::page_size() as u64),
        );
        let mapped = broker.ask(Request::FileOfMapping { task, start, end });
        let vmas = || {
            let maps = broker
                .ask(Request::OpenMaps { task })
                .and_then(descriptor_of)
                .ok()?;
            Vma::all_in(&mut maps.into()).ok()
        };
        let is_it = |vma: &Vma| (vma.file, vma.offset) == (self.file, self.offset);
        mapped.is_ok_and(|reply| (reply.values[0], reply.values[1]) == self.file)
            && vmas().is_some_and(|vmas| overlapping(&vmas, &(start..end)).iter().any(is_it))
    }
}

/// Implements [`Programs`] for a shared [`GvisorSandbox`].
pub(crate) struct GvisorPrograms(pub Arc<GvisorSandbox>);

impl Programs for GvisorPrograms {
    fn attach(&self, caller: Caller, token: Token, address: u64) -> Result<(), Failure> {
        self.0.attach(caller, token, address)
    }

    fn enter(&self, token: Token) -> Option<Box<dyn proxycore::Program>> {
        let program = self.0.by_token.read().get(&token).cloned()?;
        program.enter()
    }

    fn watch_file(&self, file: BorrowedFd<'_>, on_ready: OnReady) -> Result<Watch, Failure> {
        self.0.delegates.watcher.watch(file, on_ready)
    }

    fn can_attach(&self) -> bool {
        matches!(self.0.config.platform, Platform::Systrap { .. })
    }
}
