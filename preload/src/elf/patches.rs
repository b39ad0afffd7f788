//! Remembers what a walk of the loaded objects has patched, so that it is repeated only when it could change something.
//! Each open of a device asks for such a walk, and checking the slots takes much less time than finding them.

use core::sync::atomic::{AtomicUsize, Ordering};

use super::{LoadedObject, Visitor};
use crate::lock::Lock;

/// How many slots are remembered. A process with more has the walk repeated.
const MAX_SLOTS: usize = 128;

/// The slots that one walk has patched.
pub struct Patches {
    /// The number of loads and unloads before the walk, or 0 if the walk must be repeated in any case.
    changes: usize,
    len: usize,
    /// The address of each slot, and its hook.
    slots: [(usize, usize); MAX_SLOTS],
}

impl Patches {
    /// The record of no walk.
    pub const NONE: Patches = Patches {
        changes: 0,
        len: 0,
        slots: [(0, 0); MAX_SLOTS],
    };

    /// Records that `slot` should hold `hook`.
    pub fn add(&mut self, slot: &AtomicUsize, hook: usize) {
        match self.slots.get_mut(self.len) {
            Some(free) => (*free, self.len) = ((slot.as_ptr() as usize, hook), self.len + 1),
            None => self.mark_incomplete(),
        }
    }

    /// Records that the walk must be repeated, although nothing may be loaded meanwhile.
    pub fn mark_incomplete(&mut self) {
        self.changes = 0;
    }

    /// Whether nothing was loaded or unloaded since the walk, and no other library has taken a slot, as UCX can.
    /// `first` is the object that the loader is visiting.
    fn are_intact(&self, first: &LoadedObject) -> bool {
        let mut slots = self.slots.iter().take(self.len);
        self.changes == changes(first)
            && slots.all(|&(slot, hook)| {
                // SAFETY: no object has been unloaded since the slot was found, and none is during a visit.
                unsafe { &*(slot as *const AtomicUsize) }.load(Ordering::Relaxed) == hook
            })
    }
}

/// Runs `walk` and records its patches in `last`, unless those of its last run are intact.
pub fn unless_intact(
    for_each: impl Fn(Visitor<'_>),
    last: &Lock<Patches>,
    walk: impl FnOnce(&mut Patches),
) {
    let (mut patches, mut are_intact) = (Patches::NONE, false);
    for_each(&mut |first| {
        patches.changes = changes(first);
        are_intact = last.try_hold(|last| last.are_intact(first)) == Some(true);
        false
    });
    if !are_intact {
        walk(&mut patches);
        last.try_hold(|last| *last = patches);
    }
}

/// Returns a number that rises at each load and unload, and is never 0.
fn changes(object: &LoadedObject) -> usize {
    1 + object.loads + object.unloads
}
