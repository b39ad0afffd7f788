use std::collections::VecDeque;

/// The `N` values that were put in last. It bounds what a reader can make us remember.
pub(crate) struct Recent<V, const N: usize>(VecDeque<(u64, V)>);

impl<V, const N: usize> Default for Recent<V, N> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<V, const N: usize> Recent<V, N> {
    /// Replaces nothing: `take` the key's old value first.
    pub fn put(&mut self, key: u64, value: V) {
        self.0.truncate(N - 1);
        self.0.push_front((key, value));
    }

    pub fn take(&mut self, key: u64) -> Option<V> {
        let index = self.0.iter().position(|(held, _)| *held == key)?;
        self.0.remove(index).map(|(_, value)| value)
    }
}
