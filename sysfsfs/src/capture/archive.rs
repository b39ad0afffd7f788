//! Reads a capture, a copy of some machine's sysfs, from a tar archive into memory. The archive is untrusted: its
//! size is limited, and nothing is unpacked, so no name in it can touch the disk.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use abi::cast::to_usize;
use flate2::bufread::MultiGzDecoder;
use tar::EntryType;

use super::marker::{MARKER, check_marker};
use crate::Error;
use crate::tree::{ATTRIBUTE_SIZE, Content, MemoryTree, Tree};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// The limit on the size of a capture in memory.
pub(super) const MAX_UNPACKED_BYTES: u64 = 1 << 30;
/// The limit on the size of each of its files.
pub(super) const MAX_FILE_BYTES: u64 = 16 << 20;
/// The limit on the number of its files.
pub(super) const MAX_FILES: usize = 1_000_000;

/// Loads the `.tar` or `.tar.gz` file at `path`.
pub(super) fn load(path: &Path) -> Result<Tree, Error> {
    let file = File::open(path).map_err(|cause| Error::read(path, cause))?;
    let memory = read(BufReader::new(file)).map_err(|cause| Error::bad_capture(path, cause))?;
    if memory.file_count() == 0 {
        return Err(Error::NoTree(path.to_owned()));
    }
    Ok(Tree {
        disk: None,
        memory: Arc::new(memory),
    })
}

/// Decompresses `input` if it is gzip, and reads it to its end.
fn read(mut input: impl BufRead) -> io::Result<MemoryTree> {
    let is_gzip = input.fill_buf()?.starts_with(&GZIP_MAGIC);
    let plain: Box<dyn Read> = if is_gzip {
        Box::new(MultiGzDecoder::new(input))
    } else {
        Box::new(input)
    };
    let mut archive = tar::Archive::new(plain.take(MAX_UNPACKED_BYTES));
    let result = read_entries(&mut archive);
    let mut rest = archive.into_inner();
    // Read on past the last entry: gzip's checksum is at the very end.
    let result = result.and_then(|memory| {
        io::copy(&mut rest, &mut io::sink()).map_err(damaged)?;
        Ok(memory)
    });
    if rest.limit() == 0 {
        return Err(io::Error::other("it unpacks to more than 1 GiB"));
    }
    result
}

/// Checks the marker file, which gives the format's version, and collects the directories, files and links below
/// `sys/`. A hard link becomes a copy of up to a page, or is skipped if its original has not come yet. Other
/// entries are skipped.
fn read_entries(archive: &mut tar::Archive<impl Read>) -> io::Result<MemoryTree> {
    let mut memory = MemoryTree::default();
    for entry in archive.entries()? {
        let mut entry = entry.map_err(damaged)?;
        let name = entry.path()?.into_owned();
        if name.strip_prefix(".").unwrap_or(&name) == Path::new(MARKER) {
            check_marker(&mut entry)?;
        }
        let Some(path) = below_sys(&name) else {
            continue;
        };
        if entry.size() > MAX_FILE_BYTES {
            return Err(io::Error::other(format!("{name:?} is larger than 16 MiB")));
        }
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        let content = match entry.header().entry_type() {
            EntryType::Directory => Content::directory(),
            EntryType::Symlink => Content::Link(link),
            EntryType::Link => {
                let original = below_sys(&link).unwrap_or_default();
                let Ok((value, _)) = memory.read(&original, 0, ATTRIBUTE_SIZE) else {
                    continue;
                };
                Content::File(value)
            }
            EntryType::Regular => {
                let mut value = Vec::with_capacity(to_usize(entry.size()));
                entry.read_to_end(&mut value).map_err(damaged)?;
                Content::File(value)
            }
            _ => continue,
        };
        memory.add(&path, content);
        if memory.file_count() > MAX_FILES {
            return Err(io::Error::other(format!(
                "it holds more than {MAX_FILES} files"
            )));
        }
    }
    Ok(memory)
}

/// Replaces a parser's error, since the tar crate's message would quote the bytes that it could not parse.
fn damaged(_: io::Error) -> io::Error {
    io::Error::other("it is damaged, cut short, or not a .tar or .tar.gz file")
}

/// Returns an entry's path relative to `sys/`, or `None` if it is elsewhere, contains `..` or is too long.
fn below_sys(name: &Path) -> Option<PathBuf> {
    let components = name
        .components()
        .skip_while(|c| matches!(c, Component::RootDir | Component::CurDir));
    let path: PathBuf = components.collect();
    let is_plain = path.components().all(|c| matches!(c, Component::Normal(_)));
    let is_short = path.as_os_str().len() < libc::PATH_MAX as usize;
    path.strip_prefix("sys")
        .ok()
        .filter(|_| is_plain && is_short)
        .map(Path::to_owned)
}
