//! When a process gets another delegate, and at whose cost.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use proxycore::doorbells::{Ringer, Start};
use proxycore::policy::Resource;
use proxycore::schema::Driver;
use proxycore::{Caller, Charge, Errno, Failure};

use super::{Pool, Ringing, State, Turn};
use crate::delegate::tracee::{no_task, not_a_seed};
use crate::delegate::tracer::Tracer;
use crate::delegate::{Delegate, Origin, Parts, Shared};
use crate::sys::calls::share_memory;
use crate::thread::Thread;
use crate::trouble;

/// How many delegated calls of one process run at once. More wait their turn.
const PER_PROCESS: usize = 8;

/// How long a process that could make no task makes do with the delegates that it has.
pub(super) const CROWDED_FOR: Duration = Duration::from_secs(5);

impl Pool {
    /// With no delegate at all the answer is yes, so that [`Pool::adopt`] can say which limit is in the way.
    pub(super) fn may_grow(&self, state: &State, process: u32) -> bool {
        let is_crowded = || {
            state
                .crowded
                .get(&process)
                .is_some_and(|since| since.elapsed() < CROWDED_FOR)
        };
        let busy = state.busy(process);
        busy == 0
            || (busy < PER_PROCESS
                && self.budget.used(Resource::Delegates) < self.limit()
                && !is_crowded())
    }

    pub(super) fn limit(&self) -> u64 {
        self.budget
            .limits()
            .in_force(Resource::Delegates)
            .unwrap_or(u64::MAX)
    }

    /// Returns the new delegate's pid in the sandbox, or 0 if the process is to use those that it has.
    pub fn adopt(&self, caller: Caller, thread: &Thread, offered: u64) -> Result<u64, Failure> {
        if offered == 0 {
            return self
                .make_do(thread.process, no_task(Errno::EAGAIN))
                .map(|()| 0);
        }
        let origin = Origin::Offered(seed_of(thread, offered)?);
        let Some((turn, delegate, pid)) = self.grow(caller, thread, origin)? else {
            return Ok(0);
        };
        turn.give_back(delegate);
        Ok(pid)
    }

    /// Has a process that can make no task wait for its own delegates. It fails if there is none.
    fn make_do(&self, process: u32, failure: Failure) -> Result<(), Failure> {
        let mut state = self.state.lock();
        if state.busy(process) == 0 && state.idle(process).is_empty() {
            return Err(failure);
        }
        state.crowded.insert(process, Instant::now());
        Ok(())
    }

    /// Makes one more delegate for a process, unless it has enough. Also returns its pid in the sandbox.
    pub(super) fn grow(
        &self,
        caller: Caller,
        thread: &Thread,
        origin: Origin,
    ) -> Result<Option<(Turn<'_>, Delegate, u64)>, Failure> {
        let process = thread.process;
        let mut state = self.state.lock();
        let charge = loop {
            let parked = state
                .idle(process)
                .iter()
                .filter(|idle| !idle.table.is_paging())
                .count();
            if !self.may_grow(&state, process) || state.busy(process) + parked >= PER_PROCESS {
                return Ok(None);
            }
            match self.budget.charge(Resource::Delegates, 1) {
                Ok(charge) => break charge,
                Err(_) if parked > 0 => return Ok(None),
                Err(_) if self.make_way(&mut state) => {}
                Err(failure) => return Err(failure),
            }
        };
        let turn = Turn::new(self, &mut state, process);
        drop(state);

        match self.make(caller, thread, origin, charge) {
            Ok((delegate, pid)) => Ok(Some((turn, delegate, pid))),
            Err(Failure::Refused(refusal)) if refusal.errno == Errno::EAGAIN => {
                drop(turn);
                self.make_do(process, Failure::Refused(refusal))
                    .map(|()| None)
            }
            Err(failure) => Err(failure),
        }
    }

    /// Ends the delegate that will be missed least, or waits for one to become idle. False if none can go.
    fn make_way(&self, state: &mut MutexGuard<'_, State>) -> bool {
        let count = |state: &State, process| state.busy(process) + state.idle(process).len();
        // A gVisor program keeps one, which bounds the number of programs.
        let can_spare = |state: &State, process| count(state, process) > self.serves_stubs.into();
        let candidates = state
            .idle
            .iter()
            .filter(|(process, _)| can_spare(state, **process));
        let candidates = candidates.flat_map(|(process, idle)| {
            let unneeded = idle
                .iter()
                .enumerate()
                .filter(|(_, delegate)| !delegate.table.is_paging());
            unneeded.map(|(index, delegate)| {
                (
                    count(state, *process) == 1,
                    delegate.last_used,
                    *process,
                    index,
                )
            })
        });
        let chosen = candidates.min().and_then(|(_, _, process, index)| {
            Some((process, state.idle.get_mut(&process)?.remove(index)))
        });
        match chosen {
            Some((process, delegate)) => {
                let turn = Turn::new(self, state, process);
                MutexGuard::unlocked(state, || turn.retire(delegate));
            }
            None if state.busy.keys().any(|process| can_spare(state, *process)) => {
                self.returned.wait(state)
            }
            None => return false,
        }
        true
    }

    pub fn add_ringer(
        &self,
        caller: Caller,
        thread: &Thread,
        file: &Shared,
        driver: &'static Driver,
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
        self.state.lock().ringers.push(Ringing {
            process: thread.process,
            delegate,
            file: Arc::downgrade(&file.file),
            driver,
        });
        Ok(Ringer {
            pid,
            descriptor,
            requests,
        })
    }

    /// Also returns its pid in the sandbox.
    fn make(
        &self,
        caller: Caller,
        thread: &Thread,
        origin: Origin,
        charge: Charge,
    ) -> Result<(Delegate, u64), Failure> {
        let mut state = self.state.lock();
        let spare = state
            .spare_windows
            .iter()
            .position(|(owner, _)| *owner == thread.process);
        let parts = Parts {
            spare: spare
                .and_then(|index| state.spare_windows.remove(index))
                .map(|(_, window)| window),
            seals: self.seals,
            pinned_bytes: self.budget.limits().set(Resource::PinnedBytes),
            stub: match &origin {
                Origin::Stub(stub) => Some(Arc::clone(stub)),
                Origin::Offered(_) => None,
            },
        };
        drop(state);
        let pool = self.this.clone();
        let on_end = move || _ = Weak::upgrade(&pool).map(|pool| pool.sweep());
        let (tracer, pid) = Tracer::start(&self.spawner, thread, origin, charge, on_end)?;
        Ok((Delegate::new(caller, thread, tracer, parts)?, pid))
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
