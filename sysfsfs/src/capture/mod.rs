//! Loads a capture: a copy of a machine's sysfs, as a directory or a tar archive with `sys/` at its top.
//! `rdmaproxy snapshot` writes one, and so do other tools.

mod archive;
mod copy;
pub(crate) mod marker;
mod repair;

use std::fs::File;
use std::path::Path;

use rustix::io::Errno;

use crate::Error;
use crate::tree::{DiskTree, Tree};
pub(crate) use copy::into_memory;
use marker::{MARKER, check_marker};

/// Opens the directory or archive at `root`, and adds in memory the links under `class/` that a plain copy of some
/// directories lacks. If `root` holds a real sysfs, as `/` does, nothing is added.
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

/// Opens `root/sys`, after checking the format version in the marker file, which only our own snapshots have.
fn open_directory(root: &Path) -> Result<Tree, Error> {
    let marker = root.join(MARKER);
    if marker.is_file() {
        File::open(marker)
            .and_then(check_marker)
            .map_err(|cause| Error::bad_capture(root, cause))?;
    }
    let sys = root.join("sys");
    match DiskTree::open(&sys) {
        Ok(disk) => Ok(disk.into()),
        Err(Errno::NOENT | Errno::NOTDIR) => Err(Error::NoTree(root.to_owned())),
        Err(errno) => Err(Error::read(&sys, errno)),
    }
}
