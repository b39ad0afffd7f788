//! A protection domain (`ibv_pd`), and the memory regions, address handles and shared receive queues in it.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU8;

use super::context::DeviceContext;
use super::ffi;
use super::owned::OwnedObject;
use crate::selftest::dma_buf::DmaBuf;

/// A protection domain.
pub struct Pd<'a> {
    /// The device that the domain is on.
    pub(super) context: &'a DeviceContext<'a>,
    /// The `ibv_pd`.
    pub(super) object: OwnedObject<'a>,
}

impl<'a> Pd<'a> {
    /// Allocates a protection domain.
    pub fn new(context: &'a DeviceContext<'a>) -> io::Result<Self> {
        let (library, device) = (context.library, context.object.pointer);
        // SAFETY: the context is open, and the result borrows it.
        let object =
            unsafe { OwnedObject::new((library.ibv_alloc_pd)(device), library.ibv_dealloc_pd) }?;
        Ok(Self { context, object })
    }

    /// Registers `memory` at its own address, with the `ACCESS_*` flags in `access`.
    pub fn register<'b>(
        &'b self,
        memory: &'b [AtomicU8],
        access: u32,
    ) -> io::Result<MemoryRegion<'b>> {
        let (library, pd, start) = (self.context.library, self.object.pointer, memory.as_ptr());
        // SAFETY: the result borrows both the domain and the memory.
        let object = unsafe {
            let mr = (library.ibv_reg_mr_iova2)(pd, start, memory.len(), start as u64, access);
            OwnedObject::new(mr, library.ibv_dereg_mr)
        }?;
        Ok(MemoryRegion { object, memory })
    }

    /// Registers the whole of a dma-buf at the address of its mapping, with the `ACCESS_*` flags in `access`.
    pub fn register_dma_buf<'b>(
        &'b self,
        buffer: &'b DmaBuf,
        access: u32,
    ) -> io::Result<MemoryRegion<'b>> {
        let (library, pd) = (self.context.library, self.object.pointer);
        let (memory, fd) = (buffer.pages.bytes(), buffer.descriptor.as_raw_fd());
        let (address, access) = (memory.as_ptr() as u64, access.cast_signed());
        // SAFETY: the result borrows both the domain and the buffer.
        let object = unsafe {
            let mr = (library.ibv_reg_dmabuf_mr)(pd, 0, memory.len(), address, fd, access);
            OwnedObject::new(mr, library.ibv_dereg_mr)
        }?;
        Ok(MemoryRegion { object, memory })
    }

    /// Tries to register the dma-buf with descriptor -1, as NCCL and UCX do to detect support. A driver that
    /// knows the call fails with EBADF.
    pub fn probe_dma_buf(&self) -> io::Result<OwnedObject<'_>> {
        let (library, pd) = (self.context.library, self.object.pointer);
        // SAFETY: the domain is live, and the result borrows it.
        unsafe {
            // The arguments after the domain are the offset, length, device address, descriptor and access flags.
            let mr = (library.ibv_reg_dmabuf_mr)(pd, 0, 0, 0, -1, 0);
            OwnedObject::new(mr, library.ibv_dereg_mr)
        }
    }

    /// Creates a small shared receive queue.
    pub fn srq(&self) -> io::Result<OwnedObject<'_>> {
        let (library, pd) = (self.context.library, self.object.pointer);
        let mut attr = ffi::SrqInitAttr {
            srq_context: 0,
            max_wr: 16,
            max_sge: 1,
            srq_limit: 0,
        };
        // SAFETY: the domain is live, and the result borrows it.
        unsafe {
            let srq = (library.ibv_create_srq)(pd, &mut attr);
            OwnedObject::new(srq, library.ibv_destroy_srq)
        }
    }

    /// Creates an address handle, to which datagrams can be sent.
    pub fn address(&self, mut attr: ffi::AddressAttr) -> io::Result<AddressHandle<'_>> {
        let (library, pd) = (self.context.library, self.object.pointer);
        // SAFETY: the domain is live, and the result borrows it.
        unsafe {
            let ah = (library.ibv_create_ah)(pd, &mut attr);
            OwnedObject::new(ah, library.ibv_destroy_ah).map(AddressHandle)
        }
    }
}

/// An address handle (`ibv_ah`).
pub struct AddressHandle<'a>(pub(super) OwnedObject<'a>);

/// A registered memory region (`ibv_mr`).
pub struct MemoryRegion<'a> {
    object: OwnedObject<'a>,
    /// The registered bytes.
    pub memory: &'a [AtomicU8],
}

impl MemoryRegion<'_> {
    /// The region's local and remote keys.
    pub(super) fn keys(&self) -> &ffi::MrPrefix {
        // SAFETY: an `ibv_mr` starts with these fields.
        unsafe { &*self.object.pointer.cast() }
    }

    /// Returns a scatter-gather entry for the whole region. Fails for one of 4 GiB or more.
    pub(super) fn sge(&self) -> io::Result<ffi::Sge> {
        Ok(ffi::Sge {
            addr: self.memory.as_ptr() as u64,
            length: self.memory.len().try_into().map_err(io::Error::other)?,
            lkey: self.keys().lkey,
        })
    }
}
