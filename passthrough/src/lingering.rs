//! Host files that are closed, and that a mapping or a stuck delegate keeps alive with all their objects.
//!
//! Each file locks one byte of its node. The kernel drops that lock when it frees the file, and not before.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use proxycore::Charges;

use crate::chore::Chore;
use crate::sys::calls::{is_byte_locked, lock_byte};

/// How many live ones are examined at a time. Each look goes through all the locks on the node.
const BATCH: usize = 64;

/// Shows whether one open file still exists.
pub(crate) struct Lifeline {
    /// Another open of the same node.
    witness: Arc<OwnedFd>,
    byte: i64,
}

impl Lifeline {
    pub fn new(file: BorrowedFd<'_>, witness: Arc<OwnedFd>) -> io::Result<Lifeline> {
        // At random, since other workers lock the same node.
        let byte = (RandomState::new().hash_one(0) >> 2) as i64;
        lock_byte(file, byte)?;
        Ok(Lifeline { witness, byte })
    }

    fn is_alive(&self) -> bool {
        is_byte_locked(self.witness.as_fd(), self.byte).unwrap_or(true)
    }
}

#[derive(Default)]
pub(crate) struct Lingering {
    files: Mutex<VecDeque<(Lifeline, Charges)>>,
    chore: Arc<Chore>,
}

impl Lingering {
    /// Keeps the books of a file that we have closed until the kernel has freed it.
    pub fn keep(self: &Arc<Self>, lifeline: Lifeline, charges: Charges) {
        if lifeline.is_alive() {
            self.files.lock().push_back((lifeline, charges));
            let lingering = Arc::clone(self);
            self.chore.ask("lingering", move || lingering.reclaim());
        }
    }

    /// Gives back the books of files that have been freed. False if none is left.
    pub fn reclaim(&self) -> bool {
        let (mut files, mut alive) = (self.files.lock(), 0);
        while alive < BATCH.min(files.len()) {
            if let Some(file) = files
                .pop_front()
                .filter(|(lifeline, _)| lifeline.is_alive())
            {
                files.push_back(file);
                alive += 1;
            }
        }
        !files.is_empty()
    }
}
