//! Writes notices: lines that say why the worker, the host process that serves a sandbox, refused a call.
//!
//! The latest few are kept in a ring in a read-only file of the sandbox's `/dev/infiniband`, whose layout is in
//! [`abi::notices`]. The preload, our library in the sandbox, reads it after a call has failed, and prints the line for
//! the user.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use abi::cast::{low_u32, to_usize};
use abi::notices::{self, KEPT, Notice, NoticeRing};
use parking_lot::Mutex;
use proxycore::Errno;
use zerocopy::IntoBytes;

use crate::mounts::{Mounts, create_file};

/// The writing end of the file of notices.
pub struct NoticeWriter {
    file: File,
    /// How many notices have been written. Its lock also serializes the writes.
    count: Mutex<u64>,
}

/// Creates the file, with no notice in it, beside the device nodes. `lacks` has bits of [`notices::lacks`].
pub fn create_notices(mounts: &Mounts, lacks: u64) -> anyhow::Result<File> {
    // The preload prints no notice if the program's standard error is this log, which has the line already.
    let log = rustix::fs::fstat(std::io::stderr())?;
    let empty = NoticeRing {
        log: [log.st_dev, log.st_ino],
        lacks,
        ..NoticeRing::default()
    };
    create_file(&mounts.nodes, notices::FILE, empty.as_bytes())
}

impl NoticeWriter {
    /// Goes on after the notices that earlier parsers have written to `file`.
    pub fn new(file: File) -> std::io::Result<NoticeWriter> {
        let mut count = 0u64;
        file.read_exact_at(count.as_mut_bytes(), 0)?;
        Ok(NoticeWriter {
            file,
            count: Mutex::new(count),
        })
    }

    /// Announces that the files which were open on the nodes are dead, since an earlier parser served those.
    pub fn post_restart(&self) {
        let _ = self
            .file
            .write_all_at(&[1], offset_of!(NoticeRing, has_restarted) as u64);
    }

    /// Adds a notice about a call that failed with `errno`, in place of the oldest. Long text is cut off.
    pub fn post(&self, errno: Errno, text: &str) {
        let mut notice = Notice {
            errno: errno.0,
            kind: kind_of(text),
            ..Notice::default()
        };
        let (line, buffer) = (format!("rdmaproxy: {text}"), notice.text.as_flattened_mut());
        let len = line.len().min(buffer.len() - 1);
        buffer[..len].copy_from_slice(&line.as_bytes()[..len]);
        buffer[len] = b'\n';
        notice.len = low_u32(len as u64 + 1);

        let mut count = self.count.lock();
        let offset =
            offset_of!(NoticeRing, notices) + to_usize(*count) % KEPT * size_of::<Notice>();
        *count = count.wrapping_add(1);
        // The file's pages exist already, so these writes cannot fail. The count, which is the file's first field,
        // comes last, so that a reader finds the notice complete.
        let _ = self.file.write_all_at(notice.as_bytes(), offset as u64);
        let _ = self.file.write_all_at(count.as_bytes(), 0);
    }
}

/// Hashes the words of `text` that have no digit, so that notices which differ only in their numbers get the same
/// value, and a program prints one of them. The top bit is set, so the result is never 0, nor one of the preload's own
/// kinds.
fn kind_of(text: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    let words = text
        .split(' ')
        .filter(|word| !word.contains(|letter: char| letter.is_ascii_digit()));
    words.for_each(|word| word.hash(&mut hasher));
    hasher.finish() | (1 << 63)
}
