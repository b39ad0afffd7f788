//! A lock that needs no libc and that a `fork` cannot leave held. Waiters poll, so it is for rare, short work.

use core::cell::UnsafeCell;
use core::sync::atomic::{AtomicU32, Ordering};

use crate::sys;

/// How many milliseconds [`Lock::hold`] waits before it takes the lock from its holder.
const TIMEOUT_MS: usize = 10_000;

/// Rises in the child of each `fork`. A lock that was taken in an earlier generation counts as free, because the
/// thread that held it does not exist in the child.
static GENERATION: AtomicU32 = AtomicU32::new(1);

/// Frees every lock. Call it in the child of a `fork`.
pub fn release_all() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
}

/// A lock, and the value that it guards.
pub struct Lock<T = ()> {
    /// The generation in which the lock was taken, or 0 if it is free.
    taken_in: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only by the thread that holds the lock.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Lock<T> {
        Lock {
            taken_in: AtomicU32::new(0),
            value: UnsafeCell::new(value),
        }
    }

    /// Runs `work` under the lock. Returns `None` at once if the lock is held.
    pub fn try_hold<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.take().then(|| self.run_and_release(work))
    }

    /// Waits for the lock, and runs `work` under it. After [`TIMEOUT_MS`] it runs `work` anyway. The holder is then
    /// taken to be gone: it left by `longjmp`, or this is the child of a raw `clone`, which runs no fork handler.
    pub fn hold<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        (0..TIMEOUT_MS)
            .take_while(|_| !self.take())
            .for_each(|_| sys::sleep_1ms());
        self.run_and_release(work)
    }

    fn take(&self) -> bool {
        let generation = GENERATION.load(Ordering::Relaxed);
        self.taken_in.swap(generation, Ordering::Acquire) != generation
    }

    fn run_and_release<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: both callers have taken the lock, or `hold` has waited so long that its holder is taken to be gone.
        let result = work(unsafe { &mut *self.value.get() });
        self.taken_in.store(0, Ordering::Release);
        result
    }
}
