//! Makes room for a descriptor that this library needs for a moment, so that a program at its `RLIMIT_NOFILE` does not
//! fail where it would succeed without the proxy.

use core::ffi::{CStr, c_int};
use core::ptr;

use linux_raw_sys::general::{__NR_prlimit64, O_RDONLY, RLIMIT_NOFILE, rlimit64};

use crate::errno::EMFILE;
use crate::lock::Lock;
use crate::sys::{self, SysResult, syscall};

/// Runs `work`. If it fails with `EMFILE`, runs it again under a soft limit that is higher by one.
pub fn with_one_to_spare<T>(work: impl Fn() -> SysResult<T>) -> SysResult<T> {
    match work() {
        Err(EMFILE) => with_raised_limit(work),
        result => result,
    }
}

/// Opens a file for reading. The descriptor may be over the program's limit, so the caller must close it soon.
pub fn open_briefly(path: &CStr) -> SysResult<c_int> {
    with_one_to_spare(|| sys::open(path, O_RDONLY))
}

fn with_raised_limit<T>(work: impl FnOnce() -> SysResult<T>) -> SysResult<T> {
    static LOCK: Lock = Lock::new(());
    let prlimit = |new: *const rlimit64, old: *mut rlimit64| {
        // SAFETY: each pointer is null or points to a live limit.
        unsafe { syscall!(__NR_prlimit64, 0, RLIMIT_NOFILE, new, old) }.map_err(|_| EMFILE)
    };
    LOCK.hold(|()| {
        let mut before = rlimit64 {
            rlim_cur: 0,
            rlim_max: 0,
        };
        prlimit(ptr::null(), &mut before)?;
        let raised = rlimit64 {
            rlim_cur: before.rlim_cur.saturating_add(1),
            ..before
        };
        prlimit(&raised, ptr::null_mut())?;
        let result = work();
        let _ = prlimit(&before, ptr::null_mut());
        result
    })
}
