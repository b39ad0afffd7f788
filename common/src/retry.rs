//! Retries a job in the background until it is finished. This is for conditions that no event announces,
//! such as the kernel freeing a file.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

/// The pause before the first attempt. It doubles after each further attempt, up to [`MAX_BACKOFF`].
const MIN_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// Runs one job with exponential backoff. It has a thread only while the job is unfinished, so an idle process never
/// wakes.
#[derive(Default)]
pub struct Retrier {
    state: Mutex<RetrierState>,
    scheduled: Condvar,
}

#[derive(Default)]
struct RetrierState {
    has_thread: bool,
    /// Whether [`Retrier::schedule`] has been called since the last attempt began.
    is_scheduled: bool,
}

impl Retrier {
    /// Has `attempt` called soon, and again for as long as it returns true.
    ///
    /// If the thread already runs, this only resets its backoff, so every call must pass the same job. A new
    /// thread is called `name`, and inherits the seccomp filter of the thread that calls this.
    pub fn schedule(self: &Arc<Self>, name: &str, attempt: impl Fn() -> bool + Send + 'static) {
        let (mut state, retrier) = (self.state.lock(), Arc::clone(self));
        state.is_scheduled = true;
        self.scheduled.notify_one();
        if !state.has_thread {
            let thread = crate::threads::small_thread(name, 256);
            // If no thread can be made, the next call tries again.
            state.has_thread = thread.spawn(move || retrier.run(attempt)).is_ok();
        }
    }

    /// Whether the job is finished, or has never been scheduled.
    pub fn is_idle(&self) -> bool {
        !self.state.lock().has_thread
    }

    fn run(&self, attempt: impl Fn() -> bool) {
        let (mut state, mut backoff) = (self.state.lock(), MIN_BACKOFF);
        loop {
            if state.is_scheduled {
                MutexGuard::unlocked(&mut state, || std::thread::sleep(MIN_BACKOFF));
                (state.is_scheduled, backoff) = (false, MIN_BACKOFF);
            }
            let is_unfinished = MutexGuard::unlocked(&mut state, &attempt);
            if !is_unfinished && !state.is_scheduled {
                state.has_thread = false;
                return;
            }
            self.scheduled
                .wait_while_for(&mut state, |state| !state.is_scheduled, backoff);
            backoff = MAX_BACKOFF.min(2 * backoff);
        }
    }
}
