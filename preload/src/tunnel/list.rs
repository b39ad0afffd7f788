//! A growing array in pages of its own. `malloc` is no use here: its memory may be what is pinned.

use core::slice;

use crate::sys::{self, Outcome, number};

pub struct List<T> {
    items: *mut T,
    len: usize,
    /// In bytes.
    mapped: usize,
}

impl<T: Copy> List<T> {
    pub const fn new() -> List<T> {
        List {
            items: core::ptr::dangling_mut(),
            len: 0,
            mapped: 0,
        }
    }

    pub fn items(&self) -> &[T] {
        // SAFETY: that many have been written.
        unsafe { slice::from_raw_parts(self.items, self.len) }
    }

    pub fn insert(&mut self, index: usize, item: T) -> Outcome<()> {
        if (self.len + 1) * size_of::<T>() > self.mapped {
            self.grow()?;
        }
        let index = index.min(self.len);
        // SAFETY: there is room for one more.
        unsafe {
            let place = self.items.add(index);
            place.copy_to(place.add(1), self.len - index);
            place.write(item);
        }
        self.len += 1;
        Ok(())
    }

    pub fn remove(&mut self, index: usize) {
        if index < self.len {
            self.len -= 1;
            // SAFETY: both ranges are within the items.
            unsafe {
                self.items
                    .add(index + 1)
                    .copy_to(self.items.add(index), self.len - index)
            };
        }
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }

    fn grow(&mut self) -> Outcome<()> {
        let size = (2 * self.mapped).max(4096);
        let address = match self.mapped {
            0 => sys::map_zeros(size),
            // SAFETY: our own mapping, to which no reference exists.
            old => unsafe {
                sys::call(
                    number::MREMAP,
                    [self.items as usize, old, size, sys::MREMAP_MAYMOVE],
                )
            },
        }?;
        (self.items, self.mapped) = (address as *mut T, size);
        Ok(())
    }
}
