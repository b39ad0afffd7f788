//! Tells the proxy's nodes ("our nodes") from other files, including the host's own RDMA nodes.

use core::ffi::{CStr, c_int};

use abi::cast::low_u32;
use abi::{NODE_MAJOR, NODE_MINORS};
use linux_raw_sys::general::{S_IFCHR, S_IFMT, stat};

use crate::sys;

/// The directory of the nodes in a sandbox.
pub const DIRECTORY: &[u8] = b"/dev/infiniband/";

/// Returns the file's device number, if it is a character device.
pub fn device_number(status: &stat) -> Option<u64> {
    (status.st_mode & S_IFMT == S_IFCHR).then_some(status.st_rdev)
}

/// Whether a device number, as `stat` encodes it, is in the range of our nodes.
pub fn is_our_number(device: u64) -> bool {
    let device = low_u32(device);
    // Linux puts the major in bits 8 to 19, and the minor in the bits on either side.
    let major = (device >> 8) & 0xfff;
    let minor = (device & 0xff) | ((device >> 12) & 0xf_ff00);
    major == NODE_MAJOR && NODE_MINORS.contains(&minor)
}

/// Whether the descriptor is open on one of our nodes. It costs a system call.
///
/// Some versions of runsc report 0:0 for every device that they pass through, so for that number the file's path
/// decides.
pub fn is_ours(descriptor: c_int) -> bool {
    let device = sys::fstat(descriptor).ok().as_ref().and_then(device_number);
    device.is_some_and(|device| {
        is_our_number(device) || (device == 0 && is_in_our_directory(descriptor))
    })
}

/// Whether the descriptor's link in `/proc/self/fd` leads into [`DIRECTORY`].
fn is_in_our_directory(descriptor: c_int) -> bool {
    // The number is written out by hand because `core::fmt` is large and can panic.
    let number = descriptor.cast_unsigned();
    let places = (0..number.checked_ilog10().unwrap_or(0) + 1).rev();
    let digits =
        places.map(|place| b'0' + (number.checked_div(10_u32.pow(place)).unwrap_or(0) % 10) as u8);
    let mut path = [0u8; 32];
    path.iter_mut()
        .zip(b"/proc/self/fd/".iter().copied().chain(digits))
        .for_each(|(slot, byte)| *slot = byte);
    CStr::from_bytes_until_nul(&path).is_ok_and(|path| {
        sys::read_link::<{ DIRECTORY.len() }>(path).is_ok_and(|start| start == DIRECTORY)
    })
}
