//! Ends the delegates that are of no more use, and has the others close what the application has closed.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::MutexGuard;

use super::growth::CROWDED_FOR;
use super::{Pool, Turn};
use crate::delegate::{Delegate, Stub};
use crate::sys::calls::ring_all;

/// How many spare windows are kept under any limit. One that is lost stays mapped in its process for good.
const FEWEST_SPARE_WINDOWS: usize = 64;

impl Pool {
    /// Ends the delegates of a stub whose program has ended, and forgets its windows.
    pub fn end_stub(&self, stub: &Stub) {
        let (process, mut state) = (stub.thread.process, self.state.lock());
        loop {
            match state.idle.remove(&process).filter(|idle| !idle.is_empty()) {
                Some(idle) => MutexGuard::unlocked(&mut state, || {
                    idle.into_iter()
                        .for_each(|delegate| self.retire(process, delegate))
                }),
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

    /// Kills a delegate. Its window is used again only once it has died.
    pub(super) fn retire(&self, process: u32, delegate: Delegate) {
        delegate.tracer.watched(None).kill();
        if !delegate.tracer.leash().is_dead() {
            self.state.lock().dying.push((process, delegate));
            return self.sweep_later();
        }
        let (window, most) = (
            { delegate }.window,
            FEWEST_SPARE_WINDOWS.max(self.limit() as usize),
        );
        let spare = &mut self.state.lock().spare_windows;
        spare.truncate(most - 1);
        spare.push_front((process, window));
    }

    /// Sweeps from now on for as long as some delegate is frozen or dying.
    pub(super) fn sweep_later(&self) {
        let pool = self.this.clone();
        self.upkeep.ask("upkeep", move || {
            pool.upgrade().is_some_and(|pool| pool.sweep())
        });
    }

    /// Deals with the ringers and idle delegates that have ended or that hold a closed file. True if a later
    /// sweep may find more.
    pub fn sweep(&self) -> bool {
        let mut state = self.state.lock();
        let is_due = |delegate: &mut Delegate| {
            let tracer = &delegate.tracer;
            match tracer.is_stalled() {
                true => tracer.has_ended() || tracer.is_abandoned(),
                false => tracer.has_ended() || !delegate.table.is_tidy(),
            }
        };
        let due: Vec<_> = (state.idle.iter_mut())
            .flat_map(|(process, idle)| {
                idle.extract_if(.., is_due)
                    .map(|delegate| (*process, delegate))
            })
            .collect();
        state.idle.retain(|_, idle| !idle.is_empty());
        state
            .crowded
            .retain(|_, since| since.elapsed() < CROWDED_FOR);
        let due: Vec<_> = due
            .into_iter()
            .map(|(process, delegate)| (Turn::new(self, &mut state, process), delegate))
            .collect();
        let ringers: Vec<_> = state
            .ringers
            .extract_if(.., |ringer| is_due(&mut ringer.delegate))
            .collect();
        let dead: Vec<_> = state
            .dying
            .extract_if(.., |(_, delegate)| delegate.tracer.leash().is_dead())
            .collect();
        drop(state);

        for (process, delegate) in dead {
            self.retire(process, delegate);
        }
        for ringer in ringers {
            let is_open = ringer.delegate.table.is_tidy();
            self.retire(ringer.process, ringer.delegate);
            // A post may have counted on it. A doorbell too many does no harm.
            if let Some(file) = ringer.file.upgrade().filter(|_| is_open) {
                ring_all(file.as_fd(), ringer.driver);
            }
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
        let mut state = self.state.lock();
        state
            .spare_windows
            .retain(|(process, _)| is_alive(*process));
        let is_unsettled =
            |delegate: &Delegate| delegate.tracer.is_stalled() || !delegate.table.is_tidy();
        !state.dying.is_empty() || state.idle.values().flatten().any(is_unsettled)
    }
}
