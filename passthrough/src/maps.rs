//! Parses `/proc/PID/maps`, and searches the result.
//!
//! The `procfs` crate is not used here: it rejects the whole file if a sandboxed program maps a path that is not UTF-8.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::fd::AsFd;

use rustix::fs::{fstat, makedev};

/// A file's device and inode numbers.
pub type FileId = (u64, u64);

/// Reads the device and inode numbers of an open file.
pub fn file_id(file: impl AsFd) -> io::Result<FileId> {
    let status = fstat(file)?;
    Ok((status.st_dev, status.st_ino))
}

/// The names of the two memfds of a window, the memory in an application through which the calls that we make there
/// pass: the one for inputs, then the one for outputs.
pub const WINDOW_NAMES: [&str; 2] = ["rdmaproxy-window", "rdmaproxy-outputs"];

/// One mapping of an address space: a line of the file, or the kernel's virtual memory area.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vma {
    /// The addresses that are mapped.
    pub pages: Range<u64>,
    /// The permissions as the file shows them, such as `rw-s`.
    pub permissions: [u8; 4],
    /// The offset in the mapped file of the first page.
    pub offset: u64,
    /// The mapped file, or zeros for private anonymous memory.
    pub file: FileId,
    /// Whether the file has one of the [`WINDOW_NAMES`]. A program can give its own memfd such a name, so this alone
    /// proves nothing.
    pub is_window: bool,
}

impl Vma {
    /// Reads the mappings in an open `maps` file, from its start, in the order of their addresses.
    pub fn all_in(maps: &mut File) -> io::Result<Vec<Vma>> {
        let mut text = Vec::with_capacity(4096);
        maps.rewind()?;
        maps.take(u64::MAX).read_to_end(&mut text)?;
        let lines = String::from_utf8_lossy(&text);
        let parsed: Option<_> = lines.lines().map(Vma::parse).collect();
        parsed.ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    /// Parses one line of the file.
    pub fn parse(line: &str) -> Option<Vma> {
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let permissions = fields.next()?.as_bytes().try_into().ok()?;
        let offset = hex(fields.next()?)?;
        let (major, minor) = fields.next()?.split_once(':')?;
        let device = makedev(hex(major)?.try_into().ok()?, hex(minor)?.try_into().ok()?);
        Some(Vma {
            pages: hex(start)?..hex(end)?,
            permissions,
            offset,
            file: (device, fields.next()?.parse().ok()?),
            is_window: memfd_name(fields.next()?).is_some_and(|name| WINDOW_NAMES.contains(&name)),
        })
    }

    /// Whether the mapping has write permission.
    pub fn is_writable(&self) -> bool {
        self.permissions[1] == b'w'
    }

    /// Whether the two mappings show the same pages of the same file wherever their addresses overlap.
    pub fn agrees_with(&self, other: &Vma) -> bool {
        let origin = |vma: &Vma| (vma.file, vma.offset.wrapping_sub(vma.pages.start));
        origin(self) == origin(other)
    }
}

/// Extracts the name from the path that is shown for a memfd.
fn memfd_name(path: &str) -> Option<&str> {
    path.trim_start()
        .strip_prefix("/memfd:")?
        .strip_suffix(" (deleted)")
}

/// Returns those of the sorted `vmas` that overlap `pages`.
pub fn overlapping<'a>(vmas: &'a [Vma], pages: &Range<u64>) -> &'a [Vma] {
    let from = &vmas[vmas.partition_point(|vma| vma.pages.end <= pages.start)..];
    &from[..from.partition_point(|vma| vma.pages.start < pages.end)]
}

/// Returns the parts of `pages` that none of the sorted `vmas` covers.
pub fn holes<'a>(vmas: impl IntoIterator<Item = &'a Vma>, pages: &Range<u64>) -> Vec<Range<u64>> {
    let (mut holes, mut next) = (Vec::new(), pages.start);
    for vma in vmas {
        holes.push(next..vma.pages.start.min(pages.end));
        next = next.max(vma.pages.end);
    }
    holes.push(next..pages.end);
    holes.retain(|hole| !hole.is_empty());
    holes
}
