//! The worker's end of [`abi::notices`].

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use abi::notices::{self, KEPT, Notice};
use parking_lot::Mutex;
use proxycore::Errno;
use zerocopy::IntoBytes;

use crate::Mounts;

pub struct Board {
    file: File,
    count: Mutex<u64>,
}

impl Board {
    pub fn new(mounts: &Mounts) -> anyhow::Result<Board> {
        let log = rustix::fs::fstat(std::io::stderr())?;
        let empty = notices::Board {
            log: [log.st_dev, log.st_ino],
            ..notices::Board::default()
        };
        Ok(Board {
            file: mounts.add_file_beside_nodes(notices::FILE, empty.as_bytes())?,
            count: Mutex::new(0),
        })
    }

    pub fn post(&self, errno: Errno, text: &str) {
        let mut notice = Notice {
            errno: errno.0,
            kind: kind_of(text),
            ..Notice::default()
        };
        let (line, room) = (format!("rdmaproxy: {text}"), notice.text.as_flattened_mut());
        let len = line.len().min(room.len() - 1);
        room[..len].copy_from_slice(&line.as_bytes()[..len]);
        room[len] = b'\n';
        notice.len = len as u32 + 1;

        let mut count = self.count.lock();
        let place =
            offset_of!(notices::Board, notices) + *count as usize % KEPT * size_of::<Notice>();
        *count += 1;
        // The file has its pages already, so these cannot fail.
        let _ = self.file.write_all_at(notice.as_bytes(), place as u64);
        let _ = self.file.write_all_at(count.as_bytes(), 0);
    }
}

/// A hash of the words that have no digit.
fn kind_of(text: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    let words = text
        .split(' ')
        .filter(|word| !word.contains(|letter: char| letter.is_ascii_digit()));
    words.for_each(|word| word.hash(&mut hasher));
    hasher.finish() | 1 << 63
}
