//! Room for a descriptor that we need for a moment, and that the bare device would not.

use core::ffi::{CStr, c_int};

use crate::sys::{self, Outcome, number};

const RLIMIT_NOFILE: usize = 7;

/// If `work` finds no free number, repeats it under a soft limit that is higher by one.
pub fn with_one_to_spare<T>(work: impl Fn() -> Outcome<T>) -> Outcome<T> {
    match work() {
        Err(sys::EMFILE) => with_one_more_descriptor(work),
        outcome => outcome,
    }
}

/// Opens a file for reading. The caller must close it soon.
pub fn open_briefly(path: &CStr) -> Outcome<c_int> {
    with_one_to_spare(|| sys::open(path, sys::O_RDONLY))
}

fn with_one_more_descriptor<T>(work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    static LOCK: sys::Lock = sys::Lock::new();
    let limit = |new: *const [u64; 2], old: *mut [u64; 2]| {
        // SAFETY: each pointer is null or to a live pair of limits.
        unsafe {
            sys::call(
                number::PRLIMIT,
                [0, RLIMIT_NOFILE, new as usize, old as usize],
            )
        }
        .map_err(|_| sys::EMFILE)
    };
    LOCK.hold(|| {
        let mut before = [0; 2];
        limit(core::ptr::null(), &mut before)?;
        limit(
            &[before[0].saturating_add(1), before[1]],
            core::ptr::null_mut(),
        )?;
        let outcome = work();
        let _ = limit(&before, core::ptr::null_mut());
        outcome
    })
}
