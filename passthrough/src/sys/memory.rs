//! Mapped memory that the kernel or a sandboxed program may change at any time.
//!
//! No plain reference to such memory is ever made: it is only copied from and to, or used as atomics.

use std::io;
use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, compiler_fence};

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap, mmap_anonymous, mprotect, munmap};

/// A mapping in this process, which is unmapped when this is dropped.
#[derive(Debug)]
pub struct MappedMemory {
    start: NonNull<u8>,
    len: usize,
    /// The size of the inaccessible pages that follow the first `len` bytes.
    guard_len: usize,
}

// SAFETY: the value owns its mapping, as a `Box` does.
unsafe impl Send for MappedMemory {}

impl MappedMemory {
    /// Maps the first `len` bytes of a file for reading and writing. The file must never shrink below that, or
    /// an access would raise SIGBUS.
    pub fn shared(file: BorrowedFd<'_>, len: usize) -> io::Result<MappedMemory> {
        // SAFETY: the kernel chooses a free address, so no existing memory is replaced.
        let start = unsafe {
            mmap(
                ptr::null_mut(),
                len,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::SHARED,
                file,
                0,
            )
        }?;
        Ok(MappedMemory {
            start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?,
            len,
            guard_len: 0,
        })
    }

    /// Maps private memory followed by a guard page, which stops a driver that writes past the end.
    pub fn guarded(len: usize) -> io::Result<MappedMemory> {
        let guard_len = rustix::param::page_size();
        // SAFETY: the kernel chooses a free address, so no existing memory is replaced.
        let start = unsafe {
            mmap_anonymous(
                ptr::null_mut(),
                len + guard_len,
                ProtFlags::empty(),
                MapFlags::PRIVATE,
            )
        }?;
        let mapping = MappedMemory {
            start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?,
            len,
            guard_len,
        };
        // SAFETY: the range is part of the mapping just made.
        unsafe { mprotect(start, len, MprotectFlags::READ | MprotectFlags::WRITE) }?;
        Ok(mapping)
    }

    /// The address of the first byte.
    pub fn address(&self) -> u64 {
        self.start.as_ptr() as u64
    }

    /// Copies `bytes` to `offset`. Panics if they do not fit.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: `checked_pointer` checks the range, and no reference to these pages exists.
        unsafe {
            ptr::copy_nonoverlapping(
                bytes.as_ptr(),
                self.checked_pointer(offset, bytes.len()),
                bytes.len(),
            )
        }
    }

    /// Fills `bytes` from `offset`, and panics if that is out of range. A concurrent writer can tear the copy,
    /// but could as well have written those bytes.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: as in `write`; every bit pattern is a valid byte.
        unsafe {
            ptr::copy_nonoverlapping(
                self.checked_pointer(offset, bytes.len()),
                bytes.as_mut_ptr(),
                bytes.len(),
            )
        };
        // Later code must read the copy, not the source again.
        compiler_fence(Ordering::SeqCst);
    }

    fn checked_pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(
            offset <= self.len && len <= self.len - offset,
            "outside the mapping"
        );
        self.start.as_ptr().wrapping_add(offset)
    }
}

impl Drop for MappedMemory {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping, and no reference to it exists.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len + self.guard_len) };
    }
}

/// A shared mapping that is used as an array of atomic words.
pub struct SharedWords<T = AtomicU64>(MappedMemory, PhantomData<T>);

/// An atomic integer.
pub trait Word: Sync {}
impl Word for AtomicU32 {}
impl Word for AtomicU64 {}

// SAFETY: the memory is reached only through atomics.
unsafe impl<T: Word> Sync for SharedWords<T> {}

impl<T: Word> SharedWords<T> {
    /// Maps the first `count` words of a file, which must never shrink below that.
    pub fn map(file: BorrowedFd<'_>, count: usize) -> io::Result<SharedWords<T>> {
        Ok(SharedWords(
            MappedMemory::shared(file, count * size_of::<T>())?,
            PhantomData,
        ))
    }
}

impl<T: Word> std::ops::Deref for SharedWords<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is aligned to a page and lives as long as `self`. Any bits are a valid word.
        unsafe {
            std::slice::from_raw_parts(self.0.start.as_ptr().cast(), self.0.len / size_of::<T>())
        }
    }
}
