//! The pages of this program that a device can reach. They are kept from forks: the sentry would share them
//! with the child, and move the parent to a copy at its next write.

use core::cell::UnsafeCell;
use core::ops::Range;

use super::list::List;
use crate::sys;

struct Pinned(sys::Lock, UnsafeCell<List<(usize, usize)>>);

// SAFETY: the cell is reached only under the lock.
unsafe impl Sync for Pinned {}

/// Lends `work` the start and end of each pinned range, in order. They may overlap, and repeat.
pub fn with<T>(work: impl FnOnce(&mut List<(usize, usize)>) -> T) -> T {
    static PINNED: Pinned = Pinned(sys::Lock::new(), UnsafeCell::new(List::new()));
    // SAFETY: the lock is held.
    PINNED.0.hold(|| work(unsafe { &mut *PINNED.1.get() }))
}

/// If this fails, a fork makes the worker revoke the range, which is safe.
pub fn add(pages: Range<usize>) {
    with(|pinned| {
        let range = (pages.start, pages.end);
        if pinned
            .insert(
                pinned.items().partition_point(|other| *other < range),
                range,
            )
            .is_ok()
        {
            let _ = sys::advise(&pages, sys::MADV_DONTFORK);
        }
    });
}

/// Gives forks those of the pages that no other range holds.
pub fn remove(pages: Range<usize>) {
    with(|pinned| {
        let Ok(index) = pinned.items().binary_search(&(pages.start, pages.end)) else {
            return;
        };
        pinned.remove(index);
        let mut next = pages.start;
        let others = pinned
            .items()
            .iter()
            .take_while(|(start, _)| *start < pages.end);
        for (start, end) in others.chain(&[(pages.end, pages.end)]) {
            if next < *start {
                let _ = sys::advise(&(next..*start), sys::MADV_DOFORK);
            }
            next = next.max(*end);
        }
    });
}
