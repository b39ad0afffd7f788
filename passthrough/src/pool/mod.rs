//! The pool of a sandbox's delegates: which delegate serves a call, when one is added, and when one is ended.
//!
//! A delegate is a task that shares an application's address space and makes system calls for us, one at a
//! time, so the pool keeps delegates by process. Each has a *window*, the memory through which its
//! calls pass. A sealed window can never be unmapped, so the pool hands it on to the process's next delegate.
//!
//! The pool is only policy. It reaches a delegate through [`PoolMember`], which the tests fake.

mod cleanup;
mod growth;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use common::retry::Retrier;
use parking_lot::{Condvar, Mutex, MutexGuard};
use proxycore::{Budget, Failure, Need};

/// How many delegated calls of one process run at once. Further calls wait.
const MAX_PER_PROCESS: usize = 8;

/// How long a process that could clone no task uses the delegates that it has, before it is asked again.
const GROWTH_PAUSE: Duration = Duration::from_secs(5);

/// What the pool needs of a delegate.
pub trait PoolMember: Send + 'static {
    /// Describes the thread that wants a delegate.
    type Caller;
    /// What a dead delegate leaves to the next delegate of its process.
    type Window: Send;

    /// Whether the delegate may have the caller's memory and rights. Only an attempt at the call tells for sure.
    fn may_serve(&self, caller: &Self::Caller) -> bool;
    /// Whether the delegate has registered on-demand-paging regions in a file that is still open. Their page
    /// faults fail once the delegate has gone, so it must be kept.
    fn has_paging_regions(&self) -> bool;
    /// Whether the delegate has descriptors that it should close, such as for a file that has been closed.
    fn has_stale_descriptors(&self) -> bool;
    /// Has the delegate close its stale descriptors. Fails if it is frozen or has ended.
    fn close_stale_descriptors(&mut self) -> Result<(), Failure>;
    /// Whether the delegate was found frozen a moment ago.
    fn is_stalled(&self) -> bool;
    /// Whether the delegate can make no more calls. A killed task can take long to die.
    fn has_ended(&self) -> bool;
    /// Whether the delegate has died, so that the kernel no longer uses its window.
    fn is_dead(&self) -> bool;
    /// Kills the delegate, and waits a limited time for it to die.
    fn kill(&self);
    /// Takes the window of a dead delegate.
    fn into_window(self) -> Self::Window;
}

/// What the pool needs to know of the sandbox's processes.
pub trait ProcessTable: Send + Sync {
    /// Whether there is a process with this id.
    fn exists(&self, process: u32) -> bool;
    /// Forgets the processes that have gone. Each [`Pool::sweep`], the pass that cleans up after delegates, calls it.
    fn prune(&self) {}
}

/// The delegates and ringers of one sandbox.
pub struct Pool<D: PoolMember> {
    this: Weak<Pool<D>>,
    budget: Arc<Budget>,
    /// How many of a process's delegates are never evicted to make room for another.
    min_per_process: usize,
    processes: Arc<dyn ProcessTable>,
    state: Mutex<PoolState<D>>,
    /// Notified whenever a [`Reservation`] ends.
    returned: Condvar,
    /// Repeats the sweep while a delegate is frozen or dying.
    sweeper: Arc<Retrier>,
}

/// What the pool's lock guards. Each `u32` is the id of an application's process.
struct PoolState<D: PoolMember> {
    /// The delegates that wait for a call, most recently used last.
    idle: HashMap<u32, Vec<IdleDelegate<D>>>,
    /// How many delegates are in a call, or are being made or ended.
    busy: HashMap<u32, usize>,
    /// When a process last failed to clone a task.
    growth_paused: HashMap<u32, Instant>,
    ringers: Vec<RingerEntry<D>>,
    /// The delegates that were killed and have not died. The kernel may still be reading their windows.
    dying: Vec<(u32, D)>,
    /// The windows of dead delegates, newest first.
    spare_windows: VecDeque<(u32, D::Window)>,
}

struct IdleDelegate<D> {
    delegate: D,
    last_used: Instant,
}

/// A ringer: a delegate that takes no calls, and rings one file's doorbells when the application wakes it.
struct RingerEntry<D> {
    process: u32,
    delegate: D,
    /// Rings, from the worker, every doorbell that the ringer could have left pending.
    ring_all: Box<dyn FnOnce() + Send>,
}

impl<D: PoolMember> PoolState<D> {
    fn busy(&self, process: u32) -> usize {
        self.busy.get(&process).copied().unwrap_or(0)
    }

    fn idle(&self, process: u32) -> &[IdleDelegate<D>] {
        self.idle.get(&process).map_or(&[], Vec::as_slice)
    }

    /// Counts a process's busy and idle delegates.
    fn count(&self, process: u32) -> usize {
        self.busy(process) + self.idle(process).len()
    }
}

/// Counts one delegate of a process as busy until it is dropped. Dropping it takes the pool's lock.
struct Reservation<'a, D: PoolMember> {
    pool: &'a Pool<D>,
    process: u32,
}

impl<'a, D: PoolMember> Reservation<'a, D> {
    fn new(pool: &'a Pool<D>, state: &mut PoolState<D>, process: u32) -> Self {
        *state.busy.entry(process).or_default() += 1;
        Reservation { pool, process }
    }

    /// Makes the delegate idle once it has closed its stale descriptors, or retires it if it has ended. A
    /// frozen delegate becomes idle as it is, and a later sweep comes back to it.
    fn give_back(self, mut delegate: D) {
        let last_used = Instant::now();
        loop {
            let is_frozen = delegate.close_stale_descriptors().is_err() || delegate.is_stalled();
            let mut state = self.pool.state.lock();
            // Both checks are made under the lock, so that a concurrent sweep either finds the delegate idle
            // or has nothing to do for it.
            if delegate.has_ended() {
                drop(state);
                return self.retire(delegate);
            }
            if is_frozen || !delegate.has_stale_descriptors() {
                let idle = state.idle.entry(self.process).or_default();
                idle.push(IdleDelegate {
                    delegate,
                    last_used,
                });
                drop(state);
                if is_frozen {
                    self.pool.schedule_sweep();
                }
                return;
            }
        }
    }

    fn retire(self, delegate: D) {
        self.pool.retire(self.process, delegate);
    }
}

impl<D: PoolMember> Drop for Reservation<'_, D> {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        match state.busy(self.process) {
            0 | 1 => state.busy.remove(&self.process),
            more => state.busy.insert(self.process, more - 1),
        };
        self.pool.returned.notify_all();
    }
}

/// The exclusive use of one delegate. Dropping the lease gives the delegate back to the pool.
pub struct Lease<'a, D: PoolMember>(Option<(Reservation<'a, D>, D)>);

impl<D: PoolMember> Deref for Lease<'_, D> {
    type Target = D;

    fn deref(&self) -> &D {
        &self.0.as_ref().expect("only `drop` empties a lease").1
    }
}

impl<D: PoolMember> DerefMut for Lease<'_, D> {
    fn deref_mut(&mut self) -> &mut D {
        &mut self.0.as_mut().expect("only `drop` empties a lease").1
    }
}

impl<D: PoolMember> Drop for Lease<'_, D> {
    fn drop(&mut self) {
        // A delegate whose call was cut short by a panic is in an unknown state, so it is dropped instead.
        if let Some((reservation, delegate)) = self.0.take()
            && !std::thread::panicking()
        {
            reservation.give_back(delegate);
        }
    }
}

impl<D: PoolMember> Pool<D> {
    /// Makes an empty pool whose delegates count against the limit in `budget`.
    pub fn new(
        budget: &Arc<Budget>,
        min_per_process: usize,
        processes: Arc<dyn ProcessTable>,
    ) -> Arc<Pool<D>> {
        Arc::new_cyclic(|this| Pool {
            this: this.clone(),
            budget: Arc::clone(budget),
            min_per_process,
            processes,
            state: Mutex::new(PoolState {
                idle: HashMap::new(),
                busy: HashMap::new(),
                growth_paused: HashMap::new(),
                ringers: Vec::new(),
                dying: Vec::new(),
                spare_windows: VecDeque::new(),
            }),
            returned: Condvar::new(),
            sweeper: Arc::default(),
        })
    }

    /// Leases the most recently used idle delegate of `process` that matches the caller.
    ///
    /// If none matches, the idle ones are out of date and are retired, except for those that paging regions need. This
    /// then fails with [`Need::Delegate`] if the process may have another delegate, and otherwise waits for a busy one,
    /// with no timeout.
    pub fn lease(&self, process: u32, caller: &D::Caller) -> Result<Lease<'_, D>, Failure> {
        let matches = |IdleDelegate { delegate, .. }: &IdleDelegate<D>| {
            delegate.may_serve(caller) && !delegate.has_ended()
        };
        let is_unneeded = |IdleDelegate { delegate, .. }: &IdleDelegate<D>| {
            !delegate.has_paging_regions() || delegate.has_ended()
        };
        let mut state = self.state.lock();
        loop {
            let idle = state.idle.entry(process).or_default();
            if let Some(index) = idle.iter().rposition(matches) {
                let delegate = idle.remove(index).delegate;
                let reservation = Reservation::new(self, &mut state, process);
                return Ok(Lease(Some((reservation, delegate))));
            } else if let Some(index) = idle.iter().position(is_unneeded) {
                let delegate = idle.remove(index).delegate;
                let reservation = Reservation::new(self, &mut state, process);
                MutexGuard::unlocked(&mut state, || reservation.retire(delegate));
            } else if self.may_grow(&state, process) {
                return Err(Failure::Needs(Need::Delegate));
            } else {
                self.returned.wait(&mut state);
            }
        }
    }
}
