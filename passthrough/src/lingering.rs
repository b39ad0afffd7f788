//! Keeps a device file's objects counted against the sandbox's limits after the worker (this process) has closed the
//! file, until the kernel has freed it.
//!
//! A mapping of a uverbs file, or a delegate (our task in the application) that is stuck in the kernel, keeps the file
//! and all its RDMA objects alive. To learn when it goes, the worker has each file lock one byte of its device node.
//! The kernel drops that lock when it frees the file, and not before.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use common::retry::Retrier;
use parking_lot::Mutex;
use proxycore::Charges;

use crate::sys::calls::{is_byte_locked, lock_byte};

/// A pass stops once it has found this many files alive, since each test walks all the locks on the node.
const MAX_ALIVE_PER_PASS: usize = 64;

/// The byte lock that shows whether one open file still exists.
pub struct LivenessLock {
    /// Another open of the same node, through which the lock is tested.
    pub probe: Arc<OwnedFd>,
    /// The offset of the byte.
    pub byte: i64,
}

impl LivenessLock {
    /// Has `file` lock a byte of its node. `probe` must be another open of that node.
    pub fn new(file: BorrowedFd<'_>, probe: Arc<OwnedFd>) -> io::Result<LivenessLock> {
        // The byte is chosen at random, since other workers lock the same node. The shift keeps it a valid, positive
        // offset.
        let byte = (RandomState::new().hash_one(0) >> 2).cast_signed();
        lock_byte(file, byte)?;
        Ok(LivenessLock { probe, byte })
    }

    fn is_file_alive(&self) -> bool {
        is_byte_locked(self.probe.as_fd(), self.byte).unwrap_or(true)
    }
}

/// The closed files that are still alive, each with its charges: what it counts against the limits.
#[derive(Default)]
pub struct LingeringFiles {
    files: Mutex<VecDeque<(LivenessLock, Charges)>>,
    retrier: Arc<Retrier>,
}

impl LingeringFiles {
    /// Holds the charges of a file that the worker has closed, until the kernel has freed the file.
    pub fn hold(self: &Arc<Self>, lock: LivenessLock, charges: Charges) {
        if lock.is_file_alive() {
            self.files.lock().push_back((lock, charges));
            let files = Arc::clone(self);
            self.retrier.schedule("lingering", move || files.reclaim());
        }
    }

    /// Gives back the charges of files that have been freed. Returns whether any file is left.
    pub fn reclaim(&self) -> bool {
        let (mut files, mut alive) = (self.files.lock(), 0);
        while alive < MAX_ALIVE_PER_PASS.min(files.len()) {
            if let Some(file) = files.pop_front().filter(|(lock, _)| lock.is_file_alive()) {
                files.push_back(file);
                alive += 1;
            }
        }
        !files.is_empty()
    }
}
