//! The worker's reach into a gVisor sandbox: from a token to the stub in which its program runs.
//!
//! Every request comes from the sentry, so a program must prove which address space is its own. It maps the
//! page of the marker file that its token names, which no other program can know.

mod pins;
mod program;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use abi::tunnel::marker_offset;
use parking_lot::{Mutex, RwLock};
use proxycore::{Caller, Errno, Failure, OnReady, Programs, Token, Watch};
use rustix::fs::stat;
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use crate::delegate::{Pool, Stub, unknown_layout};
use crate::maps::{FileId, Vma, file_id, overlapping};
use crate::sys::userfault::{self, Userfault};
use crate::thread::Thread;
use crate::{Watcher, trouble};
pub(crate) use program::Program;

/// How many buffers a grant's programs may have pinned at once. It bounds the worker's memory.
pub const MAX_WATCHES: u64 = 1 << 20;

/// A gVisor sandbox, as the worker is told of it.
pub struct Gvisor {
    /// The network namespace that stands for every caller's.
    pub network: File,
    pub platform: Platform,
    /// Logs what went wrong outside any call.
    pub warn: fn(&str),
}

/// Whether the sandbox's programs have an address space on the host that a delegate can share.
pub enum Platform {
    /// They have. `marker` is the file by which they are found, and `memlock` their `RLIMIT_MEMLOCK`.
    Systrap { marker: File, memlock: Option<u64> },
    /// They have not, for this reason.
    Other(String),
}

/// Fails, naming the fix, if this kernel cannot report that the sentry takes a pinned page away.
pub fn check_kernel() -> io::Result<()> {
    Userfault::probe().map_err(|error| {
        io::Error::other(format!(
            "this kernel's userfaultfd cannot watch shared memory ({error}), so pinned pages would not be \
             safe under gVisor; use Linux 5.19 or later, with CONFIG_USERFAULTFD"
        ))
    })
}

/// The attached programs of one sandbox.
pub(crate) struct Sandbox {
    pub config: Gvisor,
    pool: Arc<Pool>,
    watcher: Arc<Watcher>,
    /// By the pid of each stub that has ever been attached. The sentry pools them, and never ends one.
    stubs: Mutex<HashMap<u32, Arc<Mutex<Slot>>>>,
    by_token: RwLock<HashMap<Token, Arc<Program>>>,
    by_id: RwLock<HashMap<u64, Arc<Program>>>,
    next_id: AtomicU64,
    watches: AtomicU64,
}

/// What is known of one stub. It is locked while the stub is being attached.
#[derive(Default)]
struct Slot {
    /// The stub's thread, and the number of its userfaultfd. That lies in the sentry's descriptor table, so
    /// that it goes on holding the sentry if the worker dies.
    userfault: Option<(u32, i32)>,
    program: std::sync::Weak<Program>,
}

impl Sandbox {
    pub fn new(config: Gvisor, pool: &Arc<Pool>, watcher: &Arc<Watcher>) -> Arc<Sandbox> {
        Arc::new(Sandbox {
            config,
            pool: Arc::clone(pool),
            watcher: Arc::clone(watcher),
            stubs: Mutex::default(),
            by_token: RwLock::default(),
            by_id: RwLock::default(),
            next_id: AtomicU64::new(0),
            watches: AtomicU64::new(0),
        })
    }

    /// The program that a call is for, which must have been entered.
    pub fn program_of(&self, caller: Caller) -> Result<Arc<Program>, Failure> {
        if let Platform::Other(reason) = &self.config.platform {
            return Err(Failure::refused(Errno::EOPNOTSUPP, reason));
        }
        let program = caller
            .program
            .and_then(|id| self.by_id.read().get(&id).cloned());
        program.ok_or(Failure::Needs(proxycore::Need::Delegate))
    }

    fn attach(self: &Arc<Self>, caller: Caller, token: Token, address: u64) -> Result<(), Failure> {
        let Platform::Systrap { marker, memlock } = &self.config.platform else {
            return self.program_of(caller).map(drop);
        };
        let failed = trouble("search the sandbox's stub processes");
        let marker = Marker {
            file: file_id(marker).map_err(&failed)?,
            address,
            offset: marker_offset(token),
        };
        let sentry = Thread::open(caller.tid).and_then(|thread| Thread::open(thread.process));
        let sentry = sentry.map_err(&failed)?;
        let stubs = sentry.children().map_err(&failed)?;
        let process = stubs.iter().rev().find_map(|pid| marker.holder(*pid));
        let process = process
            .ok_or_else(|| unknown_layout("no child of its sentry has the program's memory"))?;

        let slot = {
            let mut slots = self.stubs.lock();
            if slots.len() > 2 * stubs.len() {
                slots.retain(|pid, _| stubs.contains(pid));
            }
            Arc::clone(slots.entry(process.tid).or_default())
        };
        let mut slot = slot.lock();
        let program = match slot
            .program
            .upgrade()
            .filter(|program| !program.has_ended())
        {
            Some(program) => program,
            None => {
                let stub = Arc::new(Stub::open(
                    &process,
                    memlock.unwrap_or(libc::RLIM_INFINITY),
                )?);
                let userfault = self.userfault_of(&stub, &mut slot)?;
                let id = self.next_id.fetch_add(1, Ordering::Relaxed);
                Program::start(self, id, sentry, stub, userfault)?
            }
        };
        slot.program = Arc::downgrade(&program);
        // The stub may have gone to another program before we began to watch for that.
        program.take_token(token, || marker.holder(process.tid).is_some())
    }

    fn userfault_of(&self, stub: &Arc<Stub>, slot: &mut Slot) -> Result<Userfault, Failure> {
        let failed = trouble("give a stub process a userfaultfd");
        let take = |number| {
            let file = pidfd_getfd(stub.thread.pidfd()?, number, PidfdGetfdFlags::empty())?;
            io::Result::Ok(Userfault(file))
        };
        if let Some((_, number)) = slot.userfault.filter(|(tid, _)| *tid == stub.thread.tid) {
            return take(number).map_err(failed);
        }
        let arguments = [userfault::FLAGS, 0, 0, 0, 0, 0];
        let number = self
            .pool
            .spawner
            .inject(stub, libc::SYS_userfaultfd, arguments)? as i32;
        if number < 0 {
            return Err(failed(io::Error::from_raw_os_error(-number)));
        }
        let userfault = take(number).map_err(&failed)?;
        userfault.enable().map_err(&failed)?;
        slot.userfault = Some((stub.thread.tid, number));
        Ok(userfault)
    }
}

/// One page of the marker file, at one address.
struct Marker {
    file: FileId,
    address: u64,
    offset: u64,
}

impl Marker {
    /// The process, if it has this mapping. The first look is cheap, and does not show the offset.
    fn holder(&self, pid: u32) -> Option<Thread> {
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

/// A [`Sandbox`], as the nodes use it.
pub(crate) struct Handle(pub Arc<Sandbox>);

impl Programs for Handle {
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
