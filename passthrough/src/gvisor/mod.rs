//! Finds the host process in which a gVisor program runs, for the worker, the process that serves the sandbox's calls.
//!
//! gVisor's kernel, the *sentry*, runs each program's address space in a host process called a *stub*. Every
//! request reaches the worker from the sentry, so a program must prove which stub is its own. It chooses a
//! secret token, and maps the page of the *marker file* that the token names. The worker *attaches* the program
//! by finding the stub with that mapping. From then on the token identifies the program's requests.

mod pins;
mod program;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use abi::cast::low_u32;
use abi::tunnel::marker_offset;
use parking_lot::{Mutex, RwLock};
use proxycore::{Caller, Errno, Failure, OnReady, Programs, Token, Watch};
use rustix::fs::stat;

use crate::delegate::{Stub, inject_in_stub, unknown_layout};
use crate::delegates::Delegates;
use crate::error::cannot;
use crate::maps::{FileId, Vma, file_id, overlapping};
use crate::sys::userfault::{self, Userfault};
use crate::sys::word;
use crate::thread::Thread;
use crate::watcher::EventWatcher;
use program::AttachedProgram;

/// How many buffers a sandbox's programs may have pinned at once. It bounds the worker's memory.
pub const MAX_WATCHES: u64 = 1 << 20;

/// What the worker must know about a gVisor sandbox.
pub struct GvisorConfig {
    /// The sandbox's network namespace on the host, which is used for every caller.
    pub network: File,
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
        marker: File,
        /// The `RLIMIT_MEMLOCK` of the programs' delegates, in bytes. `None` is unlimited.
        memlock: Option<u64>,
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
    /// What the worker was told about the sandbox.
    pub config: GvisorConfig,
    delegates: Arc<Delegates>,
    watcher: Arc<EventWatcher>,
    /// Each stub that has ever been attached, by pid. The sentry reuses its stubs, and never ends one.
    stubs: Mutex<HashMap<u32, Arc<Mutex<StubState>>>>,
    by_token: RwLock<HashMap<Token, Arc<AttachedProgram>>>,
    /// The programs by the id that a [`Caller`] carries.
    by_id: RwLock<HashMap<u64, Arc<AttachedProgram>>>,
    next_id: AtomicU64,
    /// How many buffers are pinned, against [`MAX_WATCHES`].
    watches: AtomicU64,
}

/// What the worker keeps about one stub from one program to the next. It is locked during an attachment.
#[derive(Default)]
struct StubState {
    /// The id of the stub's thread, and its descriptor for the userfaultfd. The descriptor lies in the sentry's table,
    /// so the file outlives the worker: an unmapping then still blocks the sentry, which cannot reuse a pinned page.
    userfault: Option<(u32, i32)>,
    /// The program that was attached last.
    program: std::sync::Weak<AttachedProgram>,
}

impl GvisorSandbox {
    /// Makes a sandbox with no attached program.
    pub fn new(
        config: GvisorConfig,
        delegates: &Arc<Delegates>,
        watcher: &Arc<EventWatcher>,
    ) -> Arc<GvisorSandbox> {
        Arc::new(GvisorSandbox {
            config,
            delegates: Arc::clone(delegates),
            watcher: Arc::clone(watcher),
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
        let Platform::Systrap { marker, memlock } = &self.config.platform else {
            return self.program_of(caller).map(drop);
        };
        let failed = cannot("search the sandbox's stub processes");
        let marker = MarkerMapping {
            file: file_id(marker).map_err(&failed)?,
            address,
            offset: marker_offset(token),
        };
        let sentry = Thread::open(caller.tid).and_then(|thread| Thread::open(thread.process));
        let sentry = sentry.map_err(&failed)?;
        let stubs = sentry.children().map_err(&failed)?;
        let process = stubs.iter().rev().find_map(|pid| marker.find_in(*pid));
        let process = process
            .ok_or_else(|| unknown_layout("no child of its sentry has the program's memory"))?;

        let state = {
            let mut states = self.stubs.lock();
            // Forget the stubs that have died, once they make up most of the table.
            if states.len() > 2 * stubs.len() {
                states.retain(|pid, _| stubs.contains(pid));
            }
            Arc::clone(states.entry(process.tid).or_default())
        };
        let mut state = state.lock();
        let program = match state
            .program
            .upgrade()
            .filter(|program| !program.has_ended())
        {
            Some(program) => program,
            None => {
                let memlock = memlock.unwrap_or(libc::RLIM_INFINITY);
                let stub = Arc::new(Stub::open(&process, memlock)?);
                let userfault = self.userfault_of(&stub, &mut state)?;
                let id = self.next_id.fetch_add(1, Ordering::Relaxed);
                AttachedProgram::start(self, id, sentry, stub, userfault)?
            }
        };
        state.program = Arc::downgrade(&program);
        // The marker is checked again: the stub may have gone to another program before the watch for that began.
        program.set_token(token, || marker.find_in(process.tid).is_some())
    }

    /// Returns the worker's copy of the stub's userfaultfd, which the stub is made to create the first time.
    fn userfault_of(&self, stub: &Arc<Stub>, state: &mut StubState) -> Result<Userfault, Failure> {
        let failed = cannot("give a stub process a userfaultfd");
        let take = |number| stub.thread.descriptor(number).map(Userfault);
        if let Some((_, number)) = state.userfault.filter(|(tid, _)| *tid == stub.thread.tid) {
            return take(number).map_err(failed);
        }
        let arguments = [userfault::FLAGS, 0, 0, 0, 0, 0];
        let spawner = &self.delegates.spawner;
        let result = inject_in_stub(spawner, stub, libc::SYS_userfaultfd, arguments)?;
        let number = low_u32(word(result)).cast_signed();
        if number < 0 {
            return Err(failed(io::Error::from_raw_os_error(-number)));
        }
        let userfault = take(number).map_err(&failed)?;
        userfault.enable().map_err(&failed)?;
        state.userfault = Some((stub.thread.tid, number));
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
    /// Returns the process `pid` if it has this mapping. The link in `map_files` rules most processes out
    /// cheaply, but only `maps` shows the offset.
    fn find_in(&self, pid: u32) -> Option<Thread> {
        let page = self.address
            ..self
                .address
                .checked_add(rustix::param::page_size() as u64)?;
        let linked = stat(format!("/proc/{pid}/{}", Vma::link(&page))).ok()?;
        if (linked.st_dev, linked.st_ino) != self.file {
            return None;
        }
        let process = Thread::open(pid).ok()?;
        let vmas = Vma::all_of(&process).ok()?;
        let is_it = |vma: &Vma| (vma.file, vma.offset) == (self.file, self.offset);
        overlapping(&vmas, &page)
            .iter()
            .any(is_it)
            .then_some(process)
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
        self.0.watcher.watch(file, on_ready)
    }

    fn can_attach(&self) -> bool {
        matches!(self.0.config.platform, Platform::Systrap { .. })
    }
}
