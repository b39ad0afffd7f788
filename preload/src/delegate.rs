//! Helps the worker, the host process that serves this sandbox, to make a delegate: a task in this address space that
//! makes system calls for the worker.
//!
//! The preload (this library) clones a seed, a child that only sleeps. The worker traces the seed and has it clone the
//! delegate, and the preload then kills the seed.

use core::ffi::c_int;
use core::sync::atomic::{AtomicU64, Ordering};

use abi::Adopt;
use linux_raw_sys::general::{
    __NR_kill, __NR_rt_sigprocmask, __NR_wait4, __WCLONE, __kernel_timespec, CLONE_FILES,
    CLONE_UNTRACED, CLONE_VM, SIG_SETMASK, SIGKILL, WNOHANG,
};

use crate::errno::{EAGAIN, EINTR};
use crate::lock::Lock;
use crate::message;
use crate::sys::{self, SysResult, syscall};

/// How long a seed sleeps before it exits, in case neither the worker nor this process ends it.
static SEED_TIMEOUT: __kernel_timespec = __kernel_timespec {
    tv_sec: 60,
    tv_nsec: 0,
};

/// The pids of the delegates to reap, or 0 in a free slot. Delegates are our children but have no exit signal, so the
/// program's own `wait` never sees or reaps them.
static CHILDREN: [AtomicU64; 32] = [const { AtomicU64::new(0) }; 32];

/// Has the worker make a delegate. If this process can make no more tasks, the worker instead has its calls wait for
/// the delegates that it has. If another thread is already spawning one, this only waits for that thread.
pub fn spawn(node: c_int) -> SysResult<()> {
    // Spawning takes two tasks for a moment. Near the limit on tasks, the seeds of several threads would leave no
    // room for any delegate.
    static LOCK: Lock = Lock::new(());
    let adopt = |pid| message::send(node, Adopt { pid }).map(|answer| answer.pid);
    let spawned = LOCK.try_hold(|()| match with_seed(adopt) {
        // The pid 0 tells the worker that no seed could be made.
        Err(EAGAIN) => adopt(0).map(drop),
        result => result,
    });
    spawned.unwrap_or_else(|| LOCK.hold(|()| Ok(())))
}

/// Makes a seed, passes its pid to `send`, and kills it. `send` returns the pid of the task that the worker cloned from
/// the seed, which is recorded for reaping. If [`CHILDREN`] is full it is not, and the worker has it reaped.
pub fn with_seed(send: impl FnOnce(u64) -> SysResult<u64>) -> SysResult<()> {
    reap_ended();
    let seed = clone_seed()?;
    let adopted = send(seed as u64);
    // SAFETY: neither call takes a pointer. The pid is still the seed's, since nothing has reaped it.
    unsafe {
        let _ = syscall!(__NR_kill, seed, SIGKILL);
        while syscall!(__NR_wait4, seed, 0, __WCLONE) == Err(EINTR) {}
    }
    let delegate = adopted?;
    CHILDREN.iter().any(|slot| {
        slot.compare_exchange(0, delegate, Ordering::Relaxed, Ordering::Relaxed)
            .is_ok()
    });
    Ok(())
}

/// Reaps the delegates that have ended, and frees their slots.
fn reap_ended() {
    for slot in &CHILDREN {
        let pid = slot.load(Ordering::Relaxed);
        // SAFETY: the call takes no pointer.
        if pid != 0 && unsafe { syscall!(__NR_wait4, pid, 0, __WCLONE | WNOHANG) } != Ok(0) {
            let _ = slot.compare_exchange(pid, 0, Ordering::Relaxed, Ordering::Relaxed);
        }
    }
}

/// Clones a seed, which debuggers do not follow, and returns its pid.
fn clone_seed() -> SysResult {
    const FLAGS: u32 = CLONE_VM | CLONE_FILES | CLONE_UNTRACED;
    let (all, mut before) = (u64::MAX, 0u64);
    // SAFETY: each pointer is null or points to a live word.
    let set_mask = |new: *const u64, old: *mut u64| unsafe {
        syscall!(__NR_rt_sigprocmask, SIG_SETMASK, new, old, size_of::<u64>())
    };
    set_mask(&all, &mut before)?;
    // SAFETY: every signal is blocked.
    let pid = unsafe { abi::arch::clone_sleeper(FLAGS as usize, &SEED_TIMEOUT) };
    let _ = set_mask(&before, core::ptr::null_mut());
    sys::from_raw(pid)
}
