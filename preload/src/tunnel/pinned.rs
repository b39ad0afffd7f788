//! Under gVisor, tracks the pages of this program that a device can reach, and keeps forks from inheriting them.
//!
//! After a fork gVisor would share such a page with the child, and move the parent to a copy at its next write. The
//! device would then no longer see the parent's memory.

use core::ops::Range;

use linux_raw_sys::general::{MADV_DOFORK, MADV_DONTFORK};

use super::page_vec::PageVec;
use crate::lock::Lock;
use crate::sys;

/// Runs `work` on the sorted list of the start and end of each pinned range. Ranges may overlap, and repeat.
pub fn with<T>(work: impl FnOnce(&mut PageVec<(usize, usize)>) -> T) -> T {
    static PINNED: Lock<PageVec<(usize, usize)>> = Lock::new(PageVec::new());
    PINNED.hold(work)
}

/// Records a pinned range and marks it `MADV_DONTFORK`. A failure is safe to ignore: a fork then makes the worker, the
/// host process that serves the sandbox, take the range away from the device.
pub fn add(pages: Range<usize>) {
    with(|pinned| {
        let range = (pages.start, pages.end);
        let index = pinned.items().partition_point(|other| *other < range);
        if pinned.insert(index, range).is_ok() {
            let _ = sys::advise(&pages, MADV_DONTFORK);
        }
    });
}

/// Forgets one pinned range, and lets forks inherit those of its pages that no other range holds.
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
                let _ = sys::advise(&(next..*start), MADV_DOFORK);
            }
            next = next.max(*end);
        }
    });
}
