//! Memory that the kernel, or a tenant, changes behind our back. It is only ever copied.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{Ordering, compiler_fence};

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap, mmap_anonymous, mprotect, munmap};

#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    guard: usize,
}

// SAFETY: it owns its pages, as a `Box` does.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Maps a file whose size is sealed, so that no access can fault.
    pub fn shared(file: BorrowedFd<'_>, len: usize) -> io::Result<Mapping> {
        // SAFETY: a new mapping, wherever there is room.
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
        Ok(Mapping {
            start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?,
            len,
            guard: 0,
        })
    }

    /// Private memory with a page after it that stops a driver which writes on and on.
    pub fn guarded(len: usize) -> io::Result<Mapping> {
        let guard = rustix::param::page_size();
        // SAFETY: a new mapping, wherever there is room.
        let start = unsafe {
            mmap_anonymous(
                ptr::null_mut(),
                len + guard,
                ProtFlags::empty(),
                MapFlags::PRIVATE,
            )
        }?;
        let mapping = Mapping {
            start: NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?,
            len,
            guard,
        };
        // SAFETY: part of the mapping just made.
        unsafe { mprotect(start, len, MprotectFlags::READ | MprotectFlags::WRITE) }?;
        Ok(mapping)
    }

    pub fn address(&self) -> u64 {
        self.start.as_ptr() as u64
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: `at` checks the range, and no reference to these pages exists.
        unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len())
        }
    }

    /// A concurrent writer can make the copy inconsistent, which is no worse than what it could write.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: as in `write`; every bit pattern is a valid byte.
        unsafe {
            ptr::copy_nonoverlapping(
                self.at(offset, bytes.len()),
                bytes.as_mut_ptr(),
                bytes.len(),
            )
        };
        // Later code must read the copy, not the source again.
        compiler_fence(Ordering::SeqCst);
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(
            offset <= self.len && len <= self.len - offset,
            "outside the mapping"
        );
        self.start.as_ptr().wrapping_add(offset)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: our own mapping, to which no reference exists.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len + self.guard) };
    }
}
