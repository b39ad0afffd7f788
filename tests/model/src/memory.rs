//! The model of how the kernel takes hold of memory for a device: pinning the caller's pages, attaching
//! dma-bufs, and making memory regions. Nothing is really pinned; the model only checks that it could be.

use std::os::fd::BorrowedFd;

use abi::cast::to_usize;
use proxycore::Errno;
use rustix::fs::{FsWord, SeekFrom, fstatfs, seek};

use crate::bytes::field;
use crate::file::kind::MR;
use crate::file::{ObjectState, PAGE, UverbsFile};
use crate::request::{IoctlRequest, Result, ensure, errno};

/// Every valid access flag: bits 0 to 9, and the optional flags in bits 20 to 29.
const ACCESS: u64 = 0x3ff | (0x3ff << 20);
/// The flag for on-demand paging, which pins nothing.
const ACCESS_ON_DEMAND: u64 = 1 << 6;

/// Models `ib_umem_get`: checks that every page of the range is readable in the caller.
pub fn pin(file: &UverbsFile, request: &IoctlRequest<'_>, address: u64, length: u64) -> Result {
    request.require_callers_task()?;
    let end = address
        .checked_add(length)
        .filter(|_| length > 0)
        .ok_or(Errno::EINVAL)?;
    let mut pages = (address - address % PAGE..end).step_by(to_usize(PAGE));
    pages.try_for_each(|page| file.read_caller::<1>(request.caller, page).map(drop))
}

/// Pins a buffer of `length` bytes. If the call has the attribute `id`, that is an `ib_uverbs_buffer_desc`
/// which names a dma-buf or an address; otherwise the buffer is at `address`.
pub fn pin_buffer(
    file: &UverbsFile,
    request: &IoctlRequest<'_>,
    id: u16,
    address: u64,
    length: u64,
) -> Result {
    if !request.has(id) {
        return pin(file, request, address, length);
    }
    // Fields: 0 type (0 is a dma-buf), 4 fd, 16 addr, 24 length.
    let buffer = request.bytes(id, 32)?;
    ensure(field(&buffer, 24, 8) >= length, Errno::EINVAL)?;
    match field(&buffer, 0, 4) {
        0 => attach_dma_buf(
            request.descriptor(field(&buffer, 4, 4))?,
            field(&buffer, 16, 8),
            length,
        ),
        _ => pin(file, request, field(&buffer, 16, 8), length),
    }
}

/// Models `ib_umem_dmabuf_get`: checks that `descriptor` is a real dma-buf that contains the range.
pub fn attach_dma_buf(descriptor: BorrowedFd<'_>, offset: u64, length: u64) -> Result {
    const DMA_BUF_MAGIC: FsWord = 0x444d_4142;
    ensure(
        fstatfs(descriptor).map_err(errno)?.f_type == DMA_BUF_MAGIC,
        Errno::EINVAL,
    )?;
    let size = seek(descriptor, SeekFrom::End(0)).map_err(errno)?;
    ensure(
        length > 0 && offset.saturating_add(length) <= size,
        Errno::EINVAL,
    )
}

/// Models `ib_check_mr_access`: returns `access` if its flags are known, and remote writes and atomics come
/// with local write access.
pub fn check_access(access: u64) -> Result<u64> {
    const LOCAL_WRITE: u64 = 1;
    const REMOTE_WRITE_OR_ATOMIC: u64 = 2 | 8;
    let is_consistent = access & REMOTE_WRITE_OR_ATOMIC == 0 || access & LOCAL_WRITE != 0;
    ensure(access & !ACCESS == 0 && is_consistent, Errno::EINVAL).map(|()| access)
}

/// Reads and checks the access flags in attribute `id`.
pub fn access_flags(request: &IoctlRequest<'_>, id: u16) -> Result<u64> {
    check_access(request.flags(id, ACCESS)?)
}

/// Logs a new region of the caller's memory, and pins it unless it uses on-demand paging.
pub fn pin_region(
    file: &UverbsFile,
    request: &IoctlRequest<'_>,
    address: u64,
    length: u64,
    access: u64,
) -> Result {
    note!("region of {length} bytes, access {access:#x}");
    match access & ACCESS_ON_DEMAND {
        0 => pin(file, request, address, length),
        _ => request.require_callers_task(),
    }
}

/// Creates a memory region. Its handle goes to attribute 0, its lkey to the attribute `lkey`, and its rkey to
/// the one after that.
pub fn create_region(
    file: &mut UverbsFile,
    request: &mut IoctlRequest<'_>,
    uses: Vec<u32>,
    region: ObjectState,
    lkey: u16,
) -> Result {
    request.put_number(lkey, 4, file.next_number)?;
    request.put_number(lkey + 1, 4, file.next_number)?;
    file.create_in(request, 0, MR, uses, region)
}
