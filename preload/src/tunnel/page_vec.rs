//! A growable array in pages of its own. It cannot use `malloc`, whose pages may be pinned and so missing from the
//! child of a fork.

use core::slice;

use linux_raw_sys::general::{__NR_mremap, MREMAP_MAYMOVE};

use crate::sys::{self, SysResult, syscall};

/// An array that maps memory as it grows, and never frees it.
pub struct PageVec<T> {
    items: *mut T,
    len: usize,
    /// The size of the mapping at `items`, in bytes, or 0 if there is none.
    mapped: usize,
}

// SAFETY: the array owns its pages and the items in them.
unsafe impl<T: Send> Send for PageVec<T> {}

impl<T: Copy> PageVec<T> {
    pub const fn new() -> PageVec<T> {
        PageVec {
            items: core::ptr::dangling_mut(),
            len: 0,
            mapped: 0,
        }
    }

    pub fn items(&self) -> &[T] {
        // SAFETY: `len` items have been written.
        unsafe { slice::from_raw_parts(self.items, self.len) }
    }

    /// Inserts an item at `index`, or at the end if `index` is past it. Fails if no memory can be mapped.
    pub fn insert(&mut self, index: usize, item: T) -> SysResult<()> {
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

    /// Removes the item at `index`, if there is one.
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

    /// Doubles the mapping, which may move.
    fn grow(&mut self) -> SysResult<()> {
        let size = (2 * self.mapped).max(sys::SMALLEST_PAGE);
        let address = match self.mapped {
            0 => sys::map_zeros(size),
            // SAFETY: the array owns the mapping, and no reference into it exists.
            old => unsafe { syscall!(__NR_mremap, self.items, old, size, MREMAP_MAYMOVE) },
        }?;
        (self.items, self.mapped) = (address as *mut T, size);
        Ok(())
    }
}
