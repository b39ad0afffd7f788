//! A real dma-buf for the self-test, with no GPU: the kernel's udmabuf driver exports the pages of a memfd.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

use super::memory::Pages;

/// The node of the udmabuf driver.
pub const UDMABUF: &str = "/dev/udmabuf";

/// `struct udmabuf_create`
#[repr(C)]
struct CreateRequest {
    memfd: i32,
    flags: u32,
    offset: u64,
    size: u64,
}

/// A dma-buf, and a mapping of its memory.
pub struct DmaBuf {
    /// The dma-buf itself.
    pub descriptor: OwnedFd,
    /// The same memory, as this process sees it.
    pub pages: Pages,
}

impl DmaBuf {
    /// Makes one of `length` bytes of zeros, which must be whole pages.
    pub fn new(length: usize) -> Result<DmaBuf> {
        let driver = File::open(UDMABUF).with_context(|| {
            format!("not tried, since that takes {UDMABUF}; run `modprobe udmabuf`")
        })?;
        let memfd = memfd_create("selftest", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&memfd, length as u64)?;
        fcntl_add_seals(&memfd, SealFlags::SHRINK)?;
        let request = CreateRequest {
            memfd: memfd.as_raw_fd(),
            flags: 0,
            offset: 0,
            size: length as u64,
        };
        let code = libc::_IOW::<CreateRequest>(b'u'.into(), 0x42);
        // SAFETY: this is `UDMABUF_CREATE`, which only reads the request.
        let made =
            Errno::result(unsafe { libc::ioctl(driver.as_raw_fd(), code, &raw const request) });
        let number = made.context("cannot make a dma-buf")?;
        Ok(DmaBuf {
            // SAFETY: the call has just made this descriptor, and nothing else owns it.
            descriptor: unsafe { OwnedFd::from_raw_fd(number) },
            pages: Pages::of_file(&memfd, length)?,
        })
    }
}
