//! The slots in which the worker, the host process that serves a node, puts the tunnel's answers (`abi::tunnel`).
//!
//! After a fork or a crash of the worker, the address here is out of date. That is harmless: the worker then uses no
//! slot, and sends the new address.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use abi::tunnel::{SLOT_LEN, SLOTS};

/// The address of the first slot, or 0 until the worker has sent it.
static AREA: AtomicUsize = AtomicUsize::new(0);
static IS_TAKEN: [AtomicBool; SLOTS] = [const { AtomicBool::new(false) }; SLOTS];

/// Records where the slots are.
pub fn set_area(address: usize) {
    AREA.store(address, Relaxed);
}

/// Runs `work` with the address of a slot that no other thread uses, or with 0 if there is none.
pub fn with_slot<T>(work: impl FnOnce(usize) -> T) -> T {
    let area = AREA.load(Relaxed);
    let mut slots = IS_TAKEN.iter().enumerate();
    let Some((index, is_taken)) =
        slots.find(|(_, is_taken)| area != 0 && !is_taken.swap(true, Acquire))
    else {
        return work(0);
    };
    let result = work(area + index * SLOT_LEN);
    is_taken.store(false, Release);
    result
}
