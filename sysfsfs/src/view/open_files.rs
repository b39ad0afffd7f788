//! The host's files that were read last, kept open: every rank of a job reads the same ones.
//!
//! No value is kept. sysfs makes one anew at each read from the start, and fails it once the file is removed.

use std::path::Path;

use parking_lot::Mutex;
use rustix::io::Result;

use crate::recent::Recent;
use crate::tree::{Disk, OpenFile};

const KEPT: usize = 256;

/// By their numbers in the view.
#[derive(Default)]
pub(super) struct OpenFiles(Mutex<Recent<OpenFile, KEPT>>);

impl OpenFiles {
    /// As [`Disk::read`] from offset 0. A file that fails is opened anew the next time.
    pub fn read(
        &self,
        disk: &Disk,
        path: &Path,
        number: u64,
        size: usize,
    ) -> Result<(Vec<u8>, u64)> {
        let kept = self.0.lock().take(number);
        let file = kept.map_or_else(|| disk.open_file(path), Ok)?;
        let read = (file.read(0, size)?, file.inode);
        self.0.lock().put(number, file);
        Ok(read)
    }
}
