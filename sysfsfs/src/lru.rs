//! A small least-recently-used cache, which bounds the memory and descriptors that a reader of the filtered sysfs
//! can make this process hold.

use std::collections::VecDeque;

/// The `N` values that were inserted last, by key. To use a value, take it out and put it back, so that no
/// lock is held meanwhile.
pub(crate) struct LruCache<V, const N: usize>(VecDeque<(u64, V)>);

impl<V, const N: usize> Default for LruCache<V, N> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<V, const N: usize> LruCache<V, N> {
    /// Inserts a value, and evicts the oldest if the cache is full. It does not replace a value with the same
    /// key, so [`Self::take`] that first.
    pub fn put(&mut self, key: u64, value: V) {
        self.0.truncate(N - 1);
        self.0.push_front((key, value));
    }

    /// Removes and returns the value for `key`.
    pub fn take(&mut self, key: u64) -> Option<V> {
        let index = self.0.iter().position(|(held, _)| *held == key)?;
        self.0.remove(index).map(|(_, value)| value)
    }
}
