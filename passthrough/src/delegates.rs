//! Finds or makes the delegate for a caller. This joins the [`Pool`], which holds the policy, to real tasks.
//!
//! A delegate is a traced task that shares an application's address space and makes system calls for the worker, the
//! host process that serves the sandbox. The worker cannot create a task in another process, so a delegate is cloned
//! from one of these:
//!
//! - a *seed*: a child that the preload, our library in the sandbox, clones and offers when a call fails with
//!   [`Need::Delegate`];
//! - under gVisor, a thread of the *stub*, the host process in which the application runs.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use proxycore::doorbells::{RingerStart, RunningRinger};
use proxycore::policy::Resource;
use proxycore::schema::Driver;
use proxycore::{Budget, Caller, Charge, Errno, Failure, Need};

use crate::delegate::{
    CallerIdentity, Delegate, DelegateOptions, DelegatedFile, Origin, Stub, Tracer, TracerSpawner,
    Window, WindowGuard, clone_failed, not_a_seed,
};
use crate::error::cannot;
use crate::pool::{Lease, Pool};
use crate::sys::calls::share_memory;
use crate::sys::rdma::ring_all;
use crate::thread::Thread;
use crate::thread_cache::ThreadCache;

/// The delegates of one sandbox, including those that have become ringers.
pub struct Delegates {
    /// Holds the delegates between calls.
    pub pool: Arc<Pool<Delegate>>,
    /// Starts the thread that traces each delegate.
    pub spawner: TracerSpawner,
    /// What keeps the windows, the memory through which delegates' calls pass, in place.
    guard: WindowGuard,
    /// The policy's limit on pinned memory, if it sets one.
    pinned_bytes: Option<u64>,
    is_gvisor: bool,
}

impl Delegates {
    /// Starts with no delegate. Each sweep of the pool empties `threads`, so that the worker keeps no
    /// descriptors for callers that have gone.
    pub fn new(
        budget: &Arc<Budget>,
        guard: WindowGuard,
        is_gvisor: bool,
        threads: &Arc<ThreadCache>,
    ) -> io::Result<Arc<Delegates>> {
        let threads = Arc::clone(threads);
        // A gVisor program keeps one delegate, so the limit on delegates bounds the number of programs.
        let min_per_process = usize::from(is_gvisor);
        Ok(Arc::new(Delegates {
            spawner: TracerSpawner::new()?,
            pool: Pool::new(budget, min_per_process, move || threads.clear()),
            guard,
            pinned_bytes: budget.limits().explicit(Resource::PinnedBytes),
            is_gvisor,
        }))
    }

    /// Leases a delegate that has the caller's current credentials. Fails with [`Need::Delegate`] if the
    /// preload should offer a seed for a new one.
    pub fn lease(&self, caller: Caller, thread: &Thread) -> Result<Lease<'_, Delegate>, Failure> {
        let credentials = (!self.is_gvisor).then(|| thread.credentials()).transpose();
        let credentials = credentials.map_err(cannot("read the caller's credentials"))?;
        let identity = CallerIdentity {
            tid: thread.tid,
            ids: (caller.uid, caller.gid),
            credentials,
        };
        self.pool.lease(thread.process, &identity)
    }

    /// Leases a delegate in a stub, and makes one if none is free.
    pub fn lease_in_stub(&self, stub: &Arc<Stub>) -> Result<Lease<'_, Delegate>, Failure> {
        let (caller, thread) = (Caller::default(), &stub.thread);
        loop {
            match self.lease(caller, thread) {
                Err(Failure::Needs(Need::Delegate)) => {}
                leased => return leased,
            }
            let origin = Origin::Stub(Arc::clone(stub));
            let create = |charge, spare: &mut _| self.create(caller, thread, origin, charge, spare);
            if let Some(delegate) = self.pool.grow(thread.process, create)? {
                return Ok(delegate);
            }
        }
    }

    /// Makes a delegate from the seed that the caller offers, and returns its pid, or 0 if the process is to
    /// use the delegates that it has. Both pids are the sandbox's. A `seed` of 0 says that the caller could
    /// clone no task.
    pub fn adopt(&self, caller: Caller, thread: &Thread, seed: u64) -> Result<u64, Failure> {
        if seed == 0 {
            let failure = clone_failed(Errno::EAGAIN);
            return self.pool.pause_growth(thread.process, failure).map(|()| 0);
        }
        let origin = Origin::Seed(find_seed(thread, seed)?);
        let create = |charge, spare: &mut _| self.create(caller, thread, origin, charge, spare);
        let delegate = self.pool.grow(thread.process, create)?;
        Ok(delegate.map_or(0, |delegate| delegate.sandbox_pid()))
    }

    /// Makes a ringer from the seed in `start`: a delegate that the application itself wakes to ring the
    /// doorbells of `file`.
    pub fn start_ringer(
        &self,
        caller: Caller,
        thread: &Thread,
        file: &DelegatedFile,
        driver: &'static Driver,
        start: RingerStart,
    ) -> Result<RunningRinger, Failure> {
        if !self.pool.has_room_for_ringer() {
            return Err(Errno::EAGAIN.into());
        }
        let origin = Origin::Seed(find_seed(thread, start.seed)?);
        let create = |charge, spare: &mut _| self.create(caller, thread, origin, charge, spare);
        let has_few_windows = self.guard == WindowGuard::LowAddresses;
        let mut delegate = self
            .pool
            .create_ringer(thread.process, has_few_windows, create)?;
        let ringer = delegate.become_ringer(thread, file, driver, start)?;
        let file = file.downgrade();
        self.pool.add_ringer(thread.process, delegate, move || {
            if let Some(file) = file.upgrade() {
                ring_all(file.as_fd(), driver);
            }
        });
        Ok(ringer)
    }

    /// Has every delegate close its descriptor for `file`. A busy or frozen delegate does so later. Under gVisor this
    /// waits for them, with no timeout, since the pages that the file has pinned may be given away next.
    pub fn close(&self, file: &mut DelegatedFile) {
        file.mark_closed();
        self.pool.sweep();
        (self.pool).wait_while(|| self.is_gvisor && file.is_held_by_a_delegate());
    }

    /// Clones a task from `origin`, and sets it up as a delegate. The pool is swept when the task ends.
    fn create(
        &self,
        caller: Caller,
        thread: &Thread,
        origin: Origin,
        charge: Charge,
        spare: &mut Option<Window>,
    ) -> Result<Delegate, Failure> {
        let options = DelegateOptions {
            guard: self.guard,
            pinned_bytes: self.pinned_bytes,
            stub: match &origin {
                Origin::Stub(stub) => Some(Arc::clone(stub)),
                Origin::Seed(_) => None,
            },
        };
        let pool = Arc::downgrade(&self.pool);
        let on_end = move || _ = pool.upgrade().map(|pool| pool.sweep());
        let tracer = Tracer::start(&self.spawner, thread, origin, charge, on_end)?;
        Delegate::new(caller, thread, tracer, options, spare)
    }
}

/// Returns the worker's pid for the seed that `thread` offers, which must be its child and share its memory.
fn find_seed(thread: &Thread, sandbox_pid: u64) -> Result<u32, Failure> {
    let child = thread.find_child(sandbox_pid);
    child
        .map_err(cannot("list the caller's children"))?
        .filter(|seed| share_memory(thread.tid, *seed))
        .ok_or_else(not_a_seed)
}
