//! A tree held in memory: an archive's files, or what a capture on disk lacks.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use rustix::io::{Errno, Result};

use super::{Entry, Kind, Metadata};

/// Keeps these inode numbers apart from those of a directory on disk.
const FIRST_INODE: u64 = 1 << 63;

#[derive(Clone)]
pub(crate) enum Content {
    /// The children's positions in `Memory::files`.
    Directory(BTreeMap<OsString, usize>),
    File(Vec<u8>),
    Link(PathBuf),
}

impl Content {
    pub fn directory() -> Self {
        Self::Directory(BTreeMap::new())
    }

    fn kind(&self) -> Kind {
        match self {
            Self::Directory(_) => Kind::Directory,
            Self::File(_) => Kind::File,
            Self::Link(_) => Kind::Link,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Memory {
    /// The root comes first.
    files: Vec<Content>,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            files: vec![Content::directory()],
        }
    }
}

impl Memory {
    pub fn file_count(&self) -> usize {
        self.files.len() - 1
    }

    /// Adds `path` and its parents, unless it exists or lies below something that is no directory.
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

    pub fn metadata(&self, path: &Path) -> Result<Metadata> {
        let (content, inode) = self.find(path)?;
        let mut metadata = Metadata::public(content.kind(), inode, 0);
        match content {
            Content::File(value) => metadata.size = value.len() as u64,
            // hwloc sizes its table of huge pages by this count.
            Content::Directory(children) => {
                let is_directory = |child: &&usize| self.files[**child].kind() == Kind::Directory;
                metadata.links = 2 + children.values().filter(is_directory).count() as u32;
            }
            Content::Link(_) => {}
        }
        Ok(metadata)
    }

    pub fn read_link(&self, path: &Path) -> Result<PathBuf> {
        match self.find(path)? {
            (Content::Link(text), _) => Ok(text.clone()),
            _ => Err(Errno::INVAL),
        }
    }

    pub fn read(&self, path: &Path, offset: u64, size: usize) -> Result<(Vec<u8>, u64)> {
        let (Content::File(value), inode) = self.find(path)? else {
            return Err(Errno::ISDIR);
        };
        Ok((super::slice(value, offset, size).to_vec(), inode))
    }

    pub fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        let (Content::Directory(children), _) = self.find(path)? else {
            return Err(Errno::NOTDIR);
        };
        let entry = |(name, &position): (&OsString, &usize)| Entry {
            name: name.clone(),
            kind: self.files[position].kind(),
            inode: FIRST_INODE + position as u64,
        };
        Ok(children.iter().map(entry).collect())
    }
}
