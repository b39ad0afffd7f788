//! A card's objects of one kind, by number.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::Range;

/// How a kind of card reports a table's errors.
pub trait TableError {
    /// Every number is in use.
    const FULL: Self;
    /// No object has the number.
    const MISSING: Self;
}

/// Objects, and the numbers that they can have. Numbers are given out in turn, so that a stale one seldom names a
/// new object.
pub struct Table<T, E> {
    objects: BTreeMap<u64, T>,
    numbers: Range<u64>,
    next: u64,
    error: PhantomData<E>,
}

impl<T, E: TableError> Table<T, E> {
    /// An empty table, for `count` numbers from `first`.
    pub fn new(first: u64, count: u64) -> Self {
        Self {
            objects: BTreeMap::new(),
            numbers: first..first + count,
            next: first,
            error: PhantomData,
        }
    }

    /// Adds an object, and gives its number.
    pub fn insert(&mut self, object: T) -> Result<u64, E> {
        let mut numbers = (self.next..self.numbers.end).chain(self.numbers.start..self.next);
        let number = numbers
            .find(|number| !self.objects.contains_key(number))
            .ok_or(E::FULL)?;
        self.objects.insert(number, object);
        self.next = number + 1;
        Ok(number)
    }

    /// Destroys an object.
    pub fn remove(&mut self, number: u64) -> Result<(), E> {
        self.objects.remove(&number).map(drop).ok_or(E::MISSING)
    }

    /// The object with a number.
    pub fn get(&self, number: u64) -> Result<&T, E> {
        self.objects.get(&number).ok_or(E::MISSING)
    }

    /// The object with a number, to be changed.
    pub fn get_mut(&mut self, number: u64) -> Result<&mut T, E> {
        self.objects.get_mut(&number).ok_or(E::MISSING)
    }

    /// The number of each object.
    pub fn numbers(&self) -> Vec<u64> {
        self.objects.keys().copied().collect()
    }

    /// The number of the first object that `wanted` accepts.
    pub fn find(&self, wanted: impl Fn(&T) -> bool) -> Option<u64> {
        self.objects
            .iter()
            .find_map(|(&number, object)| wanted(object).then_some(number))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl TableError for &str {
        const FULL: Self = "full";
        const MISSING: Self = "missing";
    }

    #[test]
    fn a_number_is_used_again_only_after_the_others() {
        let mut table = Table::new(5, 2);
        assert_eq!(table.insert(()), Ok(5));
        assert_eq!(table.remove(5), Ok(()));
        assert_eq!(
            [(); 3].map(|()| table.insert(())),
            [Ok(6), Ok(5), Err("full")]
        );
    }
}
