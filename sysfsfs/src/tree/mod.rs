//! Access to a tree of files that never leaves it. No call follows a link except `resolve`.

mod disk;
mod memory;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use rustix::io::{Errno, Result};

pub(crate) use disk::{Disk, OpenFile};
pub(crate) use memory::{Content, Memory};

use crate::names::{link_target, natural_key};

/// The size that sysfs reports for a text attribute.
pub(crate) const ATTRIBUTE_SIZE: usize = 4096;
/// The kernel's own limit on links in one path.
const MAX_LINKS: usize = 40;

/// The kinds of file that sysfs has. Others, in a capture, do not exist for us.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Directory,
    File,
    Link,
}

/// Tells a file from a later one of the same name. A 64-bit sysfs never reuses an inode
/// number; a disk does, but records the time of birth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    pub inode: u64,
    pub born: (i64, u32),
}

impl Identity {
    /// Waits, if the file is brand new, until no later one can have the same time of birth.
    pub fn settle(&self) {
        const LONGEST_CLOCK_TICK: Duration = Duration::from_millis(20);
        let born = Duration::new(self.born.0.unsigned_abs(), self.born.1);
        if let Some(age) = UNIX_EPOCH
            .elapsed()
            .ok()
            .and_then(|now| now.checked_sub(born))
        {
            std::thread::sleep(LONGEST_CLOCK_TICK.saturating_sub(age));
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Metadata {
    pub kind: Kind,
    pub identity: Identity,
    pub permissions: u16,
    pub owner: (u32, u32),
    pub size: u64,
    pub links: u32,
}

impl Metadata {
    /// Of something that root owns and everyone may read.
    fn public(kind: Kind, inode: u64, size: usize) -> Self {
        let permissions = match kind {
            Kind::Directory => 0o755,
            Kind::File => 0o444,
            Kind::Link => 0o777,
        };
        let identity = Identity {
            inode,
            ..Identity::default()
        };
        Self {
            kind,
            identity,
            permissions,
            owner: (0, 0),
            size: size as u64,
            links: 1,
        }
    }
}

pub(crate) struct Entry {
    pub name: OsString,
    pub kind: Kind,
    pub inode: u64,
}

/// A directory on disk, files in memory, or the first completed by the second.
#[derive(Clone, Default)]
pub(crate) struct Tree {
    pub disk: Option<Arc<Disk>>,
    pub memory: Arc<Memory>,
}

impl From<Disk> for Tree {
    fn from(disk: Disk) -> Self {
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

    fn either<T>(
        &self,
        on_disk: impl FnOnce(&Disk) -> Result<T>,
        in_memory: impl FnOnce(&Memory) -> Result<T>,
    ) -> Result<T> {
        match self.disk.as_deref().map_or(Err(Errno::NOENT), on_disk) {
            Err(Errno::NOENT) => in_memory(&self.memory),
            result => result,
        }
    }

    pub fn metadata(&self, path: &Path) -> Result<Metadata> {
        self.either(|disk| disk.metadata(path), |memory| memory.metadata(path))
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.metadata(path.as_ref()).is_ok()
    }

    pub fn identity(&self, path: &Path) -> Option<Identity> {
        Some(self.metadata(path).ok()?.identity)
    }

    pub fn read_link(&self, path: &Path) -> Result<PathBuf> {
        self.either(|disk| disk.read_link(path), |memory| memory.read_link(path))
    }

    /// One `pread` on a newly opened file, with the inode number of that file.
    pub fn read(&self, path: &Path, offset: u64, size: usize) -> Result<(Vec<u8>, u64)> {
        self.either(
            |disk| disk.read(path, offset, size),
            |memory| memory.read(path, offset, size),
        )
    }

    pub fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        let on_disk = self
            .disk
            .as_deref()
            .map_or(Err(Errno::NOENT), |disk| disk.list(path));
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

    /// The names in a directory, in natural order; none if it cannot be read.
    pub fn names(&self, path: impl AsRef<Path>) -> Vec<String> {
        let entries = self.list(path.as_ref()).unwrap_or_default().into_iter();
        let mut names: Vec<_> = entries
            .filter_map(|entry| entry.name.into_string().ok())
            .collect();
        names.sort_by_cached_key(|name| natural_key(name));
        names
    }

    /// An attribute's value, without the white space around it.
    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        let (value, _) = self.read(path.as_ref(), 0, ATTRIBUTE_SIZE).ok()?;
        Some(String::from_utf8_lossy(&value).trim().to_owned())
    }

    /// Follows the links at the end of `path` to something that exists inside the tree.
    pub fn resolve(&self, path: impl Into<PathBuf>) -> Option<(PathBuf, Metadata)> {
        let mut path = path.into();
        for _ in 0..MAX_LINKS {
            let metadata = self.metadata(&path).ok()?;
            if metadata.kind != Kind::Link {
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
            let children = entries.filter(|entry| entry.kind == Kind::Directory);
            pending.extend(
                children
                    .map(|child| directory.join(child.name))
                    .filter(|path| enter(path)),
            );
        }
    }
}

/// What a `pread` of `size` bytes at `offset` gets from a file that holds `value`.
pub(crate) fn slice(value: &[u8], offset: u64, size: usize) -> &[u8] {
    let rest = usize::try_from(offset)
        .ok()
        .and_then(|start| value.get(start..))
        .unwrap_or_default();
    &rest[..rest.len().min(size)]
}
