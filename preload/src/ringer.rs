//! One ringer: what the application's threads and its task share, and the code that the task runs.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, AtomicUsize};

use abi::Ring;

use crate::sys::{self, Outcome, number};
use crate::{delegate, node};

const HANDLES: usize = 1024;

const ASLEEP: u32 = 0;
const BUSY: u32 = 1;
const RUNG: u32 = 2;

const FUTEX_WAIT_PRIVATE: usize = 128;
const FUTEX_WAKE_PRIVATE: usize = 129;

/// All zeros when it is unused.
#[repr(C, align(16))]
pub struct Ringer {
    /// First, where the kernel clears it when the task ends.
    is_alive: AtomicU32,
    is_dismissed: AtomicU32,
    activity: AtomicU32,
    /// Our node's descriptor plus one, once the task can be rung.
    node: AtomicI32,
    /// From the worker's answer.
    descriptor: AtomicUsize,
    requests: AtomicUsize,
    stride: AtomicUsize,
    count: AtomicUsize,
    /// A bit for each handle.
    pending: [AtomicU64; HANDLES / 64],
    /// The handle that is being rung, plus one.
    ringing: AtomicUsize,
    /// Counts the task's passes through `pending`.
    passes: AtomicU32,
    /// For each handle, the epoch in which it may be rung.
    entrusted: [AtomicU32; HANDLES],
    stack: UnsafeCell<[u128; 128]>,
}

impl Ringer {
    pub fn is_free(&self) -> bool {
        self.is_alive.load(SeqCst) == 0
    }

    /// Whether it was started for this node. It may have ended since.
    pub fn is_for(&self, node: c_int) -> bool {
        self.node.load(SeqCst) == node.wrapping_add(1) && node >= 0
    }

    /// It must be free, and no other thread may be starting it.
    pub fn start(&self, node: c_int) -> Outcome<()> {
        self.node.store(0, SeqCst);
        self.is_dismissed.store(0, SeqCst);
        self.ringing.store(0, SeqCst);
        self.pending.iter().for_each(|word| word.store(0, Relaxed));
        self.entrusted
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
        delegate::offer(|pid| {
            ring = node::send(node, Ring { pid, ..ring })?;
            Ok(ring.pid)
        })
        .inspect_err(|_| self.is_alive.store(0, SeqCst))?;
        self.descriptor.store(ring.descriptor as usize, Relaxed);
        self.requests.store(ring.requests as usize, Relaxed);
        self.stride.store(ring.stride as usize, Relaxed);
        self.count.store(ring.count as usize, Relaxed);
        self.node.store(node + 1, SeqCst);
        Ok(())
    }

    pub fn entrust(&self, handle: usize, epoch: u32) {
        if let Some(slot) = self
            .entrusted
            .get(handle)
            .filter(|_| handle < self.count.load(Relaxed))
        {
            slot.store(epoch, Relaxed);
        }
    }

    /// False if the QP was not entrusted to it in this epoch, or it has ended.
    pub fn ring(&self, handle: usize, epoch: u32) -> bool {
        if self
            .entrusted
            .get(handle)
            .is_none_or(|slot| slot.load(Relaxed) != epoch)
        {
            return false;
        }
        self.pending[handle / 64].fetch_or(1 << (handle % 64), SeqCst);
        self.wake();
        !self.is_free()
    }

    /// Returns once every doorbell that it has taken so far is rung. If it has ended, `ring` does the rest.
    pub fn finish(&self, ring: impl Fn(usize)) {
        const PAUSE: [i64; 2] = [0, 50_000];
        let first = self.passes.load(SeqCst);
        while !self.is_free() {
            // Other threads may keep it busy for ever. The pass that is under way may have missed ours.
            if self.activity.load(SeqCst) == ASLEEP
                || self.passes.load(SeqCst).wrapping_sub(first) >= 2
            {
                return;
            }
            // SAFETY: the pointer is to a constant.
            let _ = unsafe { sys::call(number::NANOSLEEP, [PAUSE.as_ptr() as usize]) };
        }
        self.ringing
            .load(SeqCst)
            .checked_sub(1)
            .into_iter()
            .chain(self.pending_handles())
            .for_each(ring);
        self.node.store(0, SeqCst);
    }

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

    pub fn dismiss(&self) {
        self.node.store(0, SeqCst);
        self.is_dismissed.store(1, SeqCst);
        self.wake();
    }

    fn wake(&self) {
        if self.activity.swap(RUNG, SeqCst) == ASLEEP {
            let _ = self.futex(FUTEX_WAKE_PRIVATE, 1);
        }
    }

    fn futex(&self, operation: usize, value: u32) -> Outcome {
        // SAFETY: the word is live, and there is no timeout.
        unsafe {
            sys::call(
                number::FUTEX,
                [self.activity.as_ptr() as usize, operation, value as usize],
            )
        }
    }

    fn ring_pending(&self) {
        for handle in self.pending_handles() {
            self.ringing.store(handle + 1, SeqCst);
            self.pending[handle / 64 % self.pending.len()].fetch_and(!(1 << (handle % 64)), SeqCst);
            let request = self.requests.load(Relaxed) + handle * self.stride.load(Relaxed);
            let arguments = [
                self.descriptor.load(Relaxed),
                sys::RDMA_VERBS_IOCTL as usize,
                request,
            ];
            // SAFETY: the request is the worker's, and has the kernel write nothing.
            let _ = unsafe { sys::call(number::IOCTL, arguments) };
        }
        self.ringing.store(0, SeqCst);
        self.passes.fetch_add(1, SeqCst);
    }
}

/// The task has another thread's TLS, and so must not call libc.
extern "C" fn run(_: usize, ringer: &Ringer) -> ! {
    loop {
        ringer.activity.store(BUSY, SeqCst);
        let is_last_round = ringer.is_dismissed.load(SeqCst) != 0;
        ringer.ring_pending();
        let is_idle = || {
            ringer
                .activity
                .compare_exchange(BUSY, ASLEEP, SeqCst, SeqCst)
                .is_ok()
        };
        let sleeps = || {
            matches!(
                ringer.futex(FUTEX_WAIT_PRIVATE, ASLEEP),
                Ok(_) | Err(sys::EAGAIN | sys::EINTR)
            )
        };
        if is_last_round || (is_idle() && !sleeps()) {
            // SAFETY: takes no pointer.
            let _ = unsafe { sys::call(number::EXIT, [0]) };
        }
    }
}
