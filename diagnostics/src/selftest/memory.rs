//! Buffers for the self-test to register, and the two things that its checks of gVisor do to them: forking and
//! unmapping. The bytes are atomic because the device writes them.

#![allow(unsafe_code)]

use std::io::Read;
use std::os::fd::AsFd;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Result, ensure};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

const PROTECTION: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Allocates `length` bytes on the heap, each set to `byte(index)`.
pub fn filled(length: usize, byte: fn(usize) -> u8) -> Vec<AtomicU8> {
    (0..length)
        .map(|index| AtomicU8::new(byte(index)))
        .collect()
}

/// Forks, and has both processes write `memory`: first the parent sets each byte to `byte(index)`, and then
/// the child zeroes its own copy and exits.
pub fn write_on_both_sides_of_a_fork(memory: &[AtomicU8], byte: fn(usize) -> u8) -> Result<()> {
    let fill = |byte: fn(usize) -> u8| {
        for (index, cell) in memory.iter().enumerate() {
            cell.store(byte(index), Ordering::Release);
        }
    };
    let (mut reader, writer) = std::io::pipe()?;
    // SAFETY: the child only closes, reads, stores and exits, which is safe whatever other threads hold.
    match unsafe { fork() }? {
        ForkResult::Child => {
            drop(writer);
            // This returns when the parent has written the memory and closed its end of the pipe.
            let _ = reader.read(&mut [0]);
            fill(|_| 0);
            // SAFETY: `_exit` has no preconditions. It skips the destructors of the parent's verbs objects.
            unsafe { libc::_exit(0) }
        }
        ForkResult::Parent { child } => {
            fill(byte);
            drop(writer);
            let status = waitpid(child, None)?;
            ensure!(
                status == WaitStatus::Exited(child, 0),
                "the child could not write its copy: {status:?}"
            );
            Ok(())
        }
    }
}

/// A mapping, which stays until the process ends.
pub struct Pages(&'static [AtomicU8]);

impl Pages {
    /// Maps `length` bytes of zeros.
    pub fn new(length: usize) -> Result<Pages> {
        // SAFETY: the kernel chooses a free place.
        let start = unsafe { mmap_anonymous(null_mut(), length, PROTECTION, MapFlags::PRIVATE) }?;
        // SAFETY: the bytes are mapped and initialised, and `replace` leaves them so.
        Ok(Pages(unsafe {
            std::slice::from_raw_parts(start.cast(), length)
        }))
    }

    /// Maps the first `length` bytes of a file, which must never be shorter than that.
    pub fn of_file(file: impl AsFd, length: usize) -> Result<Pages> {
        // SAFETY: the kernel chooses a free place.
        let start = unsafe { mmap(null_mut(), length, PROTECTION, MapFlags::SHARED, file, 0) }?;
        // SAFETY: the bytes stay mapped, and are atomic, so others may write them.
        Ok(Pages(unsafe {
            std::slice::from_raw_parts(start.cast(), length)
        }))
    }

    /// The mapping's bytes.
    pub fn bytes(&self) -> &[AtomicU8] {
        self.0
    }

    /// Unmaps the pages, and maps new zeroed ones at the same address.
    pub fn replace(&self) {
        let (start, length) = (self.0.as_ptr().cast_mut().cast(), self.0.len());
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: the range is ours, and this thread, the only one, touches nothing in between.
        let replaced = unsafe {
            munmap(start, length).and_then(|()| mmap_anonymous(start, length, PROTECTION, flags))
        };
        replaced.expect("a range that was just unmapped can be mapped");
    }
}
