//! What the checks of gVisor do to registered memory: they fork, and they unmap it.

#![allow(unsafe_code)]

use std::io::Read;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Result, ensure};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

/// Forks. The parent writes `byte(index)` all over `memory` while the child lives, and then the child writes zeros.
pub fn write_on_both_sides_of_a_fork(memory: &[AtomicU8], byte: fn(usize) -> u8) -> Result<()> {
    let fill = |byte: fn(usize) -> u8| {
        for (index, cell) in memory.iter().enumerate() {
            cell.store(byte(index), Ordering::Release);
        }
    };
    let (mut turn, parents_turn) = std::io::pipe()?;
    // SAFETY: the child only closes, reads, stores and exits, which is safe whatever other threads hold.
    match unsafe { fork() }? {
        ForkResult::Child => {
            drop(parents_turn);
            let _ = turn.read(&mut [0]);
            fill(|_| 0);
            // SAFETY: it has no conditions, and skips the destructors of the parent's verbs objects.
            unsafe { libc::_exit(0) }
        }
        ForkResult::Parent { child } => {
            fill(byte);
            drop(parents_turn);
            let status = waitpid(child, None)?;
            ensure!(
                status == WaitStatus::Exited(child, 0),
                "the child could not write its copy: {status:?}"
            );
            Ok(())
        }
    }
}

/// Anonymous pages of their own, which stay mapped until the process ends.
pub struct Pages(&'static [AtomicU8]);

impl Pages {
    /// Maps `length` bytes of zeros.
    pub fn new(length: usize) -> Result<Pages> {
        // SAFETY: the kernel chooses a free place.
        let start = unsafe { mmap_anonymous(null_mut(), length, READ_WRITE, MapFlags::PRIVATE) }?;
        // SAFETY: the bytes are mapped and initialised, and `replace` leaves them so.
        Ok(Pages(unsafe {
            std::slice::from_raw_parts(start.cast(), length)
        }))
    }

    /// Their contents.
    pub fn bytes(&self) -> &[AtomicU8] {
        self.0
    }

    /// Unmaps them, and maps new zeros at the same address.
    pub fn replace(&self) {
        let (start, length) = (self.0.as_ptr().cast_mut().cast(), self.0.len());
        // SAFETY: the range is ours, and this thread, the only one, touches nothing in between.
        let replaced = unsafe {
            munmap(start, length).and_then(|()| {
                mmap_anonymous(
                    start,
                    length,
                    READ_WRITE,
                    MapFlags::PRIVATE | MapFlags::FIXED,
                )
            })
        };
        replaced.expect("a range that was just unmapped can be mapped");
    }
}

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
