//! Retires the delegates that are of no more use, and has the others close the files that the application
//! has closed.
//!
//! A delegate is a task that makes system calls for us in an application's address space. Its window is the memory
//! through which those calls pass, and a ringer is a delegate that only rings doorbells.

use std::time::Duration;

use abi::cast::to_usize;
use parking_lot::MutexGuard;

use super::{GROWTH_PAUSE, Pool, PoolMember, Reservation};

/// The pool keeps this many spare windows, or as many as the limit on delegates if that is higher. A window
/// that the pool forgets stays mapped in its process for good.
const MIN_SPARE_WINDOWS: usize = 64;

impl<D: PoolMember> Pool<D> {
    /// Retires all delegates of a process, waiting with no timeout for the busy ones, and forgets the process's
    /// windows.
    pub fn remove_process(&self, process: u32) {
        let mut state = self.state.lock();
        loop {
            match state.idle.remove(&process).filter(|idle| !idle.is_empty()) {
                Some(idle) => MutexGuard::unlocked(&mut state, || {
                    (idle.into_iter()).for_each(|idle| self.retire(process, idle.delegate))
                }),
                None if state.busy(process) > 0 => self.returned.wait(&mut state),
                None => return state.spare_windows.retain(|(owner, _)| *owner != process),
            }
        }
    }

    /// Waits while `condition` holds, with no timeout. It is tested whenever a delegate is given back, and every 10 ms.
    pub fn wait_while(&self, condition: impl Fn() -> bool) {
        let mut state = self.state.lock();
        while condition() {
            self.returned
                .wait_for(&mut state, Duration::from_millis(10));
        }
    }

    /// Kills a delegate. Its window becomes a spare only once it has died, since until then the kernel may
    /// still be reading a call from it.
    pub(super) fn retire(&self, process: u32, delegate: D) {
        delegate.kill();
        if !delegate.is_dead() {
            self.state.lock().dying.push((process, delegate));
            return self.schedule_sweep();
        }
        self.keep_window(process, delegate.into_window());
    }

    /// Keeps a window that no task uses, for the next delegate of its process.
    pub(super) fn keep_window(&self, process: u32, window: D::Window) {
        let capacity = MIN_SPARE_WINDOWS.max(to_usize(self.limit()));
        let spare = &mut self.state.lock().spare_windows;
        spare.truncate(capacity - 1);
        spare.push_front((process, window));
    }

    /// Sweeps in the background: soon, and then for as long as some delegate is frozen or dying.
    pub fn schedule_sweep(&self) {
        let pool = self.this.clone();
        self.sweeper.schedule("upkeep", move || {
            pool.upgrade().is_some_and(|pool| pool.sweep())
        });
    }

    /// Cleans up after the ringers and idle delegates that have ended or that hold a closed file, and after
    /// the killed ones that have since died. Returns whether a later sweep may find more to do.
    pub fn sweep(&self) -> bool {
        // A frozen delegate can close nothing, and finding that out takes a while.
        let needs_cleanup = |delegate: &D| {
            delegate.has_ended() || (delegate.has_stale_descriptors() && !delegate.is_stalled())
        };
        let mut state = self.state.lock();
        let mut due = Vec::new();
        state.idle.retain(|process, idle| {
            let taken = idle.extract_if(.., |idle| needs_cleanup(&idle.delegate));
            due.extend(taken.map(|idle| (*process, idle.delegate)));
            !idle.is_empty()
        });
        (state.growth_paused).retain(|_, since| since.elapsed() < GROWTH_PAUSE);
        let due: Vec<_> = (due.into_iter())
            .map(|(process, delegate)| (Reservation::new(self, &mut state, process), delegate))
            .collect();
        let ringers: Vec<_> = (state.ringers)
            .extract_if(.., |ringer| needs_cleanup(&ringer.delegate))
            .collect();
        let dead: Vec<_> = (state.dying)
            .extract_if(.., |(_, delegate)| delegate.is_dead())
            .collect();
        drop(state);

        for (process, delegate) in dead {
            self.retire(process, delegate);
        }
        for ringer in ringers {
            // The only descriptor of a ringer that can become stale is the one for its file.
            let is_file_open = !ringer.delegate.has_stale_descriptors();
            self.retire(ringer.process, ringer.delegate);
            // The ringer may have died with a doorbell still to ring. Which one is unknown, so all are rung: an extra
            // one does no harm.
            if is_file_open {
                (ringer.ring_all)();
            }
        }
        for (reservation, delegate) in due {
            reservation.give_back(delegate);
        }
        self.processes.prune();
        let mut state = self.state.lock();
        (state.spare_windows).retain(|(process, _)| self.processes.exists(*process));
        let mut idle = state.idle.values().flatten().map(|idle| &idle.delegate);
        !state.dying.is_empty() || idle.any(|delegate| delegate.has_stale_descriptors())
    }
}
