//! One round trip of the tunnel (`abi::tunnel`): writes a frame to a node, reads the worker's answer, and applies it.
//!
//! The tunnel carries calls under gVisor, which forwards no ioctl. A frame is one call with copies of the memory that
//! it points to, and the worker is the host process that serves the node.

use core::ffi::c_int;
use core::mem::MaybeUninit;
use core::ops::Range;
use core::ptr;

use abi::cast::to_usize;
use abi::need;
use abi::tunnel::{
    AnswerHeader, BYTES, FrameHeader, IN_SLOT, MAX_FRAME_LEN, MAX_REGIONS, MemoryRange, PINNED,
    SEND, SLOT_AREA, TICKETS, TOUCH, TunnelKey, UNPINNED, answer_room,
};
use linux_raw_sys::general::{__NR_pread64, __NR_pwritev};

use super::{key, maps, pinned, slots};
use crate::errno::{EFAULT, EINVAL, EIO};
use crate::sys::{self, SysResult, syscall};

/// An answer of up to this size is read onto the stack, and a longer one into a mapping of its own.
const MAX_STACK_ANSWER: usize = 6144;

/// A frame and its regions, laid out as they are written. It gains a region each time the worker asks for memory.
#[repr(C)]
pub struct OutgoingFrame {
    pub frame: FrameHeader,
    regions: [MemoryRange; MAX_REGIONS],
}

impl OutgoingFrame {
    /// Returns a frame that carries `known`, memory that the worker is likely to ask for. The range may be empty.
    pub fn new(frame: FrameHeader, known: Range<usize>) -> OutgoingFrame {
        let mut call = OutgoingFrame {
            frame,
            regions: [MemoryRange::default(); MAX_REGIONS],
        };
        if !known.is_empty() {
            let _ = call.add(known.start as u64, known.len() as u64);
        }
        call
    }

    /// Writes the frame, applies the answer if there is one, and returns the call's result or an error of `abi::need`
    /// that says what the worker lacks.
    ///
    /// # Safety
    /// The frame must be a request whose outputs the caller has lent to the kernel.
    pub unsafe fn exchange(&mut self, node: c_int) -> SysResult<()> {
        slots::with_slot(|slot| {
            self.frame.slot = slot as u64;
            // SAFETY: the caller's promise.
            unsafe { self.exchange_with_slot(node) }
        })
    }

    /// Does the work of [`OutgoingFrame::exchange`]. It is never inlined, since its large frame would put a request's
    /// buffers out of [reach](crate::stack::is_near).
    ///
    /// # Safety
    /// As for that function. No other thread may use the frame's slot.
    #[inline(never)]
    unsafe fn exchange_with_slot(&mut self, node: c_int) -> SysResult<()> {
        let (length, written) = match self.write(node) {
            // In the child of a raw `clone` the key's page is missing, so a new key is made.
            Err(EFAULT | need::FRAME) if key::renew_after_fork() => self.write(node),
            written => written,
        }?;
        if written == length {
            return Ok(());
        } else if written == IN_SLOT {
            // SAFETY: the caller's promise. The worker has just written to the slot, which shows that it is mapped.
            return unsafe { self.apply_answer(self.frame.slot as *const u8) };
        }
        // A shorter count is a ticket, and the size of the read tells the worker which answer is wanted.
        let size = answer_room(length) + written % TICKETS;
        let mut small = MaybeUninit::<[u8; MAX_STACK_ANSWER]>::uninit();
        let is_small = size <= MAX_STACK_ANSWER;
        let buffer = if is_small {
            small.as_mut_ptr() as usize
        } else {
            sys::map_zeros(size)?
        };
        // SAFETY: the buffer has that size. The rest is the caller's promise.
        let result = unsafe {
            match syscall!(__NR_pread64, node, buffer, size, 0) {
                Ok(len) if len >= size_of::<AnswerHeader>() => {
                    self.apply_answer(buffer as *const u8)
                }
                _ => Err(EIO),
            }
        };
        if !is_small {
            // SAFETY: the buffer was mapped above, and is no longer used.
            unsafe { sys::unmap(buffer, size) };
        }
        result
    }

    /// Writes the key (the secret that identifies this program), the frame and the memory of its regions. Returns their
    /// length, and the count that was written.
    ///
    /// gVisor's kernel does the copying, so a bad pointer gives an error and not a crash. `pwritev` is used because
    /// it takes no lock on the file, which `write` would hold against other threads.
    fn write(&self, node: c_int) -> SysResult<(usize, usize)> {
        let regions = self.regions.iter().take(self.frame.regions as usize);
        // Each piece is a `struct iovec`: an address and a length.
        let mut pieces = [[0; 2]; 2 + MAX_REGIONS];
        pieces[0] = [key::address()?, size_of::<TunnelKey>()];
        pieces[1] = [
            &raw const *self as usize,
            size_of::<FrameHeader>() + regions.len() * size_of::<MemoryRange>(),
        ];
        let count = 2 + regions.len();
        for (piece, region) in pieces.iter_mut().skip(2).zip(regions) {
            *piece = [region.address, region.length].map(to_usize);
        }
        let length = pieces
            .iter()
            .fold(0, |sum: usize, [_, len]| sum.saturating_add(*len));
        if length > MAX_FRAME_LEN {
            return Err(EINVAL);
        }
        // SAFETY: the call only reads, and checks each address.
        let written = unsafe { syscall!(__NR_pwritev, node, pieces.as_ptr(), count, 0) }?;
        Ok((length, written))
    }

    /// Does what each region of an answer says, and returns the answer's result.
    ///
    /// # Safety
    /// `answer` must point to the worker's answer to this frame.
    unsafe fn apply_answer(&mut self, answer: *const u8) -> SysResult<()> {
        // SAFETY: an answer has this layout, and its `BYTES` regions name only the request's outputs.
        unsafe {
            let AnswerHeader { errno, regions } = answer.cast::<AnswerHeader>().read_unaligned();
            let mut result = if errno == 0 { Ok(()) } else { Err(errno) };
            let mut next = answer.add(size_of::<AnswerHeader>());
            for _ in 0..regions {
                let MemoryRange {
                    address,
                    length,
                    kind,
                } = next.cast::<MemoryRange>().read_unaligned();
                next = next.add(size_of::<MemoryRange>());
                let range = to_usize(address)..to_usize(address.wrapping_add(length));
                match kind {
                    BYTES => {
                        ptr::copy_nonoverlapping(next, address as *mut u8, to_usize(length));
                        next = next.add(to_usize(length));
                    }
                    SEND => result = self.add(address, length).and(result),
                    TOUCH => {
                        result = maps::touch(&range).and(result);
                        self.frame.is_touched += 1;
                    }
                    PINNED => pinned::add(range),
                    UNPINNED => pinned::remove(range),
                    SLOT_AREA => slots::set_area(range.start),
                    _ => {}
                }
            }
            result
        }
    }

    /// Adds a range of memory to send. Fails with `EINVAL` if the frame has no room for another region.
    fn add(&mut self, address: u64, length: u64) -> SysResult<()> {
        *self
            .regions
            .get_mut(self.frame.regions as usize)
            .ok_or(EINVAL)? = MemoryRange {
            address,
            length,
            kind: BYTES,
        };
        self.frame.regions += 1;
        Ok(())
    }
}
