//! Tracks the ranges that a device has pinned in one gVisor program, and finds those that the program has lost.
//!
//! The program runs in a stub, a host process whose mappings gVisor's kernel changes as it likes. A pinned range
//! is lost once any of its addresses no longer maps the page that it mapped when it was pinned.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;

use proxycore::OnLoss;

use crate::maps::{Vma, holes, overlapping};

/// The pinned ranges of one program, and the mappings that they lie in.
#[derive(Default)]
pub(super) struct Pins {
    /// Each pinned range with the callback that unpins it, by a key that is never reused.
    pinned: HashMap<u64, (Range<u64>, OnLoss)>,
    next_key: u64,
    /// The mappings that are registered with the userfaultfd, by their start. The kernel reports when any of them is
    /// unmapped.
    watched: BTreeMap<u64, Vma>,
    /// The ranges that are no longer pinned, until our library in the sandbox has been told of them.
    pub unpinned: VecDeque<Range<u64>>,
}

impl Pins {
    /// Records a pinned range, and returns its key.
    pub fn add(&mut self, pages: Range<u64>, on_loss: OnLoss) -> u64 {
        self.next_key += 1;
        self.pinned.insert(self.next_key, (pages, on_loss));
        self.next_key
    }

    /// Moves the range with this key to `unpinned`.
    pub fn remove(&mut self, key: u64) {
        self.unpinned
            .extend(self.pinned.remove(&key).map(|(pages, _)| pages));
    }

    /// Whether no range is pinned.
    pub fn is_empty(&self) -> bool {
        self.pinned.is_empty()
    }

    /// Whether all of the pages are in watched mappings that can be written.
    pub fn are_watched(&self, pages: &Range<u64>) -> bool {
        let first = self.watched.range(..=pages.start).next_back();
        let from = first.map_or(pages.start, |(start, _)| *start);
        let vmas = self.watched.range(from..pages.end).map(|(_, vma)| vma);
        holes(vmas.filter(|vma| vma.is_writable()), pages).is_empty()
    }

    /// Records a registered mapping. It replaces any known mappings that the kernel has merged into it.
    pub fn note_watched(&mut self, vma: &Vma) {
        let known = self.watched.range(vma.pages.clone());
        for start in known.map(|(start, _)| *start).collect::<Vec<_>>() {
            self.watched.remove(&start);
        }
        self.watched.insert(vma.pages.start, vma.clone());
    }

    /// Returns the callbacks of the ranges that have lost a page, given the stub's mappings as they are `now`.
    pub fn lost_in(&self, now: &[Vma]) -> Vec<OnLoss> {
        let changes = |old: &Vma| {
            let same = overlapping(now, &old.pages).iter();
            holes(same.filter(|new| new.agrees_with(old)), &old.pages)
        };
        let changed: Vec<_> = self.watched.values().flat_map(changes).collect();
        let is_hit = |pages: &Range<u64>| {
            let next = changed.get(changed.partition_point(|hole| hole.end <= pages.start));
            next.is_some_and(|hole| hole.start < pages.end)
        };
        let lost = self.pinned.values().filter(|(pages, _)| is_hit(pages));
        lost.map(|(_, on_loss)| on_loss.clone()).collect()
    }

    /// Replaces the watched mappings with those of `now` that hold pinned pages. Returns their ranges, which
    /// the caller must register with the userfaultfd.
    pub fn rewatch(&mut self, now: &[Vma]) -> Vec<Range<u64>> {
        let needed = self
            .pinned
            .values()
            .flat_map(|(pages, _)| overlapping(now, pages));
        self.watched.clear();
        for vma in needed {
            self.watched
                .entry(vma.pages.start)
                .or_insert_with(|| vma.clone());
        }
        self.watched.values().map(|vma| vma.pages.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use parking_lot::Mutex;
    use proxycore::Loss;

    use super::*;

    fn vma(pages: Range<u64>, offset: u64) -> Vma {
        Vma {
            pages,
            permissions: *b"rw-s",
            offset,
            file: (1, 5),
            is_window: false,
        }
    }

    /// Returns the starts of the ranges that are lost when the mappings become `now`.
    fn lost(now: &[Vma]) -> Vec<u64> {
        let (mut pins, lost) = (Pins::default(), Arc::new(Mutex::new(Vec::new())));
        pins.note_watched(&vma(10..20, 100));
        pins.note_watched(&vma(20..30, 500));
        for pages in [10..12, 14..16, 18..22] {
            let (lost, start) = (Arc::clone(&lost), pages.start);
            assert!(pins.are_watched(&pages));
            pins.add(pages, Arc::new(move |_| lost.lock().push(start)));
        }
        assert!(!pins.are_watched(&(9..11)) && !pins.are_watched(&(29..31)));
        pins.lost_in(now)
            .iter()
            .for_each(|on_loss| on_loss(Loss::Unmapped));
        let mut lost = lost.lock().clone();
        lost.sort();
        lost
    }

    #[test]
    fn a_range_is_lost_only_if_one_of_its_own_pages_has_changed() {
        assert_eq!(lost(&[vma(5..20, 95), vma(20..40, 500)]), [0u64; 0]);
        assert_eq!(
            lost(&[vma(10..12, 100), vma(14..20, 104), vma(20..22, 500)]),
            [0u64; 0]
        );
        assert_eq!(
            lost(&[vma(10..15, 100), vma(16..20, 106), vma(20..30, 500)]),
            [14]
        );
        assert_eq!(lost(&[vma(10..30, 100)]), [18]);
        assert_eq!(lost(&[vma(10..20, 101), vma(20..30, 500)]), [10, 14, 18]);
        assert_eq!(lost(&[]), [10, 14, 18]);
    }
}
