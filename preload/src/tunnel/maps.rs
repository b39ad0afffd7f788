//! This program's mappings, as the sentry lists them.

use core::ops::Range;
use core::sync::atomic::{AtomicU8, Ordering};

use crate::descriptors;
use crate::sys::{self, Outcome, number};

/// One line of `/proc/self/maps`.
#[derive(Default)]
pub struct Mapping {
    pub start: usize,
    pub end: usize,
    /// `PROT_*`
    pub protection: usize,
    pub is_shared: bool,
}

impl Mapping {
    pub fn within(&self, range: &Range<usize>) -> Range<usize> {
        self.start.max(range.start)..self.end.min(range.end)
    }
}

/// Visits the mappings in the order of their addresses.
pub fn for_each(mut visit: impl FnMut(&Mapping)) -> Outcome<()> {
    let file = descriptors::open_briefly(c"/proc/self/maps")?;
    let (mut text, mut mapping, mut field) = ([0u8; 4096], Mapping::default(), 0);
    let outcome = loop {
        // SAFETY: the buffer has that size.
        let len = match unsafe {
            sys::call(
                number::READ,
                [file as usize, text.as_mut_ptr() as usize, text.len()],
            )
        } {
            Ok(0) => break Ok(()),
            Ok(len) => len,
            Err(errno) => break Err(errno),
        };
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
                (2, b'r') => mapping.protection |= sys::PROT_READ,
                (2, b'w') => mapping.protection |= sys::PROT_WRITE,
                (2, b'x') => mapping.protection |= sys::PROT_EXEC,
                (2, b's') => mapping.is_shared = true,
                _ => {}
            }
        }
    };
    sys::close(file);
    outcome
}

/// Makes the sentry allocate each page, end its sharing with any fork, and map it into the stub. A page that
/// may not be touched is left out, and the worker then fails the call.
pub fn touch(pages: &Range<usize>) -> Outcome<()> {
    for_each(|mapping| {
        for page in mapping.within(pages).step_by(sys::SMALLEST_PAGE) {
            // SAFETY: the mapping allows the access, and the byte keeps its value.
            unsafe {
                if mapping.protection & sys::PROT_WRITE != 0 {
                    // With a plain 0 the compiler could make it a load.
                    AtomicU8::from_ptr(page as *mut u8)
                        .fetch_or(core::hint::black_box(0), Ordering::Relaxed);
                } else if mapping.protection & sys::PROT_READ != 0 {
                    (page as *const u8).read_volatile();
                }
            }
        }
    })
}
