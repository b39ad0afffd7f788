//! The table of inodes that the kernel holds. FUSE requests name files by inode number and the view, the filtered
//! sysfs, by path, so this maps the one to the other.
//!
//! The table is in the state file, so that it outlives a server. A path is a chain of records, of which a child
//! shares its parent's part. An inode exists from the store that makes its lookup count positive, and that store
//! comes last. So a kill leaves at worst a count that is too high, which costs a record and does no other harm.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::iter::successors;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use abi::cast::to_usize;
use fuser::INodeNo;
use rustix::io::{Errno, Result};

use super::state::{PIECE_BYTES, Record, State};

/// The index that stands for the root, whose path is empty and has no record.
const ROOT: u64 = u64::MAX;
/// The longest chain, at about twice the depth of any sysfs. The limit also ends a chain that is a circle.
const MAX_PIECES: usize = 64;

/// The inodes that the kernel has looked up and not forgotten. The root is implicit.
///
/// All but `state` is private to this server, and is derived from that at its start.
pub(super) struct Inodes {
    state: State,
    /// The index of each inode's last record.
    indexes: HashMap<INodeNo, u64>,
    /// For each record that was ever used, how many refer to it: its own inode, and the records that follow it.
    references: Vec<u32>,
    /// The indexes of the records to which nothing refers.
    free: Vec<u64>,
}

impl Inodes {
    /// Takes over the table in `state`, without the inodes whose records are damaged.
    pub fn load(state: State) -> Self {
        let used = state.used_records.get().min(state.records.len() as u64);
        let mut inodes = Self {
            state,
            indexes: HashMap::new(),
            references: vec![0; to_usize(used)],
            free: Vec::new(),
        };
        for index in 0..used {
            let record = &inodes.state.records[to_usize(index)];
            if record.lookups.get() == 0 {
                continue;
            }
            let number = INodeNo(record.number.get());
            let is_intact = |path: PathBuf| {
                let is_plain = |part| matches!(part, Component::Normal(_));
                record.checksum.get() == checksum(number, &path) && path.components().all(is_plain)
            };
            if inodes.path_at(index).is_ok_and(is_intact) && !inodes.indexes.contains_key(&number) {
                inodes.indexes.insert(number, index);
                inodes.hold(index);
            } else {
                record.lookups.set(0);
            }
        }
        let is_free = |index: &u64| inodes.references[to_usize(*index)] == 0;
        inodes.free = (0..used).rev().filter(is_free).collect();
        inodes
    }

    /// The state file that holds the table.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// Returns an inode's path relative to the root, or ESTALE if the inode is unknown.
    pub fn path(&self, number: INodeNo) -> Result<PathBuf> {
        self.path_at(self.index(number)?)
    }

    /// Counts one lookup of the inode `number`, which is `name` in `parent`. If the inode is new, this fails with
    /// ENFILE when the table is full, and with ENAMETOOLONG when the path is too deep.
    pub fn remember(&mut self, number: INodeNo, parent: INodeNo, name: &OsStr) -> Result<()> {
        if let Some(Record { lookups, .. }) = self.record_of(number) {
            lookups.set(lookups.get().saturating_add(1));
            return Ok(());
        }
        let mut last = self.index(parent)?;
        let path = self.path_at(last)?.join(name);
        let separator: &[u8] = if last == ROOT { b"" } else { b"/" };
        let text = [separator, name.as_bytes()].concat();
        let pieces = text.chunks(PIECE_BYTES);
        if self.chain(last).count() + pieces.len() > MAX_PIECES {
            return Err(Errno::NAMETOOLONG);
        }
        if pieces.len() > self.free.len() + self.state.records.len() - self.references.len() {
            return Err(Errno::NFILE);
        }
        for piece in pieces {
            last = self.append(last, piece);
        }
        let record = self.state.record(last).ok_or(Errno::INVAL)?;
        record.number.set(number.0);
        record.checksum.set(checksum(number, &path));
        record.lookups.set(1);
        self.indexes.insert(number, last);
        self.hold(last);
        Ok(())
    }

    /// Subtracts `count` from an inode's lookup count, and removes the inode at zero.
    pub fn forget(&mut self, number: INodeNo, count: u64) {
        let Some(Record { lookups, .. }) = self.record_of(number) else {
            return;
        };
        lookups.set(lookups.get().saturating_sub(count));
        if lookups.get() == 0
            && let Some(index) = self.indexes.remove(&number)
        {
            self.release(index);
        }
    }

    /// Returns the index of an inode's last record, or ESTALE if the inode is unknown.
    fn index(&self, number: INodeNo) -> Result<u64> {
        match number {
            INodeNo::ROOT => Ok(ROOT),
            _ => self.indexes.get(&number).copied().ok_or(Errno::STALE),
        }
    }

    fn record_of(&self, number: INodeNo) -> Option<&Record> {
        self.state.record(*self.indexes.get(&number)?)
    }

    /// Returns the record at `index` and those before it, up to [`MAX_PIECES`].
    fn chain(&self, index: u64) -> impl Iterator<Item = &Record> {
        let used = &self.state.records[..self.references.len()];
        let previous = |record: &&Record| used.get(to_usize(record.previous.get()));
        successors(used.get(to_usize(index)), previous).take(MAX_PIECES)
    }

    /// Returns the path that ends at `index`, or ESTALE if its chain does not reach the root.
    fn path_at(&self, index: u64) -> Result<PathBuf> {
        let chain: Vec<_> = self.chain(index).collect();
        if chain.last().map_or(index, |first| first.previous.get()) != ROOT {
            return Err(Errno::STALE);
        }
        let mut text = Vec::with_capacity(chain.len() * PIECE_BYTES);
        for record in chain.iter().rev() {
            let bytes = record
                .piece
                .iter()
                .flat_map(|word| word.get().to_ne_bytes());
            text.extend(bytes.take_while(|byte| *byte != 0));
        }
        Ok(OsString::from_vec(text).into())
    }

    /// Writes `piece` to a free record, of which there must be one, and returns its index.
    fn append(&mut self, previous: u64, piece: &[u8]) -> u64 {
        let index = self.free.pop().unwrap_or_else(|| {
            self.references.push(0);
            self.references.len() as u64 - 1
        });
        let record = &self.state.records[to_usize(index)];
        record.lookups.set(0);
        record.previous.set(previous);
        let mut padded = [0; PIECE_BYTES];
        padded[..piece.len()].copy_from_slice(piece);
        for (word, bytes) in record.piece.iter().zip(padded.as_chunks().0) {
            word.set(u64::from_ne_bytes(*bytes));
        }
        self.state.used_records.set(self.references.len() as u64);
        index
    }

    /// Adds a reference to a record. With its first, the record in turn refers to the one before it.
    fn hold(&mut self, mut index: u64) {
        while let Some(count) = self.references.get_mut(to_usize(index)) {
            *count = count.saturating_add(1);
            if *count > 1 {
                break;
            }
            index = self.state.records[to_usize(index)].previous.get();
        }
    }

    /// Undoes [`Self::hold`], and frees the records that lose their last reference.
    fn release(&mut self, mut index: u64) {
        while let Some(count @ 1..) = self.references.get_mut(to_usize(index)) {
            *count -= 1;
            if *count > 0 {
                break;
            }
            self.free.push(index);
            index = self.state.records[to_usize(index)].previous.get();
        }
    }
}

fn checksum(number: INodeNo, path: &Path) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one((number.0, path.as_os_str()))
}

#[cfg(test)]
mod tests {
    use super::super::state::StateFile;
    use super::*;

    fn load(file: &StateFile) -> Inodes {
        Inodes::load(file.map().unwrap())
    }

    fn remember(inodes: &mut Inodes, number: u64, parent: u64, name: &str) -> Result<()> {
        inodes.remember(INodeNo(number), INodeNo(parent), name.as_ref())
    }

    #[test]
    fn counts_and_long_names_outlive_a_server_and_records_are_reused() {
        let (file, long) = (StateFile::new().unwrap(), "n".repeat(255));
        for _ in 0..3 {
            let mut inodes = load(&file);
            remember(&mut inodes, 2, 1, "class").unwrap();
            remember(&mut inodes, 3, 2, &long).unwrap();
            remember(&mut inodes, 3, 2, &long).unwrap();
            inodes.forget(INodeNo(2), 1);

            let mut inodes = load(&file);
            inodes.forget(INodeNo(3), 1);
            assert_eq!(inodes.path(INodeNo(2)), Err(Errno::STALE));
            assert_eq!(inodes.path(INodeNo(3)), Ok(Path::new("class").join(&long)));
            inodes.forget(INodeNo(3), 1);
            assert_eq!(inodes.path(INodeNo(3)), Err(Errno::STALE));
            assert_eq!((inodes.free.len(), inodes.state.used_records.get()), (8, 8));
        }
    }

    #[test]
    fn a_circle_of_records_is_dropped() {
        let file = StateFile::new().unwrap();
        let mut inodes = load(&file);
        remember(&mut inodes, 2, 1, "class").unwrap();
        remember(&mut inodes, 3, 2, "net").unwrap();
        inodes.state.records[0].previous.set(1);
        assert_eq!(load(&file).free, [1, 0]);
    }

    #[test]
    fn the_table_is_bounded_in_depth_and_size() {
        let mut inodes = load(&StateFile::new().unwrap());
        let deepest = MAX_PIECES as u64 + 1;
        (2..=deepest).for_each(|number| remember(&mut inodes, number, number - 1, "d").unwrap());
        assert_eq!(
            inodes.path(INodeNo(deepest)).unwrap().iter().count(),
            MAX_PIECES
        );
        assert_eq!(
            remember(&mut inodes, 99, deepest, "d"),
            Err(Errno::NAMETOOLONG)
        );
        let refusal =
            (100..1_000_000).find_map(|number| remember(&mut inodes, number, 1, "f").err());
        assert_eq!(refusal, Some(Errno::NFILE));
        inodes.forget(INodeNo(100), 1);
        assert_eq!(remember(&mut inodes, 99, 1, "f"), Ok(()));
    }
}
