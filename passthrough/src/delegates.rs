//! Finds or makes the delegate for a caller. This joins the [`Pool`], which holds the policy, to real tasks.
//!
//! A delegate is a traced task that shares an application's address space and makes system calls for us. Nobody can
//! create a task in another process, so the broker, our privileged process, has one of these clone it:
//!
//! - a *seed*: a child that the preload, our library in the sandbox, clones and offers when a call fails with
//!   [`Need::Delegate`];
//! - under gVisor, a thread of the *stub*, the host process in which the application runs.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;

use broker::message::Request;
use common::task::Task;
use proxycore::doorbells::{RingerStart, RunningRinger};
use proxycore::schema::{CallerNeeds, Driver};
use proxycore::{Budget, Caller, Charge, Errno, Failure, Need};
use rustix::event::epoll::EventFlags;

use crate::channel::{Broker, descriptor_of};
use crate::delegate::{
    CallerIdentity, Delegate, DelegateOptions, DelegateTask, DelegatedFile, Stub, Window,
    WindowGuard, lost,
};
use crate::error::cannot;
use crate::pool::{Lease, Pool, PoolMember};
use crate::sys::rdma::ring_all;
use crate::threads::{Thread, Threads};
use crate::watcher::EventWatcher;

/// How many delegates one call tries. That is more than a process can have, so only a tenant that keeps killing them
/// reaches it.
const MAX_ATTEMPTS: usize = 64;

/// The delegates of one sandbox, including those that have become ringers.
pub struct Delegates {
    /// Holds the delegates between calls.
    pub pool: Arc<Pool<Delegate>>,
    /// The process that traces them.
    pub broker: Arc<Broker>,
    /// Notices when one has died.
    pub watcher: Arc<EventWatcher>,
    /// What keeps the windows, the memory through which delegates' calls pass, in place.
    guard: WindowGuard,
    is_gvisor: bool,
}

/// The task from which a delegate is cloned.
#[derive(Clone, Copy)]
enum Origin<'a> {
    /// The seed with this pid in the sandbox.
    Seed(u64),
    Stub(&'a Stub),
}

impl Delegates {
    /// Starts with no delegate.
    pub fn new(
        budget: &Arc<Budget>,
        broker: &Arc<Broker>,
        threads: &Arc<Threads>,
        watcher: &Arc<EventWatcher>,
        guard: WindowGuard,
        is_gvisor: bool,
    ) -> Arc<Delegates> {
        // A gVisor program keeps one delegate, so the limit on delegates bounds the number of programs.
        let min_per_process = usize::from(is_gvisor);
        Arc::new(Delegates {
            pool: Pool::new(budget, min_per_process, threads.clone()),
            broker: Arc::clone(broker),
            watcher: Arc::clone(watcher),
            guard,
            is_gvisor,
        })
    }

    /// Runs `work` with a delegate that is like the caller in what `needs` names. Fails with [`Need::Delegate`] if the
    /// preload should offer a seed for a new one.
    pub fn for_caller<T>(
        &self,
        caller: Caller,
        thread: &Thread,
        needs: CallerNeeds,
        mut work: impl FnMut(&mut Delegate) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let lease = |identity: &CallerIdentity| self.pool.lease(thread.task.process, identity);
        with_fit_delegate(caller, lease, |delegate| {
            delegate.require_fit(caller, thread, needs)?;
            work(delegate)
        })
    }

    /// Runs `work` with a delegate in a stub, and makes one if none is free.
    pub fn in_stub<T>(
        &self,
        stub: &Stub,
        work: impl FnMut(&mut Delegate) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (caller, thread) = (Caller::default(), &stub.thread);
        let lease = |identity: &CallerIdentity| loop {
            match self.pool.lease(thread.process, identity) {
                Err(Failure::Needs(Need::Delegate)) => {}
                leased => return leased,
            }
            let create = |charge, spare: &mut _| {
                self.create(caller, thread, Origin::Stub(stub), charge, spare)
            };
            if let Some(delegate) = self.pool.grow(thread.process, create)? {
                return Ok(delegate);
            }
        };
        with_fit_delegate(caller, lease, work)
    }

    /// Makes a delegate from the seed that the caller offers, and returns its pid, or 0 if the process is to
    /// use the delegates that it has. Both pids are the sandbox's. A `seed` of 0 says that the caller could
    /// clone no task.
    pub fn adopt(&self, caller: Caller, thread: &Thread, seed: u64) -> Result<u64, Failure> {
        let process = thread.task.process;
        if seed == 0 {
            let failure = cannot("clone a delegate")(broker::Error::cannot_clone(libc::EAGAIN));
            return self.pool.pause_growth(process, failure).map(|()| 0);
        }
        let create = |charge, spare: &mut Option<Window>| {
            let mut delegate =
                self.create(caller, &thread.task, Origin::Seed(seed), charge, spare)?;
            let Err(failure) = delegate.start_loop(thread) else {
                return Ok(delegate);
            };
            delegate.kill();
            *spare = delegate.is_dead().then(|| delegate.into_window());
            Err(unless_unfit(failure))
        };
        let delegate = self.pool.grow(process, create)?;
        Ok(delegate.map_or(0, |delegate| delegate.sandbox_pid))
    }

    /// Makes a ringer from the seed in `start`: a delegate that the application itself wakes to ring the
    /// doorbells of `file`.
    pub fn start_ringer(
        &self,
        caller: Caller,
        thread: &Task,
        file: &DelegatedFile,
        driver: &'static Driver,
        start: RingerStart,
    ) -> Result<RunningRinger, Failure> {
        if !self.pool.has_room_for_ringer() {
            return Err(Errno::EAGAIN.into());
        }
        let create = |charge, spare: &mut _| {
            self.create(caller, thread, Origin::Seed(start.seed), charge, spare)
        };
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

    /// Has the broker clone a task from `origin`, and sets it up as a delegate. The pool is swept when the task dies.
    fn create(
        &self,
        caller: Caller,
        thread: &Task,
        origin: Origin<'_>,
        charge: Charge,
        spare: &mut Option<Window>,
    ) -> Result<Delegate, Failure> {
        let (request, stub) = match origin {
            // No task has an id that is out of range, so the broker refuses the highest in its place.
            Origin::Seed(seed) => (
                Request::Start {
                    task: thread.tid,
                    seed: seed.try_into().unwrap_or(u32::MAX),
                },
                None,
            ),
            Origin::Stub(stub) => (Request::StartInStub { task: thread.tid }, Some(stub)),
        };
        let task = DelegateTask::new(self.broker.connect().map_err(cannot("start a delegate"))?);
        let set_up = || {
            let started = task.remote(Some(thread)).ask(request, None)?;
            let (pool, watched) = (Arc::downgrade(&self.pool), Arc::downgrade(&task));
            let on_death = move || {
                watched.upgrade().inspect(|task| task.end());
                pool.upgrade().inspect(|pool| pool.schedule_sweep());
            };
            let options = DelegateOptions {
                sandbox_pid: started.values[0],
                maps: File::from(descriptor_of(started).map_err(cannot("start a delegate"))?),
                ids: (caller.uid, caller.gid),
                guard: self.guard,
                stub,
                held: Box::new((
                    charge,
                    self.watcher
                        .watch_for(EventFlags::RDHUP, task.as_fd(), Arc::new(on_death))?,
                )),
            };
            Delegate::new(&task, thread, options, spare)
        };
        set_up().map_err(|failure| {
            // The task must have died before the preload offers another, or the two could exceed a limit on tasks.
            task.kill();
            unless_unfit(failure)
        })
    }
}

/// Converts the failure of a delegate's set-up. If that asked for another delegate, the preload would loop.
fn unless_unfit(failure: Failure) -> Failure {
    match failure {
        Failure::Needs(Need::Delegate) => lost(),
        other => other,
    }
}

/// Runs `work` with one leased delegate after another, until one turns out to be fit to make the caller's call.
fn with_fit_delegate<'a, T>(
    caller: Caller,
    lease: impl Fn(&CallerIdentity) -> Result<Lease<'a, Delegate>, Failure>,
    mut work: impl FnMut(&mut Delegate) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let mut identity = CallerIdentity {
        ids: (caller.uid, caller.gid),
        unfit: Vec::new(),
    };
    while identity.unfit.len() < MAX_ATTEMPTS {
        let mut delegate = lease(&identity)?;
        match work(&mut delegate) {
            Err(Failure::Needs(Need::Delegate)) => identity.unfit.push(delegate.sandbox_pid),
            result => return result,
        }
    }
    Err(Failure::refused(
        Errno::EIO,
        "each delegate ended before it could make the call",
    ))
}
