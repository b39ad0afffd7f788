//! Tests whether the kernel's udmabuf driver, which turns a memfd into a dma-buf, respects a seal against writing.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

use super::check;

/// `struct udmabuf_create`.
#[repr(C)]
struct Create {
    memfd: i32,
    flags: u32,
    offset: u64,
    size: u64,
}

/// Whether `/dev/udmabuf` is known to refuse a memfd that has `F_SEAL_FUTURE_WRITE`. A kernel that takes one gives a
/// writable mapping of it. The driver is tried, since its fix was backported.
pub fn udmabuf_respects_seals() -> bool {
    // The first try shows that nothing but the seal is at fault in the second.
    create(SealFlags::empty()).is_ok()
        && create(SealFlags::FUTURE_WRITE)
            .is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
}

/// Makes a dma-buf of a page of a new memfd that has `seals`.
fn create(seals: SealFlags) -> io::Result<OwnedFd> {
    const CLOEXEC: u32 = 1;
    let device = File::open("/dev/udmabuf")?;
    let memfd = memfd_create("probe", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    let size = rustix::param::page_size() as u64;
    ftruncate(&memfd, size)?;
    fcntl_add_seals(&memfd, seals | SealFlags::SHRINK)?;
    let request = Create {
        memfd: memfd.as_raw_fd(),
        flags: CLOEXEC,
        offset: 0,
        size,
    };
    let command = libc::_IOW::<Create>(b'u'.into(), 0x42);
    // SAFETY: the kernel reads one `struct udmabuf_create`.
    let number = unsafe { libc::ioctl(device.as_raw_fd(), command, &raw const request) };
    check(number.into())?;
    // SAFETY: the call has returned a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(number) })
}
