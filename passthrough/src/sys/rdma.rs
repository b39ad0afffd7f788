//! The RDMA system calls that the worker, the host process that serves a sandbox, makes itself.
//!
//! Their requests hold addresses that the kernel follows. Each safe function here builds the request itself,
//! from memory that it owns or has borrowed.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use abi::cast::{low_u32, to_usize};
use abi::verbs::{IoctlHeader, RDMA_VERBS_IOCTL};
use proxycore::cm::CmCommand;
use proxycore::schema::{Driver, Role};
use proxycore::{Call, IoctlFrame, doorbells};

use super::check;
use super::memory::MappedMemory;

/// Sends the verbs request at `address` to a uverbs file.
///
/// # Safety
/// The kernel reads the request, writes to its output attributes, and follows the addresses in it. All of that
/// memory must be valid for those uses, or lie outside user space.
unsafe fn verbs_ioctl(file: BorrowedFd<'_>, address: u64) -> io::Result<()> {
    // SAFETY: the caller vouches for the request.
    check(unsafe { libc::syscall(libc::SYS_ioctl, file.as_raw_fd(), RDMA_VERBS_IOCTL, address) })
        .map(drop)
}

/// Sends a verbs request with this `rdma_driver_id` and no attributes, for a method that does not exist.
pub fn call_unknown_method(file: BorrowedFd<'_>, driver: u32) -> io::Result<()> {
    const UNUSED_OBJECT: u16 = 0xfff;
    let header = IoctlHeader::new(driver, UNUSED_OBJECT, 0, 0);
    // SAFETY: a request without attributes holds no address and no output.
    unsafe { verbs_ioctl(file, &raw const header as u64) }
}

/// Rings the doorbell of every QP that a ringer, the sandbox's doorbell task for this file, could have rung.
pub fn ring_all(file: BorrowedFd<'_>, driver: &Driver) {
    let mut requests = vec![0; to_usize(doorbells::COUNT * doorbells::STRIDE)];
    let address = requests.as_ptr() as u64;
    requests.copy_from_slice(&doorbells::requests(driver, address));
    for request in requests.chunks(to_usize(doorbells::STRIDE)) {
        // SAFETY: each request's input lies in `requests`, and its output outside user space. The kernel rings, and
        // then fails to write that output, so the result says nothing.
        let _ = unsafe { verbs_ioctl(file, request.as_ptr() as u64) };
    }
}

/// Lays a checked call out in `staging`, makes it, and stores the outputs in `call` even if it fails.
pub fn verbs_call(
    file: BorrowedFd<'_>,
    call: &mut Call,
    staging: &mut MappedMemory,
) -> io::Result<()> {
    let numbers: Vec<_> = call.descriptors().map(|fd| fd.as_raw_fd()).collect();
    let mut frame = IoctlFrame::new(call, staging.address() + IoctlFrame::HALF as u64, &numbers);
    staging.write(IoctlFrame::HALF - frame.sealed.len(), &frame.sealed);
    staging.write(IoctlFrame::HALF, &frame.open);
    // SAFETY: the frame and every address that it sets lie in `staging`, which is borrowed mutably. A call that names
    // other memory never comes here: a task in the caller's address space makes it.
    let result = unsafe { verbs_ioctl(file, frame.address) };
    staging.read(IoctlFrame::HALF, &mut frame.open);
    frame.unpack(call);
    if let (Ok(()), Some(number)) = (&result, call.value(Role::NewDescriptor)) {
        // SAFETY: the kernel has just installed the descriptor, and wrote its number to private memory.
        call.created = Some(unsafe { OwnedFd::from_raw_fd(low_u32(number).cast_signed()) });
    }
    result
}

/// Writes a checked command to an rdma_cm file. The request holds the address of the response buffer in
/// `command`, which stays borrowed while the kernel writes there.
pub fn cm_call(file: BorrowedFd<'_>, command: &mut CmCommand) -> rustix::io::Result<()> {
    let request = command.request();
    // SAFETY: the kernel reads the request, and writes only to the command's own buffers. rustix's `write` would not
    // do: it tells the compiler that no memory changes.
    let written = unsafe { libc::write(file.as_raw_fd(), request.as_ptr().cast(), request.len()) };
    nix::errno::Errno::result(written)
        .map(drop)
        .map_err(|errno| rustix::io::Errno::from_raw_os_error(errno as i32))
}
