//! The state file: a memfd with what one server of the view (the filtered sysfs) must leave to the next.
//!
//! A server maps it, so a request costs no system call here. A server may be killed between any two stores, and
//! may have been compromised, so whoever reads a word must accept any value.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use abi::cast::to_usize;
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// The number of records: several times a large host's whole sysfs. Only a reader that keeps creating netdevs
/// uses them all, and the kernel's reclaim then makes room again. A page takes memory only once it is used.
const MAX_RECORDS: usize = 400_000;
/// How many bytes of a path one record holds.
pub(super) const PIECE_BYTES: usize = 40;

/// A number in the file. Stores reach the file in the order of the program.
#[repr(transparent)]
pub(super) struct Word(AtomicU64);

impl Word {
    /// Reads the number.
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }

    /// Writes the number, after all earlier writes.
    pub fn set(&self, value: u64) {
        self.0.store(value, Ordering::Release);
    }
}

/// One piece of a path, and the inode whose path ends with it, if there is one.
#[repr(C)]
pub(super) struct Record {
    /// FUSE's lookup count: the references that the kernel has not yet forgotten. It is zero for no inode.
    pub lookups: Word,
    /// The inode's number.
    pub number: Word,
    /// A checksum of the inode's number and whole path.
    pub checksum: Word,
    /// The index of the record with the piece before this one. It is out of range for the first piece.
    pub previous: Word,
    /// The piece, padded with zeros.
    pub piece: [Word; PIECE_BYTES / 8],
}

/// The file's content. All zeros is the state of a new file system.
#[repr(C)]
pub(super) struct Layout {
    /// Zero until a server has read the kernel's INIT request.
    pub init_was_read: Word,
    /// How many of the records have ever been used.
    pub used_records: Word,
    /// The inode table.
    pub records: [Record; MAX_RECORDS],
}

/// A state file. It is sealed at the size of [`Layout`], so no server can make another's mapping fault.
pub(super) struct StateFile(OwnedFd);

impl StateFile {
    /// Creates a file of zeros.
    pub fn new() -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create("rdmaproxy-view", flags)?;
        fs::ftruncate(&file, size_of::<Layout>() as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(Self(file))
    }

    /// Returns another descriptor of the same file.
    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Maps the file.
    pub fn map(&self) -> io::Result<State> {
        let (length, access) = (size_of::<Layout>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses a free address, so no existing memory is replaced.
        let start = unsafe { mmap(ptr::null_mut(), length, access, MapFlags::SHARED, self, 0) }?;
        Ok(State(start.cast()))
    }
}

impl AsFd for StateFile {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A mapped state file.
pub(super) struct State(*mut Layout);

// SAFETY: the value owns its mapping, as a `Box` does, and that holds only atomics.
unsafe impl Send for State {}

impl State {
    /// Returns the record at `index`, if that is in range.
    pub fn record(&self, index: u64) -> Option<&Record> {
        self.records.get(to_usize(index))
    }
}

impl std::ops::Deref for State {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        // SAFETY: the mapping is aligned to a page, lives as long as `self`, and is of a file that cannot shrink.
        // `Layout` consists of atomics, which may hold any bits and change at any time.
        unsafe { &*self.0 }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping, and no reference to it is left.
        let _ = unsafe { munmap(self.0.cast(), size_of::<Layout>()) };
    }
}
