//! Work that nothing announces, and that is tried again until none is left.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

/// The pauses between attempts double from the one to the other.
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// It has a thread only while there is work, so an idle worker never wakes.
#[derive(Default)]
pub(crate) struct Chore {
    state: Mutex<State>,
    asked: Condvar,
}

#[derive(Default)]
struct State {
    has_thread: bool,
    is_asked: bool,
}

impl Chore {
    /// Has `attempt` called soon, and again for as long as it returns true. A new thread inherits the
    /// caller's seccomp filter.
    pub fn ask(self: &Arc<Chore>, name: &str, attempt: impl Fn() -> bool + Send + 'static) {
        let (mut state, chore) = (self.state.lock(), Arc::clone(self));
        state.is_asked = true;
        self.asked.notify_one();
        if !state.has_thread {
            let thread = std::thread::Builder::new()
                .name(name.to_owned())
                .stack_size(256 << 10);
            // If it fails, the next request tries again.
            state.has_thread = thread.spawn(move || chore.run(attempt)).is_ok();
        }
    }

    fn run(&self, attempt: impl Fn() -> bool) {
        let (mut state, mut pause) = (self.state.lock(), SHORTEST_PAUSE);
        loop {
            if state.is_asked {
                MutexGuard::unlocked(&mut state, || std::thread::sleep(SHORTEST_PAUSE));
                (state.is_asked, pause) = (false, SHORTEST_PAUSE);
            }
            let is_unfinished = MutexGuard::unlocked(&mut state, &attempt);
            if !is_unfinished && !state.is_asked {
                state.has_thread = false;
                return;
            }
            self.asked
                .wait_while_for(&mut state, |state| !state.is_asked, pause);
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }
}
