//! Keeps the most recently read files of the host's sysfs open, since every process of a parallel job reads the
//! same ones.
//!
//! No value is cached. sysfs generates it anew at each read from offset 0, and fails the read once the file is
//! removed.

use std::path::Path;

use parking_lot::Mutex;
use rustix::io::Result;

use crate::lru::LruCache;
use crate::tree::{DiskTree, OpenFile};

const MAX_OPEN_FILES: usize = 256;

/// The open files, by their inode numbers in the view, the filtered sysfs.
#[derive(Default)]
pub(super) struct OpenFiles(Mutex<LruCache<OpenFile, MAX_OPEN_FILES>>);

impl OpenFiles {
    /// Reads up to `size` bytes from the start of the file at `path`, which it opens unless it is open
    /// already. Returns the bytes and the file's inode number on the host. A file whose read fails is closed.
    pub fn read(
        &self,
        disk: &DiskTree,
        path: &Path,
        view_inode: u64,
        size: usize,
    ) -> Result<(Vec<u8>, u64)> {
        let cached = self.0.lock().take(view_inode);
        let file = cached.map_or_else(|| disk.open_file(path), Ok)?;
        let read = (file.read(0, size)?, file.inode);
        self.0.lock().put(view_inode, file);
        Ok(read)
    }
}
