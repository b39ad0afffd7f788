//! Makes the task from which the worker clones a delegate.

use core::ffi::c_int;
use core::sync::atomic::{AtomicUsize, Ordering};

use abi::Adopt;

use crate::node;
use crate::sys::{self, Outcome, number};

const CLONE_VM: usize = 0x100;
const CLONE_FILES: usize = 0x400;
const CLONE_UNTRACED: usize = 0x80_0000;
const SIG_SETMASK: usize = 2;
const SIGKILL: usize = 9;
const WNOHANG: usize = 1;
const WCLONE: usize = 0x8000_0000;

/// How long the task waits for the worker, should we die before we can end it.
static PATIENCE: [i64; 2] = [60, 0];

/// Delegates are our children, with no exit signal, so the program's own `wait` never sees or reaps them.
static CHILDREN: [AtomicUsize; 32] = [const { AtomicUsize::new(0) }; 32];

/// Has the worker make a delegate, or arrange a wait for one that this process has.
pub fn spawn(node: c_int) -> Outcome<()> {
    // One at a time: near the limit on tasks, each thread's first would leave no room for its second.
    static LOCK: sys::Lock = sys::Lock::new();
    let adopt = |pid| node::send(node, Adopt { pid }).map(|answer| answer.pid);
    let spawned = LOCK.try_hold(|| match offer(adopt) {
        Err(sys::EAGAIN) => adopt(0).map(drop),
        outcome => outcome,
    });
    spawned.unwrap_or_else(|| LOCK.hold(|| Ok(())))
}

/// `send` gets the pid of a task to clone from, and returns that of the clone.
pub fn offer(send: impl FnOnce(u64) -> Outcome<u64>) -> Outcome<()> {
    reap_ended();
    let seed = clone_with_signals_blocked()?;
    let adopted = send(seed as u64);
    // SAFETY: neither takes a pointer. The pid is still ours, since nothing has reaped it.
    unsafe {
        let _ = sys::call(number::KILL, [seed, SIGKILL]);
        while sys::call(number::WAIT4, [seed, 0, WCLONE]) == Err(sys::EINTR) {}
    }
    let delegate = adopted? as usize;
    CHILDREN.iter().any(|slot| {
        slot.compare_exchange(0, delegate, Ordering::Relaxed, Ordering::Relaxed)
            .is_ok()
    });
    Ok(())
}

fn reap_ended() {
    for slot in &CHILDREN {
        let pid = slot.load(Ordering::Relaxed);
        // SAFETY: takes no pointer.
        if pid != 0 && unsafe { sys::call(number::WAIT4, [pid, 0, WCLONE | WNOHANG]) } != Ok(0) {
            let _ = slot.compare_exchange(pid, 0, Ordering::Relaxed, Ordering::Relaxed);
        }
    }
}

fn clone_with_signals_blocked() -> Outcome {
    let (all, mut before) = (u64::MAX, 0u64);
    // SAFETY: the masks are live words, and the child starts with every signal blocked.
    unsafe {
        sys::call(
            number::SIGPROCMASK,
            [
                SIG_SETMASK,
                &raw const all as usize,
                &raw mut before as usize,
                8,
            ],
        )?;
        let pid = abi::arch::clone_idler(CLONE_VM | CLONE_FILES | CLONE_UNTRACED, &PATIENCE);
        let _ = sys::call(
            number::SIGPROCMASK,
            [SIG_SETMASK, &raw const before as usize, 0, 8],
        );
        sys::outcome(pid)
    }
}
