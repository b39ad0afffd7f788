//! The card's objects of one kind, by number.

use std::collections::BTreeMap;
use std::ops::Range;

use super::errors::Status;

/// Objects, and the numbers that they can have. Numbers are given out in turn, so that a stale one seldom names a
/// new object.
pub struct Table<T> {
    objects: BTreeMap<u64, T>,
    numbers: Range<u64>,
    next: u64,
}

impl<T> Table<T> {
    /// An empty table, for `count` numbers from `first`.
    pub fn new(first: u64, count: u64) -> Self {
        Self {
            objects: BTreeMap::new(),
            numbers: first..first + count,
            next: first,
        }
    }

    /// Adds an object, and gives its number.
    pub fn insert(&mut self, object: T) -> Result<u64, Status> {
        let mut numbers = (self.next..self.numbers.end).chain(self.numbers.start..self.next);
        let number = numbers
            .find(|number| !self.objects.contains_key(number))
            .ok_or(Status::Limit)?;
        self.objects.insert(number, object);
        self.next = number + 1;
        Ok(number)
    }

    /// Destroys an object.
    pub fn remove(&mut self, number: u64) -> Result<(), Status> {
        self.objects
            .remove(&number)
            .map(drop)
            .ok_or(Status::NoSuchObject)
    }

    /// The object with a number.
    pub fn get(&self, number: u64) -> Result<&T, Status> {
        self.objects.get(&number).ok_or(Status::NoSuchObject)
    }

    /// The object with a number, to be changed.
    pub fn get_mut(&mut self, number: u64) -> Result<&mut T, Status> {
        self.objects.get_mut(&number).ok_or(Status::NoSuchObject)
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

    #[test]
    fn a_number_is_used_again_only_after_the_others() {
        let mut table = Table::new(5, 2);
        assert_eq!(table.insert(()), Ok(5));
        assert_eq!(table.remove(5), Ok(()));
        assert_eq!(
            [(); 3].map(|()| table.insert(())),
            [Ok(6), Ok(5), Err(Status::Limit)]
        );
    }
}
