//! The delegates of a grant, by process.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use proxycore::doorbells::{Ringer, Start};
use proxycore::policy::Resource;
use proxycore::schema::Driver;
use proxycore::{Budget, Caller, Charge, Errno, Failure, Need};

use super::tracee::not_a_seed;
use super::tracer::{Spawner, Tracer};
use super::{Delegate, Origin, Parts, Shared, Stub, Window};
use crate::processes::Threads;
use crate::sys::calls::share_memory;
use crate::thread::Thread;
use crate::trouble;

/// How many delegated calls of one process run at once. More wait their turn.
const PER_PROCESS: usize = 8;

const SPARE_WINDOWS: usize = 64;

pub(crate) struct Pool {
    budget: Arc<Budget>,
    seals: bool,
    /// Whether its delegates are in gVisor's stubs.
    serves_stubs: bool,
    pub spawner: Spawner,
    threads: Arc<Threads>,
    state: Mutex<State>,
    returned: Condvar,
}

#[derive(Default)]
struct State {
    idle: HashMap<u32, Vec<Delegate>>,
    /// How many are in a call, or being made or ended.
    busy: HashMap<u32, usize>,
    ringers: Vec<(u32, Delegate)>,
    spare_windows: VecDeque<(u32, Window)>,
}

impl State {
    fn busy(&self, process: u32) -> usize {
        self.busy.get(&process).copied().unwrap_or(0)
    }

    fn take_window(&mut self, process: u32) -> Option<Window> {
        let spare = &mut self.spare_windows;
        let index = spare.iter().position(|(owner, _)| *owner == process)?;
        spare.remove(index).map(|(_, window)| window)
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
        loop {
            delegate.tidy();
            let mut state = self.pool.state.lock();
            // Checked under the lock, so that a sweep finds either the delegate or nothing to do for it.
            if delegate.tracer.has_ended() {
                drop(state);
                return self.retire(delegate);
            }
            if delegate.table.is_tidy() {
                return state.idle.entry(self.process).or_default().push(delegate);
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
        let (budget, threads) = (Arc::clone(budget), Arc::clone(threads));
        Ok(Arc::new(Pool {
            budget,
            seals: seals && !serves_stubs,
            serves_stubs,
            spawner: Spawner::new()?,
            threads,
            state: Mutex::default(),
            returned: Condvar::new(),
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
        self: &Arc<Pool>,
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

    /// Ends the delegates of a stub whose program has ended, and forgets its windows.
    pub fn end_stub(&self, stub: &Stub) {
        let (process, mut state) = (stub.thread.process, self.state.lock());
        loop {
            match state.idle.remove(&process).filter(|idle| !idle.is_empty()) {
                Some(idle) => parking_lot::MutexGuard::unlocked(&mut state, || drop(idle)),
                None if state.busy(process) > 0 => self.returned.wait(&mut state),
                None => return state.spare_windows.retain(|(owner, _)| *owner != process),
            }
        }
    }

    /// Under gVisor, waits until no delegate has a closed file: its pinned pages may be given away next.
    pub fn await_release(&self, holders: &Arc<()>) {
        let mut state = self.state.lock();
        while self.serves_stubs && Arc::strong_count(holders) > 1 {
            self.returned
                .wait_for(&mut state, Duration::from_millis(10));
        }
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
            // A killed one has no memory, so this finds it before its tracer does.
            let is_here = |delegate: &Delegate| {
                !delegate.tracer.has_ended() && share_memory(thread.tid, delegate.tracer.pid())
            };
            let fits = idle.iter().rposition(|delegate| {
                delegate.stands_for(caller, standing.as_ref()) && is_here(delegate)
            });
            let outdated = || {
                idle.iter()
                    .position(|delegate| !(delegate.table.is_paging() && is_here(delegate)))
            };
            match fits.or_else(outdated).map(|index| idle.remove(index)) {
                Some(delegate) if fits.is_some() => {
                    return Ok((Turn::new(self, &mut state, process), delegate));
                }
                Some(delegate) => {
                    let turn = Turn::new(self, &mut state, process);
                    parking_lot::MutexGuard::unlocked(&mut state, || turn.retire(delegate));
                }
                None if self.may_grow(&state, process) => {
                    return Err(Failure::Needs(Need::Delegate));
                }
                None => self.returned.wait(&mut state),
            }
        }
    }

    /// With no delegate at all the answer is yes, so that [`Pool::adopt`] can say which limit is in the way.
    fn may_grow(&self, state: &State, process: u32) -> bool {
        let busy = state.busy(process);
        busy == 0 || (busy < PER_PROCESS && self.budget.used(Resource::Delegates) < self.limit())
    }

    fn limit(&self) -> u64 {
        self.budget
            .limits()
            .in_force(Resource::Delegates)
            .unwrap_or(u64::MAX)
    }

    pub fn adopt(
        self: &Arc<Pool>,
        caller: Caller,
        thread: &Thread,
        offered: u64,
    ) -> Result<u64, Failure> {
        let origin = Origin::Offered(seed_of(thread, offered)?);
        let Some((turn, delegate, pid)) = self.grow(caller, thread, origin)? else {
            return Ok(0);
        };
        turn.give_back(delegate);
        Ok(pid)
    }

    /// Makes one more delegate for a process, unless it has enough. Also returns its pid in the sandbox.
    fn grow(
        self: &Arc<Pool>,
        caller: Caller,
        thread: &Thread,
        origin: Origin,
    ) -> Result<Option<(Turn<'_>, Delegate, u64)>, Failure> {
        let process = thread.process;
        let mut state = self.state.lock();
        let parked = state
            .idle
            .get(&process)
            .into_iter()
            .flatten()
            .filter(|idle| !idle.table.is_paging())
            .count();
        if !self.may_grow(&state, process) || state.busy(process) + parked >= PER_PROCESS {
            return Ok(None);
        }
        let charge = self.budget.charge(Resource::Delegates, 1)?;
        let turn = Turn::new(self, &mut state, process);
        drop(state);

        let (delegate, pid) = self.make(caller, thread, origin, charge)?;
        Ok(Some((turn, delegate, pid)))
    }

    pub fn add_ringer(
        self: &Arc<Pool>,
        caller: Caller,
        thread: &Thread,
        file: &Shared,
        driver: &Driver,
        start: Start,
    ) -> Result<Ringer, Failure> {
        // A program works without a ringer, and not without a delegate.
        if self.budget.used(Resource::Delegates) >= self.limit() / 2 {
            return Err(Errno::EAGAIN.into());
        }
        let seed = seed_of(thread, start.seed)?;
        let charge = self.budget.charge(Resource::Delegates, 1)?;
        let (mut delegate, pid) = self.make(caller, thread, Origin::Offered(seed), charge)?;
        let (descriptor, requests) = delegate.become_ringer(thread, file, driver, start)?;
        self.state.lock().ringers.push((thread.process, delegate));
        Ok(Ringer {
            pid,
            descriptor,
            requests,
        })
    }

    /// Also returns its pid in the sandbox.
    fn make(
        self: &Arc<Pool>,
        caller: Caller,
        thread: &Thread,
        origin: Origin,
        charge: Charge,
    ) -> Result<(Delegate, u64), Failure> {
        let parts = Parts {
            spare: self.state.lock().take_window(thread.process),
            seals: self.seals,
            pinned_bytes: self.budget.limits().set(Resource::PinnedBytes),
            stub: match &origin {
                Origin::Stub(stub) => Some(Arc::clone(stub)),
                Origin::Offered(_) => None,
            },
        };
        let pool = Arc::downgrade(self);
        let on_end = move || Weak::upgrade(&pool).iter().for_each(|pool| pool.sweep());
        let (tracer, pid) = Tracer::start(&self.spawner, thread, origin, charge, on_end)?;
        Ok((Delegate::new(caller, thread, tracer, parts)?, pid))
    }

    fn retire(&self, process: u32, delegate: Delegate) {
        let window = delegate.end();
        let spare = &mut self.state.lock().spare_windows;
        spare.truncate(SPARE_WINDOWS - 1);
        spare.push_front((process, window));
    }

    /// Deals with the ringers and idle delegates that have ended or that hold a closed file.
    pub fn sweep(&self) {
        let mut state = self.state.lock();
        let is_due =
            |delegate: &mut Delegate| delegate.tracer.has_ended() || !delegate.table.is_tidy();
        let due: Vec<_> = (state.idle.iter_mut())
            .flat_map(|(process, idle)| {
                idle.extract_if(.., is_due)
                    .map(|delegate| (*process, delegate))
            })
            .collect();
        state.idle.retain(|_, idle| !idle.is_empty());
        let due: Vec<_> = due
            .into_iter()
            .map(|(process, delegate)| (Turn::new(self, &mut state, process), delegate))
            .collect();
        let ringers: Vec<_> = state
            .ringers
            .extract_if(.., |(_, ringer)| is_due(ringer))
            .collect();
        drop(state);

        for (process, ringer) in ringers {
            self.retire(process, ringer);
        }
        for (turn, delegate) in due {
            // Its memory holds mappings of the file, so the host is clean only once it has gone.
            if delegate.tracer.is_abandoned() {
                turn.retire(delegate)
            } else {
                turn.give_back(delegate)
            }
        }
        self.threads.forget();
        let is_alive = |process: u32| std::path::Path::new(&format!("/proc/{process}")).exists();
        self.state
            .lock()
            .spare_windows
            .retain(|(process, _)| is_alive(*process));
    }
}

/// Our number for the child that the thread offers.
fn seed_of(thread: &Thread, offered: u64) -> Result<u32, Failure> {
    let child = thread
        .child(offered)
        .map_err(trouble("list the caller's children"))?;
    child
        .filter(|seed| share_memory(thread.tid, *seed))
        .ok_or_else(not_a_seed)
}
