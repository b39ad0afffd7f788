//! Rings a soft device's doorbell without the worker, through a ringer: a task of this address space that
//! may send the kernel nothing but doorbells.
//!
//! Nobody waits for a ringer's result. So it gets only a QP whose doorbell the worker has rung with success,
//! and only until the next call of any other kind, which might change or destroy that QP. What a ringer leaves
//! undone when it is killed, the worker rings, and so do we before our next call.

use core::ffi::c_int;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicUsize};

use crate::node;
use crate::ringer::Ringer;
use crate::sys::{self, Outcome, number};

/// `POST_SEND`: command 28, with 8 words in and 1 out.
const HEADER: [u32; 2] = [28, 8 | 1 << 16];
const SEND_WR_SIZES: core::ops::RangeInclusive<u32> = 56..=4096;

/// How many open devices of a process can have one.
type Ringers = [Ringer; 4];

static RINGERS: AtomicUsize = AtomicUsize::new(0);

/// Counts the calls of other kinds. It is odd, and so never the 0 of a new ringer's table.
static EPOCH: AtomicU32 = AtomicU32::new(1);

/// A program that rings now and then between other calls would gain nothing from a ringer.
static STREAK: AtomicU32 = AtomicU32::new(0);
/// Making a ringer takes about as long as this many doorbells do through the worker.
static STREAK_NEEDED: AtomicU32 = AtomicU32::new(64);

/// Makes a `write` by `plain`, unless it is a doorbell that a ringer can take.
///
/// # Safety
/// If the descriptor has a ringer, `buffer` must be readable for `count` bytes.
pub unsafe fn write(
    descriptor: c_int,
    buffer: usize,
    count: usize,
    plain: impl FnOnce() -> Outcome,
) -> Outcome {
    let (epoch, ringer) = (EPOCH.load(SeqCst), ringer_of(descriptor));
    if let Some(ringer) = ringer {
        // SAFETY: the caller's promise.
        let Some(handle) = (unsafe { rung_by(buffer, count) }) else {
            return other_call(descriptor, plain);
        };
        if ringer.ring(handle, epoch) {
            return Ok(count);
        }
        return plain().inspect(|_| ringer.entrust(handle, epoch));
    }
    finish_ringing(descriptor);
    let written = plain()?;
    // SAFETY: the kernel has just read it.
    if written == count && unsafe { rung_by(buffer, count) }.is_some() {
        lengthen_streak(descriptor);
    }
    Ok(written)
}

/// Makes a verbs call that is no doorbell, after the doorbells that came before it.
pub fn other_call(descriptor: c_int, call: impl FnOnce() -> Outcome) -> Outcome {
    finish_ringing(descriptor);
    let outcome = call();
    EPOCH.fetch_add(2, SeqCst);
    STREAK.store(0, Relaxed);
    outcome
}

/// Call this when the descriptor may have come to mean another open file.
pub fn forget(descriptor: c_int) {
    all_for(descriptor).for_each(Ringer::dismiss);
}

fn finish_ringing(descriptor: c_int) {
    let ring = |handle: usize| {
        let mut response = 0u32;
        let response = &raw mut response as usize;
        let [low, high] = [response as u32, (response >> 32) as u32];
        let command = [
            HEADER[0],
            HEADER[1],
            low,
            high,
            handle as u32,
            0,
            0,
            *SEND_WR_SIZES.start(),
        ];
        // The descriptor may have come to mean another file.
        if node::is_ours(descriptor) {
            // SAFETY: the command points to nothing but its response.
            let _ = unsafe {
                sys::call(
                    number::WRITE,
                    [
                        descriptor as usize,
                        command.as_ptr() as usize,
                        size_of_val(&command),
                    ],
                )
            };
        }
    };
    all_for(descriptor).for_each(|ringer| ringer.finish(ring));
}

/// The QP's handle, if this is `POST_SEND` with no work request.
///
/// # Safety
/// `buffer` must be readable for `count` bytes.
pub unsafe fn rung_by(buffer: usize, count: usize) -> Option<usize> {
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
    // SAFETY: null, or the mapping that `make_room` made. Zeros are a valid value, and it is never unmapped.
    unsafe { (RINGERS.load(Acquire) as *const Ringers).as_ref() }
}

fn ringer_of(descriptor: c_int) -> Option<&'static Ringer> {
    all_for(descriptor).find(|ringer| !ringer.is_free())
}

fn all_for(descriptor: c_int) -> impl Iterator<Item = &'static Ringer> {
    ringers()
        .into_iter()
        .flatten()
        .filter(move |ringer| ringer.is_for(descriptor))
}

fn lengthen_streak(descriptor: c_int) {
    static LOCK: sys::Lock = sys::Lock::new();
    let needed = STREAK_NEEDED.load(Relaxed);
    if STREAK.fetch_add(1, Relaxed) < needed {
        return;
    }
    LOCK.try_hold(|| {
        STREAK.store(0, Relaxed);
        let start = || {
            let free = ringers()
                .or_else(make_room)?
                .iter()
                .find(|ringer| ringer.is_free());
            free?.start(descriptor).ok()
        };
        if ringer_of(descriptor).is_none() && node::is_ours(descriptor) && start().is_none() {
            STREAK_NEEDED.store(needed.saturating_mul(4), Relaxed);
        }
    });
}

/// A forked child finds zeros there, and so no ringer.
fn make_room() -> Option<&'static Ringers> {
    const MADV_WIPEONFORK: usize = 18;
    let address = sys::map_zeros(size_of::<Ringers>()).ok()?;
    // SAFETY: the mapping is new, and ours.
    unsafe {
        sys::call(
            number::MADVISE,
            [address, size_of::<Ringers>(), MADV_WIPEONFORK],
        )
    }
    .ok()?;
    RINGERS.store(address, Release);
    ringers()
}
