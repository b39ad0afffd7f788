//! Copies bytes from and to the memory of another task. A copy that falls short fails with `EFAULT`, and may have
//! written its first bytes.
//!
//! These calls keep to the memory's protection, as the kernel does for a driver. `/proc/PID/mem` would not.

use std::io::{self, IoSlice, IoSliceMut};

use abi::cast::to_usize;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

/// Reads `len` bytes at `address`.
pub fn read(tid: u32, address: u64, len: usize) -> io::Result<Vec<u8>> {
    let (mut bytes, base) = (vec![0; len], to_usize(address));
    let local = &mut [IoSliceMut::new(&mut bytes)];
    let copied = process_vm_readv(
        Pid::from_raw(tid.cast_signed()),
        local,
        &[RemoteIoVec { base, len }],
    )?;
    require_all(copied, len).map(|()| bytes)
}

/// Writes `bytes` to `address`.
pub fn write(tid: u32, address: u64, bytes: &[u8]) -> io::Result<()> {
    let (base, len) = (to_usize(address), bytes.len());
    let local = &[IoSlice::new(bytes)];
    let copied = process_vm_writev(
        Pid::from_raw(tid.cast_signed()),
        local,
        &[RemoteIoVec { base, len }],
    )?;
    require_all(copied, len)
}

fn require_all(copied: usize, len: usize) -> io::Result<()> {
    (copied == len)
        .then_some(())
        .ok_or(io::Error::from_raw_os_error(libc::EFAULT))
}
