//! The ledger: what each open device file counts against the sandbox's limits, in memory that outlives the parser.
//!
//! When a parser dies, the kernel keeps each file that a program still has mapped, with all its objects. The next parser
//! reads here what those were charged. A charge is entered before its call is made, so an entry is never too low.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use abi::cast::to_usize;
use parking_lot::Mutex;
use proxycore::policy::Resource;
use proxycore::{Budget, Charge, Tally};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::sys::memory::SharedWords;

/// The word of an entry that holds one more than its device's index, or 0 if the entry is free.
const DEVICE: usize = 0;
/// The word that holds the byte which the file has locked, to show that it exists.
const LOCKED_BYTE: usize = 1;
/// The first of the words that hold the amount of each [`Resource`].
const AMOUNTS: usize = 2;
/// The number of words in an entry.
const ENTRY_LEN: usize = AMOUNTS + Resource::ALL.len();
/// The number of entries: twice the most files that a policy can allow. Only those that are used take memory.
const ENTRIES: usize = 2 * to_usize(Resource::OpenFiles.highest_limit());
/// The word, before the entries, that holds how many have ever been used.
const EVER_USED: usize = 0;
/// The number of words in the file.
const WORDS: usize = 1 + ENTRIES * ENTRY_LEN;

/// Creates the file of an empty ledger.
pub fn create_ledger() -> io::Result<File> {
    let file = File::from(memfd_create(
        "rdmaproxy-ledger",
        MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
    )?);
    file.set_len(size_of::<[u64; WORDS]>() as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// One parser's mapping of the ledger.
pub struct Ledger {
    words: SharedWords,
    /// The free entries among those that have ever been used.
    free: Mutex<BTreeSet<usize>>,
}

/// The entry of one file. Dropping it frees the entry.
pub struct Entry {
    ledger: Arc<Ledger>,
    index: usize,
}

impl Ledger {
    /// Maps the file that [`create_ledger`] made. Also returns the entries that earlier parsers have left.
    pub fn open(file: impl AsFd) -> io::Result<(Arc<Ledger>, Vec<Entry>)> {
        let words: SharedWords = SharedWords::map(file.as_fd(), WORDS)?;
        let ever_used = words[EVER_USED].load(SeqCst).min(ENTRIES as u64);
        words[EVER_USED].store(ever_used, SeqCst);
        let ledger = Arc::new(Ledger {
            words,
            free: Mutex::default(),
        });
        let entries = (0..to_usize(ever_used)).map(|index| Entry {
            ledger: Arc::clone(&ledger),
            index,
        });
        // Each entry that is filtered out is dropped, which lists it as free.
        let left = entries
            .filter(|entry| entry.word(DEVICE).load(SeqCst) != 0)
            .collect();
        Ok((ledger, left))
    }

    /// Makes the entry of a new file of the device with this index. Returns `None` if the ledger is full.
    pub fn add(self: &Arc<Self>, device: u16, locked_byte: i64) -> Option<Entry> {
        let mut free = self.free.lock();
        let unused = || {
            let next = |used| (used < ENTRIES as u64).then(|| used + 1);
            self.words[EVER_USED]
                .fetch_update(SeqCst, SeqCst, next)
                .ok()
                .map(to_usize)
        };
        let entry = Entry {
            index: free.pop_first().or_else(unused)?,
            ledger: Arc::clone(self),
        };
        (AMOUNTS..ENTRY_LEN).for_each(|word| entry.word(word).store(0, SeqCst));
        entry.counter(Resource::OpenFiles).store(1, SeqCst);
        entry
            .word(LOCKED_BYTE)
            .store(locked_byte.cast_unsigned(), SeqCst);
        entry.word(DEVICE).store(u64::from(device) + 1, SeqCst);
        Some(entry)
    }
}

impl Entry {
    fn word(&self, offset: usize) -> &AtomicU64 {
        &self.ledger.words[1 + self.index * ENTRY_LEN + offset]
    }

    /// Whether the file is one of the device with this index.
    pub fn is_of(&self, device: u16) -> bool {
        self.word(DEVICE).load(SeqCst) == u64::from(device) + 1
    }

    /// The byte that the file has locked.
    pub fn locked_byte(&self) -> i64 {
        self.word(LOCKED_BYTE).load(SeqCst).cast_signed()
    }

    /// Charges `budget` what an earlier parser had charged for the file. That parser had the same limits.
    pub fn charge_again(&self, budget: &Arc<Budget>) -> Vec<Charge> {
        let charge =
            |resource: &Resource| budget.charge(*resource, self.counter(*resource).load(SeqCst));
        Resource::ALL.iter().flat_map(charge).collect()
    }
}

impl Tally for Entry {
    fn counter(&self, resource: Resource) -> &AtomicU64 {
        self.word(AMOUNTS + resource as usize)
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.word(DEVICE).store(0, SeqCst);
        self.ledger.free.lock().insert(self.index);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use proxycore::policy::Limits;

    use super::*;

    #[test]
    fn the_next_parser_charges_what_each_open_file_had() {
        let (file, budget) = (create_ledger().unwrap(), Budget::new(Limits::default()));
        let (ledger, left) = Ledger::open(&file).unwrap();
        assert!(left.is_empty());
        let [closed, open] =
            [7, 8].map(|byte| budget.tallied(Arc::new(ledger.add(3, byte).unwrap())));
        drop((closed.charge(Resource::Mrs, 9).unwrap(), closed));
        drop(open.charge(Resource::Mrs, 2).unwrap());
        // A parser that is killed drops nothing.
        std::mem::forget((open.charge(Resource::PinnedBytes, 4096).unwrap(), open));

        let ((ledger, left), budget) =
            (Ledger::open(&file).unwrap(), Budget::new(Limits::default()));
        let [entry] = &left[..] else {
            panic!("{} entries are left", left.len())
        };
        assert!(entry.is_of(3) && entry.locked_byte() == 8);
        let _charges = entry.charge_again(&budget);
        let used =
            [Resource::OpenFiles, Resource::PinnedBytes, Resource::Mrs].map(|it| budget.used(it));
        assert_eq!(used, [1, 4096, 0]);
        assert_eq!(ledger.add(0, 0).unwrap().index, 0);
    }

    #[test]
    fn a_damaged_ledger_charges_nothing_past_the_limits() {
        let (file, budget) = (create_ledger().unwrap(), Budget::new(Limits::default()));
        file.write_all_at(&[0xff; 4096], 0).unwrap();
        let (ledger, left) = Ledger::open(&file).unwrap();
        let _charges: Vec<_> = left
            .iter()
            .map(|entry| entry.charge_again(&budget))
            .collect();
        assert_eq!(budget.used(Resource::Mrs), 0);
        assert!(ledger.add(0, 0).is_some());
    }
}
