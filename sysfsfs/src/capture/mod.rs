//! Captures: copies of a machine's sysfs, as a directory or a tar archive.

mod archive;
mod pseudonyms;
mod repair;
mod snapshot;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use rustix::io::Errno;

use crate::Error;
use crate::tree::{Disk, Tree};
pub use snapshot::SnapshotOptions;

/// The file beside `sys/` that marks a snapshot. Other tools' captures have none.
const MARKER: &str = "rdmaproxy-snapshot";
const FORMAT_VERSION: u32 = 1;
const MAX_MARKER_BYTES: u64 = 4096;

pub(crate) fn load(root: &Path) -> Result<Tree, Error> {
    let metadata = root.metadata().map_err(|cause| Error::read(root, cause))?;
    let mut tree = if metadata.is_dir() {
        open_directory(root)?
    } else {
        archive::load(root)?
    };
    if !tree.is_live() {
        repair::add_class_links(&mut tree);
    }
    Ok(tree)
}

fn open_directory(root: &Path) -> Result<Tree, Error> {
    let marker = root.join(MARKER);
    if marker.is_file() {
        File::open(marker)
            .and_then(check_marker)
            .map_err(|cause| Error::bad_capture(root, cause))?;
    }
    let sys = root.join("sys");
    match Disk::open(&sys) {
        Ok(disk) => Ok(disk.into()),
        Err(Errno::NOENT | Errno::NOTDIR) => Err(Error::NoTree(root.to_owned())),
        Err(errno) => Err(Error::read(&sys, errno)),
    }
}

fn check_marker(marker: impl Read) -> io::Result<()> {
    let text = io::read_to_string(marker.take(MAX_MARKER_BYTES))?;
    let mut lines = text.trim_start_matches('\u{feff}').split(['\r', '\n']);
    match lines.find_map(|line| line.strip_prefix("format ")?.trim().parse::<u32>().ok()) {
        Some(FORMAT_VERSION) => Ok(()),
        Some(other) => Err(io::Error::other(format!(
            "it has format {other} and this rdmaproxy reads format {FORMAT_VERSION}; \
             use the release that its {MARKER} file names"
        ))),
        None => Err(io::Error::other(format!(
            "its {MARKER} file lacks the line \"format {FORMAT_VERSION}\""
        ))),
    }
}
