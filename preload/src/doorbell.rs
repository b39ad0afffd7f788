//! Decides which of Soft-RoCE's doorbells go to a ringer, and when to start one.
//!
//! A doorbell tells a device that a queue pair (QP) has new work. Soft-RoCE (rxe) has no page to write for that: its
//! doorbell is a `write` of `POST_SEND` with no work request. A ringer is a child process that shares this address
//! space and holds the host's device file. A seccomp filter lets it send the kernel nothing but doorbells. That is much
//! faster than a call to the worker, the host process that serves this sandbox. The hooks of `write` and `ioctl` call
//! this module.
//!
//! Nobody waits for a ringer's result. So it gets only a QP whose doorbell the worker has rung with success, and only
//! until the next call of any other kind, which might change or destroy that QP. If a ringer is killed, the worker
//! rings what it left undone, and so does this module before the next call, to keep their order. Ringing twice is
//! harmless.

use core::ffi::c_int;
use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicUsize};

use abi::cast::low_u32;
use linux_raw_sys::general::__NR_write;

use crate::lock::Lock;
use crate::node;
use crate::ringer::Ringer;
use crate::sys::{self, SysResult, syscall};

/// The `struct ib_uverbs_cmd_hdr` of a doorbell: `IB_USER_VERBS_CMD_POST_SEND`, with 8 words in and 1 out.
const HEADER: [u32; 2] = [28, 8 | 1 << 16];
/// The values of `wqe_size` that a doorbell may have. The least is the size of `struct ib_uverbs_send_wr`. A larger one
/// than a page is left for the worker to judge.
const SEND_WR_SIZES: core::ops::RangeInclusive<u32> = 56..=4096;

/// A process's ringers. Each serves one open device; any further device rings through the worker.
type Ringers = [Ringer; 4];

/// The address of the [`Ringers`], or 0 until the first is needed.
static RINGERS: AtomicUsize = AtomicUsize::new(0);

/// The current epoch, which [`other_call`] raises. A ringer records for each QP the epoch in which it may ring it. The
/// epoch starts at 1 and rises by 2, and so never equals the 0 that a new ringer has for every QP. That is also why a
/// `write` need not raise it while its descriptor has no ringer.
static EPOCH: AtomicU32 = AtomicU32::new(1);

/// Counts the doorbells since the last [`other_call`]. A program that rings only now and then between other calls would
/// gain nothing from a ringer.
static STREAK: AtomicU32 = AtomicU32::new(0);
/// The streak at which a ringer is started. Starting one takes about as long as 64 doorbells do through the worker.
/// The number is multiplied by four each time that a start fails.
static STREAK_NEEDED: AtomicU32 = AtomicU32::new(64);

/// Gives a `write` to a ringer, if it is a doorbell that the ringer can take. Otherwise calls `plain`, which makes the
/// ordinary `write`.
///
/// # Safety
/// If the descriptor has a ringer, `buffer` must be readable for `count` bytes.
pub unsafe fn write(
    descriptor: c_int,
    buffer: usize,
    count: usize,
    plain: impl FnOnce() -> SysResult,
) -> SysResult {
    let (epoch, ringer) = (EPOCH.load(SeqCst), ringer_of(descriptor));
    if let Some(ringer) = ringer {
        // SAFETY: the caller's promise.
        let Some(handle) = (unsafe { parse(buffer, count) }) else {
            return other_call(descriptor, plain);
        };
        if ringer.ring(handle, epoch) {
            return Ok(count);
        }
        return plain().inspect(|_| ringer.allow(handle, epoch));
    }
    finish_ringing(descriptor);
    let written = plain()?;
    // SAFETY: the kernel has just read the buffer.
    if written == count && unsafe { parse(buffer, count) }.is_some() {
        lengthen_streak(descriptor);
    }
    Ok(written)
}

/// Makes a verbs call that is not a doorbell, once the doorbells before it have been rung, and starts a new epoch.
pub fn other_call(descriptor: c_int, call: impl FnOnce() -> SysResult) -> SysResult {
    finish_ringing(descriptor);
    let result = call();
    EPOCH.fetch_add(2, SeqCst);
    STREAK.store(0, Relaxed);
    result
}

/// Stops the descriptor's ringer. Call it when the descriptor may have been reused for another open file.
pub fn forget(descriptor: c_int) {
    all_for(descriptor).for_each(Ringer::stop);
}

/// Waits for the descriptor's ringer to ring what is queued. What a dead ringer left is rung through the worker.
fn finish_ringing(descriptor: c_int) {
    let ring = |handle: usize| {
        let mut response = 0u32;
        let response = &raw mut response as u64;
        let [low, high] = [response, response >> 32].map(low_u32);
        // The header, the response's address, the QP, no work requests, no scatter entries, and `wqe_size`.
        let command = [
            HEADER[0],
            HEADER[1],
            low,
            high,
            low_u32(handle as u64),
            0,
            0,
            *SEND_WR_SIZES.start(),
        ];
        // The descriptor may have been reused for another file, which must not get this command.
        if node::is_ours(descriptor) {
            // SAFETY: the command points to nothing but its response.
            let _ = unsafe {
                syscall!(
                    __NR_write,
                    descriptor,
                    command.as_ptr(),
                    size_of_val(&command)
                )
            };
        }
    };
    all_for(descriptor).for_each(|ringer| ringer.finish(ring));
}

/// Returns the QP's handle if the bytes of a `write` are a doorbell: `POST_SEND` with no work request.
///
/// # Safety
/// `buffer` must be readable for `count` bytes.
pub unsafe fn parse(buffer: usize, count: usize) -> Option<usize> {
    if count != size_of::<[u32; 8]>() {
        return None;
    }
    // SAFETY: the caller's promise.
    let [command, lengths, _, _, handle, requests, sges, size] =
        unsafe { (buffer as *const [u32; 8]).read_unaligned() };
    let is_doorbell =
        [command, lengths] == HEADER && requests | sges == 0 && SEND_WR_SIZES.contains(&size);
    is_doorbell.then_some(handle as usize)
}

fn ringers() -> Option<&'static Ringers> {
    // SAFETY: the address is null, or that of a permanent mapping, for which zeros are valid.
    unsafe { (RINGERS.load(Acquire) as *const Ringers).as_ref() }
}

/// Returns the descriptor's ringer, if it has one whose task is alive.
fn ringer_of(descriptor: c_int) -> Option<&'static Ringer> {
    all_for(descriptor).find(|ringer| !ringer.is_free())
}

/// Returns the ringers that were started for the descriptor, dead or alive.
fn all_for(descriptor: c_int) -> impl Iterator<Item = &'static Ringer> {
    ringers()
        .into_iter()
        .flatten()
        .filter(move |ringer| ringer.is_for(descriptor))
}

/// Counts a doorbell that went through the worker, and starts a ringer if the streak is long enough.
fn lengthen_streak(descriptor: c_int) {
    static LOCK: Lock = Lock::new(());
    let needed = STREAK_NEEDED.load(Relaxed);
    if STREAK.fetch_add(1, Relaxed) < needed {
        return;
    }
    LOCK.try_hold(|()| {
        STREAK.store(0, Relaxed);
        let start = || {
            // SAFETY: zeros are valid ringers, so the child of a fork has none.
            let ringers: &Ringers = unsafe { sys::wiped_on_fork(&RINGERS) }?;
            let free = ringers.iter().find(|ringer| ringer.is_free());
            free?.start(descriptor).ok()
        };
        if ringer_of(descriptor).is_none() && node::is_ours(descriptor) && start().is_none() {
            STREAK_NEEDED.store(needed.saturating_mul(4), Relaxed);
        }
    });
}
