//! One frame and its answer.

use core::ffi::c_int;
use core::mem::MaybeUninit;
use core::ops::Range;
use core::ptr;

use abi::need;
use abi::tunnel::{
    Answer, BYTES, Frame, Key, MAX_FRAME_LEN, MAX_REGIONS, PINNED, Region, SEND, TICKETS, TOUCH,
    UNPINNED, answer_room,
};

use super::{key, maps, pinned};
use crate::sys::{self, Outcome, number};

/// An answer of up to this size is read onto the stack.
const SMALL_ANSWER: usize = 4096;

/// A frame and its regions, laid out as they are written.
#[repr(C)]
pub struct Call {
    pub frame: Frame,
    regions: [Region; MAX_REGIONS],
}

impl Call {
    /// `known` is memory that the worker is likely to want.
    pub fn new(frame: Frame, known: Range<usize>) -> Call {
        let mut call = Call {
            frame,
            regions: [Region::default(); MAX_REGIONS],
        };
        if !known.is_empty() {
            let _ = call.add(known.start as u64, known.len() as u64);
        }
        call
    }

    /// Writes the frame, and does what the answer says.
    ///
    /// # Safety
    /// The frame must be a request whose outputs the caller has lent to the kernel.
    pub unsafe fn exchange(&mut self, node: c_int) -> Outcome<()> {
        let (length, written) = match self.write(node) {
            Err(sys::EFAULT | need::FRAME) if key::renew_after_fork() => self.write(node),
            written => written,
        }?;
        if written == length {
            return Ok(());
        }
        let size = answer_room(length) + written % TICKETS;
        let mut small = MaybeUninit::<[u8; SMALL_ANSWER]>::uninit();
        let is_small = size <= SMALL_ANSWER;
        let buffer = if is_small {
            small.as_mut_ptr() as usize
        } else {
            sys::map_zeros(size)?
        };
        // SAFETY: the buffer has that size. The rest is the caller's promise.
        let outcome = unsafe {
            match sys::call(number::PREAD, [node as usize, buffer, size, 0]) {
                Ok(len) if len >= size_of::<Answer>() => self.obey(buffer as *const u8),
                _ => Err(sys::EIO),
            }
        };
        if !is_small {
            // SAFETY: it was mapped above, and is no longer used.
            unsafe { sys::unmap(buffer, size) };
        }
        outcome
    }

    /// Returns the frame's length, and the count of the `write`. The sentry does the copying, so a bad
    /// pointer is an error and no crash. `pwritev` takes no lock on the file, as `write` would.
    fn write(&self, node: c_int) -> Outcome<(usize, usize)> {
        let regions = self.regions.iter().take(self.frame.regions as usize);
        let mut pieces = [[0; 2]; 2 + MAX_REGIONS];
        pieces[0] = [key::address()?, size_of::<Key>()];
        pieces[1] = [
            &raw const *self as usize,
            size_of::<Frame>() + regions.len() * size_of::<Region>(),
        ];
        let count = 2 + regions.len();
        for (piece, region) in pieces.iter_mut().skip(2).zip(regions) {
            *piece = [region.address as usize, region.length as usize];
        }
        let length = pieces
            .iter()
            .fold(0, |sum: usize, [_, len]| sum.saturating_add(*len));
        if length > MAX_FRAME_LEN {
            return Err(sys::EINVAL);
        }
        // SAFETY: the call only reads, and checks each address.
        let written = unsafe {
            sys::call(
                number::PWRITEV,
                [node as usize, pieces.as_ptr() as usize, count, 0],
            )
        }?;
        Ok((length, written))
    }

    /// # Safety
    /// `answer` must be the worker's, to this frame.
    unsafe fn obey(&mut self, answer: *const u8) -> Outcome<()> {
        // SAFETY: the worker lays an answer out so, and stores only to the request's outputs.
        unsafe {
            let Answer { errno, regions } = answer.cast::<Answer>().read_unaligned();
            let mut outcome = if errno == 0 { Ok(()) } else { Err(errno) };
            let mut next = answer.add(size_of::<Answer>());
            for _ in 0..regions {
                let Region {
                    address,
                    length,
                    kind,
                } = next.cast::<Region>().read_unaligned();
                next = next.add(size_of::<Region>());
                let range = address as usize..address.wrapping_add(length) as usize;
                match kind {
                    BYTES => {
                        ptr::copy_nonoverlapping(next, address as *mut u8, length as usize);
                        next = next.add(length as usize);
                    }
                    SEND => outcome = self.add(address, length).and(outcome),
                    TOUCH => {
                        outcome = maps::touch(&range).and(outcome);
                        self.frame.is_touched += 1;
                    }
                    PINNED => pinned::add(range),
                    UNPINNED => pinned::remove(range),
                    _ => {}
                }
            }
            outcome
        }
    }

    fn add(&mut self, address: u64, length: u64) -> Outcome<()> {
        *self
            .regions
            .get_mut(self.frame.regions as usize)
            .ok_or(sys::EINVAL)? = Region {
            address,
            length,
            kind: BYTES,
        };
        self.frame.regions += 1;
        Ok(())
    }
}
