//! A tree of files in memory: a whole copy of sysfs, or the files that complete a copy on disk.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use rustix::io::{Errno, Result};

use super::{DirEntry, FileKind, Metadata};

/// The root's inode number, to which each file adds its position. It is high, to differ from those on disk.
const FIRST_INODE: u64 = 1 << 63;

/// What a file in memory holds.
#[derive(Clone)]
pub(crate) enum Content {
    /// A directory: the position of each child in [`MemoryTree::files`], by name.
    Directory(BTreeMap<OsString, usize>),
    /// A regular file's bytes.
    File(Vec<u8>),
    /// A symbolic link's text.
    Link(PathBuf),
}

impl Content {
    /// Makes an empty directory.
    pub fn directory() -> Self {
        Self::Directory(BTreeMap::new())
    }

    fn kind(&self) -> FileKind {
        match self {
            Self::Directory(_) => FileKind::Directory,
            Self::File(_) => FileKind::File,
            Self::Link(_) => FileKind::Link,
        }
    }
}

/// A tree to which files can only be added. No method follows a link.
#[derive(Clone)]
pub(crate) struct MemoryTree {
    /// Every file, with the root directory first.
    files: Vec<Content>,
    /// The permissions and owner of the files that were copied from a disk, by inode number.
    access: BTreeMap<u64, (u16, (u32, u32))>,
}

impl Default for MemoryTree {
    fn default() -> Self {
        Self {
            files: vec![Content::directory()],
            access: BTreeMap::new(),
        }
    }
}

impl MemoryTree {
    /// The number of files of all kinds, not counting the root.
    pub fn file_count(&self) -> usize {
        self.files.len() - 1
    }

    /// Adds `path` and any missing parents. Does nothing if `path` exists or lies below a file or a link.
    pub fn add(&mut self, path: &Path, content: Content) {
        let mut content = Some(content);
        let mut position = 0;
        let mut names = path.iter().peekable();
        while let Some(name) = names.next() {
            let next = self.files.len();
            let Content::Directory(children) = &mut self.files[position] else {
                return;
            };
            position = *children.entry(name.to_owned()).or_insert(next);
            if position == next {
                let last = content.take_if(|_| names.peek().is_none());
                self.files.push(last.unwrap_or_else(Content::directory));
            }
        }
    }

    /// Gives the file at `path` the permissions and the owner of `original`.
    pub fn set_access(&mut self, path: &Path, original: &Metadata) -> Result<()> {
        let (_, inode) = self.find(path)?;
        self.access
            .insert(inode, (original.permissions, original.owner));
        Ok(())
    }

    /// Returns the content and the inode number of the file at `path`.
    fn find(&self, path: &Path) -> Result<(&Content, u64)> {
        let mut position = 0;
        for name in path {
            let Content::Directory(children) = &self.files[position] else {
                return Err(Errno::NOTDIR);
            };
            position = *children.get(name).ok_or(Errno::NOENT)?;
        }
        Ok((&self.files[position], FIRST_INODE + position as u64))
    }

    /// Returns a file's metadata. Without [`Self::set_access`], root owns the file and everyone may read it.
    pub fn metadata(&self, path: &Path) -> Result<Metadata> {
        let (content, inode) = self.find(path)?;
        let mut metadata = Metadata::world_readable(content.kind(), inode);
        if let Some(access) = self.access.get(&inode) {
            (metadata.permissions, metadata.owner) = *access;
        }
        match content {
            Content::File(value) => metadata.size = value.len() as u64,
            // A directory's link count must be right: hwloc sizes its table of huge pages by it.
            Content::Directory(children) => {
                let is_directory =
                    |child: &&usize| self.files[**child].kind() == FileKind::Directory;
                let subdirectories = children.values().filter(is_directory).count();
                metadata.links = u32::try_from(2 + subdirectories).unwrap_or(u32::MAX);
            }
            Content::Link(_) => {}
        }
        Ok(metadata)
    }

    /// Returns a symbolic link's text.
    pub fn read_link(&self, path: &Path) -> Result<PathBuf> {
        match self.find(path)? {
            (Content::Link(text), _) => Ok(text.clone()),
            _ => Err(Errno::INVAL),
        }
    }

    /// Returns up to `size` bytes at `offset` of a regular file, and its inode number.
    pub fn read(&self, path: &Path, offset: u64, size: usize) -> Result<(Vec<u8>, u64)> {
        let (Content::File(value), inode) = self.find(path)? else {
            return Err(Errno::ISDIR);
        };
        Ok((super::slice(value, offset, size).to_vec(), inode))
    }

    /// Lists a directory in the order in which its files were added. hwloc numbers devices in that order.
    pub fn list(&self, path: &Path) -> Result<Vec<DirEntry>> {
        let (Content::Directory(children), _) = self.find(path)? else {
            return Err(Errno::NOTDIR);
        };
        let entry = |(name, &position): (&OsString, &usize)| DirEntry {
            name: name.clone(),
            kind: self.files[position].kind(),
            inode: FIRST_INODE + position as u64,
        };
        let mut entries: Vec<_> = children.iter().map(entry).collect();
        entries.sort_by_key(|entry| entry.inode);
        Ok(entries)
    }
}
