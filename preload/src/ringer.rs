//! A ringer: a task in this address space that rings Soft-RoCE's doorbells, the system calls that announce new work on
//! a queue pair (QP). Posting work then need not wait for the worker, the host process that serves this sandbox.
//!
//! This file has the state that the application's threads share with that task, and the code that the task runs. A
//! thread sets the bit of its QP's handle and wakes the task. The task then sends the kernel the request that the
//! worker prepared for that handle. A seccomp filter lets it do nothing else but sleep and exit.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, AtomicUsize};

use abi::Ring;
use abi::cast::to_usize;
use abi::verbs::RDMA_VERBS_IOCTL;
use linux_raw_sys::general::{
    __NR_exit, __NR_futex, __NR_ioctl, FUTEX_WAIT_PRIVATE, FUTEX_WAKE_PRIVATE,
};

use crate::errno::{EAGAIN, EINTR, ENOMEM};
use crate::sys::{self, SysResult, syscall};
use crate::{delegate, message};

/// A ringer serves the QPs whose handles are below this number.
const HANDLES: usize = 1024;

/// Activity: the task has rung everything, and sleeps on the futex or is about to.
const ASLEEP: u32 = 0;
/// Activity: the task is going through the pending doorbells.
const BUSY: u32 = 1;
/// Activity: the task has been woken since it began its last pass, and must make another.
const RUNG: u32 = 2;

/// The state of one ringer. All zeros is a valid, unused ringer.
#[repr(C, align(16))]
pub struct Ringer {
    /// 1 from the start of the task until it ends. It is the first field because the kernel clears that word then.
    is_alive: AtomicU32,
    /// 1 if the task is to exit after its next pass.
    is_stopping: AtomicU32,
    /// [`ASLEEP`], [`BUSY`] or [`RUNG`]. It is the futex on which the task sleeps.
    activity: AtomicU32,
    /// The descriptor of the node that the ringer serves, plus one; or 0 while it serves none.
    node: AtomicI32,
    /// The task's descriptor for the real device. This and the next three fields are the worker's answer to [`Ring`].
    descriptor: AtomicUsize,
    /// The address of the table of requests, which is indexed by handle.
    requests: AtomicUsize,
    /// The bytes from one request to the next.
    stride: AtomicUsize,
    /// The number of requests in the table.
    count: AtomicUsize,
    /// A bit for each handle whose doorbell is waiting to be rung.
    pending: [AtomicU64; HANDLES / 64],
    /// The handle that the task is ringing, plus one; or 0.
    ringing: AtomicUsize,
    /// Counts the task's completed passes through `pending`.
    passes: AtomicU32,
    /// For each handle, the epoch in which the ringer may take its doorbell. Each call that is not a doorbell starts
    /// a new epoch.
    allowed: [AtomicU32; HANDLES],
    /// The task's stack.
    stack: UnsafeCell<[u128; 128]>,
}

impl Ringer {
    /// Whether the ringer has no task: it was never started, or has ended.
    pub fn is_free(&self) -> bool {
        self.is_alive.load(SeqCst) == 0
    }

    /// Whether the ringer was started for this node. Its task may have ended since.
    pub fn is_for(&self, node: c_int) -> bool {
        self.node.load(SeqCst) == node.wrapping_add(1) && node >= 0
    }

    /// Has the worker start a task for this node. The ringer must be free, and no other thread may be starting it.
    pub fn start(&self, node: c_int) -> SysResult<()> {
        self.node.store(0, SeqCst);
        self.is_stopping.store(0, SeqCst);
        self.ringing.store(0, SeqCst);
        self.pending.iter().for_each(|word| word.store(0, Relaxed));
        self.allowed
            .iter()
            .for_each(|epoch| epoch.store(0, Relaxed));
        self.is_alive.store(1, SeqCst);
        let mut ring = Ring {
            entry: run as *const () as u64,
            stack: (self.stack.get().wrapping_add(1) as usize - abi::arch::RETURN_ADDRESS_SIZE)
                as u64,
            state: &raw const *self as u64,
            ..Ring::default()
        };
        delegate::with_seed(|pid| {
            ring = message::send(node, Ring { pid, ..ring })?;
            Ok(ring.pid)
        })
        .inspect_err(|_| self.is_alive.store(0, SeqCst))?;
        self.descriptor
            .store(to_usize(ring.descriptor.cast_unsigned()), Relaxed);
        self.requests.store(to_usize(ring.requests), Relaxed);
        self.stride.store(to_usize(ring.stride), Relaxed);
        self.count.store(to_usize(ring.count), Relaxed);
        self.node.store(node + 1, SeqCst);
        Ok(())
    }

    /// Lets the ringer take a QP's doorbells for the rest of this epoch, if the worker's table has its handle.
    pub fn allow(&self, handle: usize, epoch: u32) {
        if let Some(slot) = self
            .allowed
            .get(handle)
            .filter(|_| handle < self.count.load(Relaxed))
        {
            slot.store(epoch, Relaxed);
        }
    }

    /// Queues a QP's doorbell and wakes the task, without waiting for it. Returns false if the caller must ring the
    /// doorbell itself: the QP is not allowed in this epoch, or the task has ended.
    pub fn ring(&self, handle: usize, epoch: u32) -> bool {
        if self
            .allowed
            .get(handle)
            .is_none_or(|slot| slot.load(Relaxed) != epoch)
        {
            return false;
        }
        self.pending[handle / 64].fetch_or(1 << (handle % 64), SeqCst);
        self.wake();
        !self.is_free()
    }

    /// Waits, with no timeout, until every doorbell that was queued so far has been rung. If the task has ended, calls
    /// `ring` for each handle that it left, and detaches the ringer from its node.
    pub fn finish(&self, ring: impl Fn(usize)) {
        let first = self.passes.load(SeqCst);
        while !self.is_free() {
            // Other threads may keep the task from ever sleeping, so the wait also ends after two passes. One is not
            // enough: the pass that is under way may have missed our doorbell.
            if self.activity.load(SeqCst) == ASLEEP
                || self.passes.load(SeqCst).wrapping_sub(first) >= 2
            {
                return;
            }
            sys::sleep_ns(50_000);
        }
        self.ringing
            .load(SeqCst)
            .checked_sub(1)
            .into_iter()
            .chain(self.pending_handles())
            .for_each(ring);
        self.node.store(0, SeqCst);
    }

    /// Returns the handles whose bits are set, reading each word of `pending` when it is reached.
    fn pending_handles(&self) -> impl Iterator<Item = usize> {
        self.pending.iter().enumerate().flat_map(|(index, word)| {
            let mut bits = word.load(SeqCst);
            core::iter::from_fn(move || {
                let bit = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
                bits &= bits - 1;
                Some(index * 64 + bit)
            })
        })
    }

    /// Detaches the ringer from its node, and tells the task to exit after one more pass. It does not wait.
    pub fn stop(&self) {
        self.node.store(0, SeqCst);
        self.is_stopping.store(1, SeqCst);
        self.wake();
    }

    /// Makes the task do another pass. This costs a system call only if the task is asleep.
    fn wake(&self) {
        if self.activity.swap(RUNG, SeqCst) == ASLEEP {
            let _ = self.futex(FUTEX_WAKE_PRIVATE, 1);
        }
    }

    fn futex(&self, operation: u32, value: u32) -> SysResult {
        // SAFETY: the word is live, and there is no timeout.
        unsafe { syscall!(__NR_futex, self.activity.as_ptr(), operation, value) }
    }

    /// Makes one pass: rings each pending doorbell. A bit is cleared before its ioctl, so a post that comes during
    /// the ioctl is rung again. Returns false if the kernel had no memory for a doorbell.
    fn ring_pending(&self) -> bool {
        for handle in self.pending_handles() {
            self.ringing.store(handle + 1, SeqCst);
            self.pending[handle / 64 % self.pending.len()].fetch_and(!(1 << (handle % 64)), SeqCst);
            let request = self.requests.load(Relaxed) + handle * self.stride.load(Relaxed);
            let descriptor = self.descriptor.load(Relaxed);
            // SAFETY: the request is the worker's, and has the kernel write nothing.
            let result = unsafe { syscall!(__NR_ioctl, descriptor, RDMA_VERBS_IOCTL, request) };
            // A doorbell that was rung gives EFAULT, since the request has no room for a response. Any other error
            // except ENOMEM means that the QP is gone or going.
            if result == Err(ENOMEM) {
                return false;
            }
        }
        self.ringing.store(0, SeqCst);
        self.passes.fetch_add(1, SeqCst);
        true
    }
}

/// The task's main loop. The task has another thread's thread-local storage, and so must not call libc. The first
/// argument is unused, since the worker cannot set its register on aarch64.
extern "C" fn run(_: usize, ringer: &Ringer) -> ! {
    loop {
        ringer.activity.store(BUSY, SeqCst);
        let is_last_round = ringer.is_stopping.load(SeqCst) != 0;
        // When a ringer ends, the worker rings every QP of its file, and so makes up for a failed doorbell.
        let has_failed = !ringer.ring_pending();
        let is_idle = || {
            ringer
                .activity
                .compare_exchange(BUSY, ASLEEP, SeqCst, SeqCst)
                .is_ok()
        };
        let sleeps = || {
            matches!(
                ringer.futex(FUTEX_WAIT_PRIVATE, ASLEEP),
                Ok(_) | Err(EAGAIN | EINTR)
            )
        };
        if is_last_round || has_failed || (is_idle() && !sleeps()) {
            // SAFETY: the call takes no pointer.
            let _ = unsafe { syscall!(__NR_exit, 0) };
        }
    }
}
