//! Copies bytes from and to the memory of another task.
//!
//! Both functions return the number of bytes copied, which falls short at the first bad address.

use std::io::{IoSlice, IoSliceMut};

use abi::cast::to_usize;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

/// Fills each buffer from the address beside it.
pub fn read(tid: u32, parts: &mut [(u64, &mut [u8])]) -> nix::Result<usize> {
    let (remote, mut local): (Vec<_>, Vec<_>) = (parts.iter_mut())
        .map(|(address, bytes)| (remote_range(*address, bytes), IoSliceMut::new(bytes)))
        .unzip();
    process_vm_readv(Pid::from_raw(tid.cast_signed()), &mut local, &remote)
}

/// Writes each buffer to the address beside it.
pub fn write(tid: u32, parts: &[(u64, &[u8])]) -> nix::Result<usize> {
    let (remote, local): (Vec<_>, Vec<_>) = (parts.iter())
        .map(|(address, bytes)| (remote_range(*address, bytes), IoSlice::new(bytes)))
        .unzip();
    process_vm_writev(Pid::from_raw(tid.cast_signed()), &local, &remote)
}

fn remote_range(address: u64, bytes: &[u8]) -> RemoteIoVec {
    RemoteIoVec {
        base: to_usize(address),
        len: bytes.len(),
    }
}
