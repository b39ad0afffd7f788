//! Copies a capture (a copy of some machine's sysfs) from a directory into memory, where reading it takes no
//! privilege, whatever its modes are.

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use abi::cast::to_usize;

use super::archive::{MAX_FILE_BYTES, MAX_FILES, MAX_UNPACKED_BYTES};
use crate::Error;
use crate::tree::{Content, FileKind, MemoryTree, Tree};

/// Returns a tree in memory with the files, order, modes and owners of `tree`. The limits are those of an archive.
pub(crate) fn into_memory(tree: &Tree) -> Result<Tree, Error> {
    let mut memory = MemoryTree::default();
    let mut room = MAX_UNPACKED_BYTES;
    let mut pending = VecDeque::from([PathBuf::new()]);
    while let Some(path) = pending.pop_front() {
        let mut copy = || -> io::Result<()> {
            let metadata = tree.metadata(&path)?;
            let content = match metadata.kind {
                FileKind::Directory => {
                    pending.extend(tree.list(&path)?.iter().map(|entry| path.join(&entry.name)));
                    Content::directory()
                }
                FileKind::Link => Content::Link(tree.read_link(&path)?),
                FileKind::File if metadata.size > MAX_FILE_BYTES.min(room) => {
                    return Err(too_large());
                }
                FileKind::File => {
                    room -= metadata.size;
                    Content::File(tree.read(&path, 0, to_usize(metadata.size))?.0)
                }
            };
            memory.add(&path, content);
            memory.set_access(&path, &metadata)?;
            match memory.file_count() > MAX_FILES {
                true => Err(too_large()),
                false => Ok(()),
            }
        };
        copy().map_err(|cause| Error::read(&Path::new("sys").join(&path), cause))?;
    }
    Ok(Tree {
        disk: None,
        memory: Arc::new(memory),
    })
}

fn too_large() -> io::Error {
    io::Error::other("a capture may hold a million files, of 16 MiB each and 1 GiB in all")
}
