//! The delegates of a grant, by process.

mod growth;
mod upkeep;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};
use proxycore::schema::Driver;
use proxycore::{Budget, Caller, Failure, Need};

use super::tracer::Spawner;
use super::{Delegate, Origin, Stub, Window};
use crate::chore::Chore;
use crate::processes::Threads;
use crate::thread::Thread;
use crate::trouble;

pub(crate) struct Pool {
    this: Weak<Pool>,
    budget: Arc<Budget>,
    seals: bool,
    /// Whether its delegates are in gVisor's stubs.
    serves_stubs: bool,
    pub spawner: Spawner,
    threads: Arc<Threads>,
    state: Mutex<State>,
    returned: Condvar,
    upkeep: Arc<Chore>,
}

#[derive(Default)]
struct State {
    idle: HashMap<u32, Vec<Delegate>>,
    /// How many are in a call, or being made or ended.
    busy: HashMap<u32, usize>,
    /// The processes for which the kernel made no more tasks, and when.
    crowded: HashMap<u32, Instant>,
    ringers: Vec<Ringing>,
    /// Those that were killed and have not died. The kernel may still be reading their windows.
    dying: Vec<(u32, Delegate)>,
    spare_windows: VecDeque<(u32, Window)>,
}

/// A ringer, and the file whose doorbells it rings.
struct Ringing {
    process: u32,
    delegate: Delegate,
    file: Weak<OwnedFd>,
    driver: &'static Driver,
}

impl State {
    fn busy(&self, process: u32) -> usize {
        self.busy.get(&process).copied().unwrap_or(0)
    }

    fn idle(&self, process: u32) -> &[Delegate] {
        self.idle.get(&process).map_or(&[], Vec::as_slice)
    }
}

/// One of a process's places in the pool, taken.
struct Turn<'a> {
    pool: &'a Pool,
    process: u32,
}

impl<'a> Turn<'a> {
    fn new(pool: &'a Pool, state: &mut State, process: u32) -> Turn<'a> {
        *state.busy.entry(process).or_default() += 1;
        Turn { pool, process }
    }

    /// Parks the delegate for the next call, unless it is of no more use.
    fn give_back(self, mut delegate: Delegate) {
        delegate.last_used = Instant::now();
        loop {
            let is_frozen = !delegate.tidy() || delegate.tracer.is_stalled();
            let mut state = self.pool.state.lock();
            // Checked under the lock, so that a sweep finds either the delegate or nothing to do for it.
            if delegate.tracer.has_ended() {
                drop(state);
                return self.retire(delegate);
            }
            if is_frozen || delegate.table.is_tidy() {
                state.idle.entry(self.process).or_default().push(delegate);
                drop(state);
                if is_frozen {
                    self.pool.sweep_later();
                }
                return;
            }
        }
    }

    fn retire(self, delegate: Delegate) {
        self.pool.retire(self.process, delegate);
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        match state.busy(self.process) {
            0 | 1 => state.busy.remove(&self.process),
            more => state.busy.insert(self.process, more - 1),
        };
        self.pool.returned.notify_all();
    }
}

impl Pool {
    pub fn new(
        budget: &Arc<Budget>,
        seals: bool,
        serves_stubs: bool,
        threads: &Arc<Threads>,
    ) -> io::Result<Arc<Pool>> {
        let spawner = Spawner::new()?;
        Ok(Arc::new_cyclic(|this| Pool {
            this: this.clone(),
            budget: Arc::clone(budget),
            seals: seals && !serves_stubs,
            serves_stubs,
            spawner,
            threads: Arc::clone(threads),
            state: Mutex::default(),
            returned: Condvar::new(),
            upkeep: Arc::default(),
        }))
    }

    /// Runs `work` with a delegate that stands for the caller as it is now.
    pub fn with_delegate<T>(
        &self,
        caller: Caller,
        thread: &Thread,
        work: impl FnOnce(&mut Delegate) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (turn, mut delegate) = self.take(caller, thread)?;
        let result = work(&mut delegate);
        turn.give_back(delegate);
        result
    }

    /// Runs `work` with a delegate in a stub, which this makes if none is free.
    pub fn with_stub_delegate<T>(
        &self,
        stub: &Arc<Stub>,
        work: impl FnOnce(&mut Delegate) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (caller, thread) = (Caller::default(), &stub.thread);
        let (turn, mut delegate) = loop {
            match self.take(caller, thread) {
                Err(Failure::Needs(Need::Delegate)) => {}
                taken => break taken?,
            }
            if let Some((turn, delegate, _)) =
                self.grow(caller, thread, Origin::Stub(Arc::clone(stub)))?
            {
                break (turn, delegate);
            }
        };
        let result = work(&mut delegate);
        turn.give_back(delegate);
        result
    }

    fn take(&self, caller: Caller, thread: &Thread) -> Result<(Turn<'_>, Delegate), Failure> {
        let standing = (!self.serves_stubs)
            .then(|| thread.standing())
            .transpose()
            .map_err(trouble("read the caller's credentials"))?;
        let process = thread.process;
        let mut state = self.state.lock();
        loop {
            let idle = state.idle.entry(process).or_default();
            let fits = idle.iter().rposition(|delegate| {
                delegate.stands_for(caller, standing.as_ref()) && delegate.is_in(thread)
            });
            let outdated = || {
                idle.iter()
                    .position(|delegate| !(delegate.table.is_paging() && delegate.is_in(thread)))
            };
            match fits.or_else(outdated).map(|index| idle.remove(index)) {
                Some(delegate) if fits.is_some() => {
                    return Ok((Turn::new(self, &mut state, process), delegate));
                }
                Some(delegate) => {
                    let turn = Turn::new(self, &mut state, process);
                    MutexGuard::unlocked(&mut state, || turn.retire(delegate));
                }
                None if self.may_grow(&state, process) => {
                    return Err(Failure::Needs(Need::Delegate));
                }
                None => self.returned.wait(&mut state),
            }
        }
    }
}
