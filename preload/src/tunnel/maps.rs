//! Reads this program's mappings from `/proc/self/maps` under gVisor, without allocating, and touches their pages.

use core::ops::Range;
use core::sync::atomic::{AtomicU8, Ordering};

use linux_raw_sys::general::{__NR_read, PROT_EXEC, PROT_READ, PROT_WRITE};

use crate::descriptors;
use crate::sys::{self, SysResult, syscall};

/// One mapping: a line of `/proc/self/maps`.
#[derive(Default)]
pub struct MapsLine {
    pub start: usize,
    pub end: usize,
    /// `PROT_*` bits.
    pub protection: u32,
    pub is_shared: bool,
}

impl MapsLine {
    /// Returns the part of `range` that this mapping covers, which may be empty.
    pub fn within(&self, range: &Range<usize>) -> Range<usize> {
        self.start.max(range.start)..self.end.min(range.end)
    }
}

/// Visits the mappings in the order of their addresses.
pub fn for_each(mut visit: impl FnMut(&MapsLine)) -> SysResult<()> {
    let file = descriptors::open_briefly(c"/proc/self/maps")?;
    let (mut text, mut mapping, mut field) = ([0u8; 4096], MapsLine::default(), 0);
    let result = loop {
        // SAFETY: the buffer has that size.
        let len = match unsafe { syscall!(__NR_read, file, text.as_mut_ptr(), text.len()) } {
            Ok(0) => break Ok(()),
            Ok(len) => len,
            Err(errno) => break Err(errno),
        };
        // A line starts `start-end permissions `, which are fields 0, 1 and 2. It may span two reads.
        for byte in text.iter().take(len) {
            let digit = char::from(*byte).to_digit(16).unwrap_or(0) as usize;
            match (field, byte) {
                (_, b'\n') => {
                    visit(&core::mem::take(&mut mapping));
                    field = 0;
                }
                (0, b'-') | (1 | 2, b' ') => field += 1,
                (0, _) => mapping.start = mapping.start << 4 | digit,
                (1, _) => mapping.end = mapping.end << 4 | digit,
                (2, b'r') => mapping.protection |= PROT_READ,
                (2, b'w') => mapping.protection |= PROT_WRITE,
                (2, b'x') => mapping.protection |= PROT_EXEC,
                (2, b's') => mapping.is_shared = true,
                _ => {}
            }
        }
    };
    sys::close(file);
    result
}

/// Touches each page, so that gVisor's kernel allocates it, ends its sharing with any fork, and maps it into the
/// program's process on the host, where it can be pinned. A page that allows no access is skipped, and the call that
/// wanted it pinned then fails.
pub fn touch(pages: &Range<usize>) -> SysResult<()> {
    for_each(|mapping| {
        for page in mapping.within(pages).step_by(sys::SMALLEST_PAGE) {
            // SAFETY: the mapping allows the access, and the byte keeps its value.
            unsafe {
                if mapping.protection & PROT_WRITE != 0 {
                    // Without `black_box` the compiler could turn this write into a load.
                    AtomicU8::from_ptr(page as *mut u8)
                        .fetch_or(core::hint::black_box(0), Ordering::Relaxed);
                } else if mapping.protection & PROT_READ != 0 {
                    (page as *const u8).read_volatile();
                }
            }
        }
    })
}
