//! When a process gets another delegate or a ringer, and which delegate is evicted to make room.
//!
//! A delegate is a task that makes system calls for us in an application's address space, and a ringer is one that only
//! rings doorbells. Both count against the sandbox's limit `delegates`.

use std::time::Instant;

use parking_lot::MutexGuard;
use proxycore::policy::Resource;
use proxycore::{Charge, Errno, Failure};

use super::{
    GROWTH_PAUSE, Lease, MAX_PER_PROCESS, Pool, PoolMember, PoolState, Reservation, RingerEntry,
};

impl<D: PoolMember> Pool<D> {
    /// Whether a process whose delegates are all busy should get another, rather than wait.
    ///
    /// A process with no busy delegate has none to wait for. It always may, so that [`Pool::grow`] either
    /// makes room or names the limit that is in the way.
    pub(super) fn may_grow(&self, state: &PoolState<D>, process: u32) -> bool {
        let is_paused = || {
            let since = state.growth_paused.get(&process);
            since.is_some_and(|since| since.elapsed() < GROWTH_PAUSE)
        };
        let busy = state.busy(process);
        busy == 0
            || (busy < MAX_PER_PROCESS
                && self.budget.used(Resource::Delegates) < self.limit()
                && !is_paused())
    }

    /// The sandbox's limit on delegates, which includes ringers.
    pub(super) fn limit(&self) -> u64 {
        let limit = self.budget.limits().in_force(Resource::Delegates);
        limit.unwrap_or(u64::MAX)
    }

    /// Has a process that can get no more delegates wait for its own delegates, for the next [`GROWTH_PAUSE`].
    /// Returns `failure` if it has none.
    pub fn pause_growth(&self, process: u32, failure: Failure) -> Result<(), Failure> {
        let mut state = self.state.lock();
        if state.count(process) == 0 {
            return Err(failure);
        }
        state.growth_paused.insert(process, Instant::now());
        Ok(())
    }

    /// Adds a delegate for a process and leases it, or returns `None` if the process is to use those it has.
    ///
    /// `create` makes the delegate from its charge against that limit, and from a spare window (the memory through
    /// which its calls pass) of the process if there is one. The pool keeps a window that it leaves. It refuses with
    /// `EAGAIN` if the kernel would clone no task, and with `ENOMEM` if the process has no room for a window.
    pub fn grow(
        &self,
        process: u32,
        create: impl FnOnce(Charge, &mut Option<D::Window>) -> Result<D, Failure>,
    ) -> Result<Option<Lease<'_, D>>, Failure> {
        let mut state = self.state.lock();
        let charge = loop {
            // A delegate that is kept for its paging regions may no longer match any caller.
            let idle = (state.idle(process).iter())
                .filter(|idle| !idle.delegate.has_paging_regions())
                .count();
            if !self.may_grow(&state, process) || state.busy(process) + idle >= MAX_PER_PROCESS {
                return Ok(None);
            }
            match self.budget.charge(Resource::Delegates, 1) {
                Ok(charge) => break charge,
                Err(_) if idle > 0 => return Ok(None),
                Err(_) if self.evict_one(&mut state) => {}
                Err(failure) => return Err(failure),
            }
        };
        let reservation = Reservation::new(self, &mut state, process);
        let spare = take_spare_window(&mut state, process);
        drop(state);

        match self.create_with(process, spare, |spare| create(charge, spare)) {
            Ok(delegate) => Ok(Some(Lease(Some((reservation, delegate))))),
            Err(Failure::Refused(refusal))
                if matches!(refusal.errno, Errno::EAGAIN | Errno::ENOMEM) =>
            {
                drop(reservation);
                self.pause_growth(process, Failure::Refused(refusal))?;
                Ok(None)
            }
            Err(failure) => Err(failure),
        }
    }

    /// Retires one idle delegate, or waits for a busy one to return. Returns false if none can ever be evicted.
    ///
    /// The least recently used delegate goes first, but a process's only delegate goes after all others.
    fn evict_one(&self, state: &mut MutexGuard<'_, PoolState<D>>) -> bool {
        let can_spare = |state: &PoolState<D>, process| state.count(process) > self.min_per_process;
        let processes = (state.idle.iter()).filter(|(process, _)| can_spare(state, **process));
        let candidates = processes.flat_map(|(&process, idle)| {
            let is_only_one = state.count(process) == 1;
            (idle.iter().enumerate())
                .filter(|(_, idle)| !idle.delegate.has_paging_regions())
                .map(move |(index, idle)| (is_only_one, idle.last_used, process, index))
        });
        let victim = candidates.min().and_then(|(_, _, process, index)| {
            Some((process, state.idle.get_mut(&process)?.remove(index)))
        });
        match victim {
            Some((process, idle)) => {
                let reservation = Reservation::new(self, state, process);
                MutexGuard::unlocked(state, || reservation.retire(idle.delegate));
            }
            None if state.busy.keys().any(|process| can_spare(state, *process)) => {
                self.returned.wait(state)
            }
            None => return false,
        }
        true
    }

    /// Whether less than half of the limit is in use. The other half is kept for delegates, since a program works
    /// without a ringer but not without a delegate.
    pub fn has_room_for_ringer(&self) -> bool {
        self.budget.used(Resource::Delegates) < self.limit() / 2
    }

    /// Makes the delegate that is to become a ringer, with a `create` like that of [`Pool::grow`]. No delegate
    /// is evicted for it. With `has_few_windows`, a process gets none unless it has an idle delegate, whose window then
    /// stays with its delegates: the ringer could otherwise take the last one.
    pub fn create_ringer(
        &self,
        process: u32,
        has_few_windows: bool,
        create: impl FnOnce(Charge, &mut Option<D::Window>) -> Result<D, Failure>,
    ) -> Result<D, Failure> {
        let charge = self.budget.charge(Resource::Delegates, 1)?;
        let mut state = self.state.lock();
        if has_few_windows && state.idle(process).is_empty() {
            return Err(Errno::EAGAIN.into());
        }
        let spare = take_spare_window(&mut state, process);
        drop(state);
        self.create_with(process, spare, |spare| create(charge, spare))
    }

    /// Keeps a running ringer until it ends or its file is closed. If it ends while the file is open, a sweep
    /// calls `ring_all`.
    pub fn add_ringer(&self, process: u32, delegate: D, ring_all: impl FnOnce() + Send + 'static) {
        self.state.lock().ringers.push(RingerEntry {
            process,
            delegate,
            ring_all: Box::new(ring_all),
        });
    }

    /// Runs `create` on a spare window of `process`, and keeps the window that it leaves.
    fn create_with(
        &self,
        process: u32,
        mut spare: Option<D::Window>,
        create: impl FnOnce(&mut Option<D::Window>) -> Result<D, Failure>,
    ) -> Result<D, Failure> {
        let created = create(&mut spare);
        if let Some(window) = spare {
            self.keep_window(process, window);
        }
        created
    }
}

fn take_spare_window<D: PoolMember>(state: &mut PoolState<D>, process: u32) -> Option<D::Window> {
    let spare = &mut state.spare_windows;
    let index = spare.iter().position(|(owner, _)| *owner == process)?;
    spare.remove(index).map(|(_, window)| window)
}
