//! Read-only access to the files of a sysfs or of a capture (a copy of one), on disk or in memory.
//!
//! Paths are relative to the tree's root, and no call can leave the tree. Callers pass paths with no symbolic
//! link in the middle; only [`Tree::resolve`] follows one at the end.

mod disk;
mod memory;
mod mounts;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use abi::cast::to_usize;
use rustix::io::{Errno, Result};

pub(crate) use disk::{DiskTree, OpenFile};
pub(crate) use memory::{Content, MemoryTree};
pub use mounts::mount_sysfs;

use crate::names::{file_name, link_target, natural_key};

/// The size that sysfs reports for a text attribute.
pub(crate) const ATTRIBUTE_SIZE: usize = 4096;
/// The kernel's own limit on links in one path.
const MAX_LINKS: usize = 40;

/// The kinds of file that sysfs has. Any other kind in a capture is treated as absent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FileKind {
    /// A directory.
    Directory,
    /// A regular file, which sysfs calls an attribute.
    File,
    /// A symbolic link.
    Link,
}

/// What distinguishes a file from a later one of the same name. A 64-bit sysfs never reuses an inode number. A
/// disk's file system does, but records the birth time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct FileIdentity {
    /// The inode number.
    pub inode: u64,
    /// `statx`'s birth time in seconds and nanoseconds, or zero if there is none.
    pub birth_time: (i64, u32),
}

impl FileIdentity {
    /// Sleeps until the file is a clock tick old, so that no later file can have the same birth time. That takes
    /// 20 ms at most, and no time in sysfs, which records no birth time.
    pub fn wait_until_unique(&self) {
        const LONGEST_CLOCK_TICK: Duration = Duration::from_millis(20);
        let birth_time = Duration::new(self.birth_time.0.unsigned_abs(), self.birth_time.1);
        if let Ok(now) = UNIX_EPOCH.elapsed()
            && let Some(age) = now.checked_sub(birth_time)
        {
            std::thread::sleep(LONGEST_CLOCK_TICK.saturating_sub(age));
        }
    }
}

/// What `lstat` reports of a file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Metadata {
    /// The file's type.
    pub kind: FileKind,
    /// The file's inode number and birth time.
    pub identity: FileIdentity,
    /// The nine permission bits of the mode.
    pub permissions: u16,
    /// The user and group ids.
    pub owner: (u32, u32),
    /// The size in bytes.
    pub size: u64,
    /// The number of hard links.
    pub links: u32,
}

impl Metadata {
    /// Makes the metadata of a file that root owns and everyone may read.
    fn world_readable(kind: FileKind, inode: u64) -> Self {
        let permissions = match kind {
            FileKind::Directory => 0o755,
            FileKind::File => 0o444,
            FileKind::Link => 0o777,
        };
        let identity = FileIdentity {
            inode,
            ..FileIdentity::default()
        };
        Self {
            kind,
            identity,
            permissions,
            owner: (0, 0),
            size: 0,
            links: 1,
        }
    }
}

/// One entry of a directory, other than `.` and `..`.
pub(crate) struct DirEntry {
    /// The file's name in the directory.
    pub name: OsString,
    /// The file's type.
    pub kind: FileKind,
    /// The file's inode number in this tree.
    pub inode: u64,
}

/// A directory on disk, files in memory, or both. A path that the disk lacks is looked up in memory.
#[derive(Clone, Default)]
pub(crate) struct Tree {
    /// The directory on disk. An archive has none.
    pub disk: Option<Arc<DiskTree>>,
    /// An archive's files, or those that were added to complete a capture on disk.
    pub memory: Arc<MemoryTree>,
}

impl From<DiskTree> for Tree {
    fn from(disk: DiskTree) -> Self {
        Self {
            disk: Some(Arc::new(disk)),
            ..Self::default()
        }
    }
}

impl Tree {
    /// Whether this is a kernel's sysfs rather than a capture.
    pub fn is_live(&self) -> bool {
        self.disk.as_ref().is_some_and(|disk| disk.is_sysfs())
    }

    /// Runs `on_disk`, and then `in_memory` if there is no such file on disk.
    fn disk_then_memory<T>(
        &self,
        on_disk: impl FnOnce(&DiskTree) -> Result<T>,
        in_memory: impl FnOnce(&MemoryTree) -> Result<T>,
    ) -> Result<T> {
        match self.disk.as_deref().map_or(Err(Errno::NOENT), on_disk) {
            Err(Errno::NOENT) => in_memory(&self.memory),
            result => result,
        }
    }

    /// Returns a file's metadata, as `lstat` does.
    pub fn metadata(&self, path: &Path) -> Result<Metadata> {
        self.disk_then_memory(|disk| disk.metadata(path), |memory| memory.metadata(path))
    }

    /// Whether `path` exists. A dangling link does.
    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.metadata(path.as_ref()).is_ok()
    }

    /// Returns the identity of the file at `path`, if there is one.
    pub fn identity(&self, path: &Path) -> Option<FileIdentity> {
        Some(self.metadata(path).ok()?.identity)
    }

    /// Returns a symbolic link's text.
    pub fn read_link(&self, path: &Path) -> Result<PathBuf> {
        self.disk_then_memory(|disk| disk.read_link(path), |memory| memory.read_link(path))
    }

    /// Returns the last component of a link's text, such as the driver's name for a `driver` link.
    pub fn link_name(&self, path: &Path) -> Option<String> {
        Some(file_name(&self.read_link(path).ok()?).to_owned())
    }

    /// Opens a file and does one `pread`. Returns the bytes, and the inode number of the file that was read.
    pub fn read(&self, path: &Path, offset: u64, size: usize) -> Result<(Vec<u8>, u64)> {
        self.disk_then_memory(
            |disk| disk.read(path, offset, size),
            |memory| memory.read(path, offset, size),
        )
    }

    /// Lists a directory: its entries on disk, then those that are only in memory.
    pub fn list(&self, path: &Path) -> Result<Vec<DirEntry>> {
        let disk = self.disk.as_deref().ok_or(Errno::NOENT);
        let on_disk = disk.and_then(|disk| disk.list(path));
        match (on_disk, self.memory.list(path)) {
            (Ok(mut entries), Ok(mut added)) => {
                added.retain(|new| entries.iter().all(|entry| entry.name != new.name));
                entries.append(&mut added);
                Ok(entries)
            }
            (Err(Errno::NOENT), in_memory) => in_memory,
            (on_disk, _) => on_disk,
        }
    }

    /// Returns the UTF-8 names in a directory, with numbers sorted by value, or none if it cannot be read.
    pub fn names(&self, path: impl AsRef<Path>) -> Vec<String> {
        let entries = self.list(path.as_ref()).unwrap_or_default().into_iter();
        let mut names: Vec<_> = entries
            .filter_map(|entry| entry.name.into_string().ok())
            .collect();
        names.sort_by_cached_key(|name| natural_key(name));
        names
    }

    /// Returns the paths of a directory's entries, as [`Self::names`] lists them.
    pub fn paths(&self, directory: impl Into<PathBuf>) -> impl Iterator<Item = PathBuf> {
        let directory = directory.into();
        let names = self.names(&directory).into_iter();
        names.map(move |name| directory.join(name))
    }

    /// Reads an attribute's value, without the white space around it.
    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        let (value, _) = self.read(path.as_ref(), 0, ATTRIBUTE_SIZE).ok()?;
        Some(String::from_utf8_lossy(&value).trim().to_owned())
    }

    /// Follows the links at the end of `path`, and returns the final path and its metadata. Returns `None` if
    /// a link dangles, loops or leaves the tree.
    pub fn resolve(&self, path: impl Into<PathBuf>) -> Option<(PathBuf, Metadata)> {
        let mut path = path.into();
        for _ in 0..MAX_LINKS {
            let metadata = self.metadata(&path).ok()?;
            if metadata.kind != FileKind::Link {
                return Some((path, metadata));
            }
            path = link_target(&path, &self.read_link(&path).ok()?)?;
        }
        None
    }

    /// Calls `enter` for each directory below `top`, and descends where it returns true.
    pub fn walk_directories(&self, top: &Path, mut enter: impl FnMut(&Path) -> bool) {
        let mut pending = vec![top.to_owned()];
        while let Some(directory) = pending.pop() {
            let entries = self.list(&directory).unwrap_or_default().into_iter();
            let children = entries.filter(|entry| entry.kind == FileKind::Directory);
            let paths = children.map(|child| directory.join(child.name));
            pending.extend(paths.filter(|path| enter(path)));
        }
    }
}

/// Returns what a `pread` of `size` bytes at `offset` gets from a file that holds `value`.
pub(crate) fn slice(value: &[u8], offset: u64, size: usize) -> &[u8] {
    let rest = value.get(to_usize(offset)..).unwrap_or_default();
    &rest[..rest.len().min(size)]
}
