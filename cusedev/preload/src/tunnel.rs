//! The application's end of [`messages::tunnel`].

use core::ffi::c_int;
use core::ptr;

use messages::tunnel::{CALL, DONE, Frame, IDENTIFY, MAGIC, MAX_LEN, MAX_REGIONS, Region, WANTS};

use crate::mailbox;
use crate::sys::{self, Outcome, number};

/// The header, the attributes, their payloads, and a nested buffer.
const ROUNDS: usize = 8;

pub fn identify(node: c_int) -> Outcome<u64> {
    with_buffer(node, |buffer| {
        // SAFETY: a frame with no regions touches none of the caller's memory.
        unsafe { exchange(node, buffer, IDENTIFY, 0, &[]) }.map(|answer| answer.argument)
    })
}

/// # Safety
/// `address` must be a valid verbs request. Unlike the kernel, we fault on a bad pointer.
pub unsafe fn call(node: c_int, address: usize) -> Outcome {
    with_buffer(node, |buffer| {
        let mut regions = [Region::default(); MAX_REGIONS];
        let mut count = 0;
        for _ in 0..ROUNDS {
            // SAFETY: the worker names only memory that the request points to, and frames that fit the buffer.
            unsafe {
                let answer = exchange(
                    node,
                    buffer,
                    CALL,
                    address as u64,
                    regions.get(..count).unwrap_or(&[]),
                )?;
                let mut next = buffer.add(size_of::<Frame>());
                for _ in 0..answer.regions {
                    let region = next.cast::<Region>().read_unaligned();
                    next = next.add(size_of::<Region>());
                    if answer.kind == WANTS {
                        *regions.get_mut(count).ok_or(sys::EINVAL)? = region;
                        count += 1;
                    } else {
                        ptr::copy_nonoverlapping(
                            next,
                            region.address as *mut u8,
                            region.length as usize,
                        );
                        next = next.add(region.length as usize);
                    }
                }
                if answer.kind == DONE {
                    return conclude(&answer);
                }
            }
        }
        Err(sys::EIO)
    })
}

/// # Safety
/// The answer must be the worker's.
unsafe fn conclude(answer: &Frame) -> Outcome {
    if answer.errno != 0 {
        return Err(answer.errno);
    }
    if answer.argument != 0 {
        // No descriptor can cross, so the program gets one on which no event ever comes.
        // SAFETY: the call takes no pointer, and the place is in the caller's response buffer.
        unsafe {
            let silent = sys::call(number::EVENTFD2, [0, sys::O_CLOEXEC])?;
            mailbox::store(silent as c_int, answer.argument, answer.width.into());
        }
    }
    Ok(0)
}

/// Lends `work` [`MAX_LEN`] bytes, and the node: an answer belongs to the frame written last.
fn with_buffer<T>(node: c_int, work: impl FnOnce(*mut u8) -> Outcome<T>) -> Outcome<T> {
    static LOCK: sys::Lock = sys::Lock::new();
    if !is_in_our_directory(node) {
        return Err(sys::ENOTTY);
    }
    let buffer = sys::map_zeros(MAX_LEN)?;
    let outcome = LOCK.hold(|| work(buffer as *mut u8));
    // SAFETY: nothing uses it once `work` has returned.
    let _ = unsafe { sys::call(number::MUNMAP, [buffer, MAX_LEN]) };
    outcome
}

/// Under runsc the number says nothing, and a frame must not be written to some other device.
fn is_in_our_directory(node: c_int) -> bool {
    const DIRECTORY: &[u8] = b"/dev/infiniband/";
    const LINKS: &[u8] = b"/proc/self/fd/";
    let mut path = [0u8; 32];
    let digits = (0..node.checked_ilog10().unwrap_or(0) + 1).rev();
    let number =
        digits.map(|place| b'0' + (node.checked_div(10_i32.pow(place)).unwrap_or(0) % 10) as u8);
    path.iter_mut()
        .zip(LINKS.iter().copied().chain(number))
        .for_each(|(slot, byte)| *slot = byte);
    let mut target = [0u8; DIRECTORY.len()];
    // SAFETY: the path ends in a zero, and the kernel cuts the target to the buffer.
    let read = unsafe {
        sys::call(
            number::READLINKAT,
            [
                0,
                path.as_ptr() as usize,
                &raw mut target as usize,
                target.len(),
            ],
        )
    };
    read.is_ok() && target == DIRECTORY
}

/// Writes a frame and reads the answer, whose regions stay in the buffer.
///
/// # Safety
/// `buffer` must hold [`MAX_LEN`] bytes, and the regions must be readable.
unsafe fn exchange(
    node: c_int,
    buffer: *mut u8,
    kind: u32,
    argument: u64,
    regions: &[Region],
) -> Outcome<Frame> {
    let frame = Frame {
        magic: MAGIC,
        argument,
        kind,
        regions: regions.len() as u32,
        ..Frame::default()
    };
    let mut length = size_of::<Frame>();
    // SAFETY: the caller's promise, and each region is checked to fit.
    unsafe {
        buffer.cast::<Frame>().write(frame);
        for region in regions {
            let bytes = length + size_of::<Region>();
            let end = bytes
                .checked_add(region.length as usize)
                .filter(|end| *end <= MAX_LEN)
                .ok_or(sys::EINVAL)?;
            buffer.add(length).cast::<Region>().write_unaligned(*region);
            ptr::copy_nonoverlapping(
                region.address as *const u8,
                buffer.add(bytes),
                region.length as usize,
            );
            length = end;
        }
        sys::call(number::WRITE, [node as usize, buffer as usize, length])?;
        if sys::call(number::READ, [node as usize, buffer as usize, MAX_LEN])? < size_of::<Frame>()
        {
            return Err(sys::EIO);
        }
        Ok(buffer.cast::<Frame>().read())
    }
}
