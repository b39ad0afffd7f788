//! The core's ioctl methods for memory regions, device memory and DMA handles.
//!
//! Each entry gives the kernel's name, the object type, the method's id, the `Routing` (what it
//! needs, and what it counts against the sandbox's limits), and the attributes. An attribute gives
//! its name, its id and any size in bytes. A `subject` is the handle of the object acted on. An
//! `in_buffer`'s size is a minimum.

use crate::Failure;
use crate::policy::{Feature, Features};
use crate::schema::objects::*;
use crate::schema::{Attr, CallArgs, Method, Payload, Role, Routing};

/// Registers device memory as a region.
pub(crate) const DM_MR_REG: Method = Method::new(
    "UVERBS_METHOD_DM_MR_REG",
    MR,
    0,
    Routing::creates(MR).needs_feature(Feature::DeviceMemory),
    &[
        Attr::new_handle("UVERBS_ATTR_REG_DM_MR_HANDLE", 0),
        Attr::number("UVERBS_ATTR_REG_DM_MR_OFFSET", 1, 8),
        Attr::number("UVERBS_ATTR_REG_DM_MR_LENGTH", 2, 8).is(Role::RegionLength),
        Attr::handle("UVERBS_ATTR_REG_DM_MR_PD_HANDLE", 3),
        Attr::access("UVERBS_ATTR_REG_DM_MR_ACCESS_FLAGS", 4).optional(),
        Attr::handle("UVERBS_ATTR_REG_DM_MR_DM_HANDLE", 5),
        Attr::out_number("UVERBS_ATTR_REG_DM_MR_RESP_LKEY", 6, 4),
        Attr::out_number("UVERBS_ATTR_REG_DM_MR_RESP_RKEY", 7, 4),
    ],
);

/// Prefetches pages of on-demand regions. The addresses resolve in the address space that each
/// region saved, so the call needs nothing of the caller.
pub(crate) const ADVISE_MR: Method = Method::new(
    "UVERBS_METHOD_ADVISE_MR",
    MR,
    2,
    Routing::DEFAULT.needs_feature(Feature::OnDemandPaging),
    &[
        Attr::handle("UVERBS_ATTR_ADVISE_MR_PD_HANDLE", 0),
        Attr::number("UVERBS_ATTR_ADVISE_MR_ADVICE", 1, 8),
        Attr::flags("UVERBS_ATTR_ADVISE_MR_FLAGS", 2),
        Attr::in_buffer("UVERBS_ATTR_ADVISE_MR_SGE_LIST", 3, 16),
    ],
);

/// Reports the local and remote access keys, the length and the I/O address of a region.
pub const QUERY_MR: Method = Method::new(
    "UVERBS_METHOD_QUERY_MR",
    MR,
    3,
    Routing::DEFAULT,
    &[
        Attr::subject("UVERBS_ATTR_QUERY_MR_HANDLE", 0),
        Attr::out_number("UVERBS_ATTR_QUERY_MR_RESP_LKEY", 1, 4),
        Attr::out_number("UVERBS_ATTR_QUERY_MR_RESP_RKEY", 2, 4),
        Attr::out_number("UVERBS_ATTR_QUERY_MR_RESP_LENGTH", 3, 8).is(Role::RegionLength),
        Attr::out_number("UVERBS_ATTR_QUERY_MR_RESP_IOVA", 4, 8)
            .is(Role::RegionIova)
            .optional(),
    ],
);

/// Registers part of a dma-buf as a region.
pub const REG_DMABUF_MR: Method = Method::new(
    "UVERBS_METHOD_REG_DMABUF_MR",
    MR,
    4,
    Routing::creates(MR).needs_feature(Feature::DmaBuf),
    &[
        Attr::new_handle("UVERBS_ATTR_REG_DMABUF_MR_HANDLE", 0),
        Attr::handle("UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE", 1),
        Attr::number("UVERBS_ATTR_REG_DMABUF_MR_OFFSET", 2, 8),
        Attr::number("UVERBS_ATTR_REG_DMABUF_MR_LENGTH", 3, 8).is(Role::RegionLength),
        Attr::number("UVERBS_ATTR_REG_DMABUF_MR_IOVA", 4, 8).is(Role::RegionIova),
        Attr::number("UVERBS_ATTR_REG_DMABUF_MR_FD", 5, 4).is(Role::Descriptor),
        Attr::access("UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS", 6).optional(),
        Attr::out_number("UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY", 7, 4),
        Attr::out_number("UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY", 8, 4),
    ],
);

/// Allocates memory on the device. mlx5 asks for capabilities for the types that hold steering
/// tables.
pub(crate) const DM_ALLOC: Method = Method::new(
    "UVERBS_METHOD_DM_ALLOC",
    DM,
    0,
    Routing::creates(DM)
        .needs_capabilities()
        .needs_feature(Feature::DeviceMemory),
    &[
        Attr::new_handle("UVERBS_ATTR_ALLOC_DM_HANDLE", 0),
        Attr::number("UVERBS_ATTR_ALLOC_DM_LENGTH", 1, 8),
        Attr::number("UVERBS_ATTR_ALLOC_DM_ALIGNMENT", 2, 4),
    ],
);

/// Registers either the caller's memory or a dma-buf as a region.
pub(crate) const REG_MR: Method = Method::new(
    "UVERBS_METHOD_REG_MR",
    MR,
    5,
    Routing::creates(MR).checked(has_one_source),
    &[
        Attr::new_handle("UVERBS_ATTR_REG_MR_HANDLE", 0),
        Attr::handle("UVERBS_ATTR_REG_MR_PD_HANDLE", 1),
        Attr::handle("UVERBS_ATTR_REG_MR_DMA_HANDLE", 2).optional(),
        Attr::number("UVERBS_ATTR_REG_MR_IOVA", 3, 8).is(Role::RegionIova),
        Attr::number("UVERBS_ATTR_REG_MR_ADDR", 4, 8)
            .is(Role::RegionStart)
            .optional(),
        Attr::number("UVERBS_ATTR_REG_MR_LENGTH", 5, 8).is(Role::RegionLength),
        Attr::access("UVERBS_ATTR_REG_MR_ACCESS_FLAGS", 6),
        Attr::dma_buf("UVERBS_ATTR_REG_MR_FD", 7),
        Attr::number("UVERBS_ATTR_REG_MR_FD_OFFSET", 8, 8).optional(),
        Attr::out_number("UVERBS_ATTR_REG_MR_RESP_LKEY", 9, 4),
        Attr::out_number("UVERBS_ATTR_REG_MR_RESP_RKEY", 10, 4),
    ],
);

/// Checks that a registration has an address or a descriptor, but not both. Otherwise the bytes to
/// count as pinned would depend on which of the two the kernel prefers.
fn has_one_source(args: CallArgs<'_>, _: &Features) -> Result<(), Failure> {
    if args.find(Role::RegionStart).is_some() == args.find(Role::Descriptor).is_some() {
        return Err(Failure::invalid(
            "a region has either an address or a descriptor",
        ));
    }
    Ok(())
}

/// Makes a DMA handle. The kernel also checks `CPU_ID` against the calling task's CPU affinity.
pub(crate) const DMAH_ALLOC: Method = Method::new(
    "UVERBS_METHOD_DMAH_ALLOC",
    DMAH,
    0,
    Routing::creates(DMAH),
    &[
        Attr::new_handle("UVERBS_ATTR_ALLOC_DMAH_HANDLE", 0),
        Attr::number("UVERBS_ATTR_ALLOC_DMAH_CPU_ID", 1, 4).optional(),
        Attr::choice(
            "UVERBS_ATTR_ALLOC_DMAH_TPH_MEM_TYPE",
            2,
            &[Payload::bytes(0, 0); 2],
        )
        .optional(),
        Attr::number("UVERBS_ATTR_ALLOC_DMAH_PH", 3, 1).optional(),
    ],
);

pub(crate) const DMAH_FREE: Method = Method::destroy(
    "UVERBS_METHOD_DMAH_FREE",
    DMAH,
    1,
    &[Attr::subject("UVERBS_ATTR_FREE_DMA_HANDLE", 0)],
);

/// Exports something that the context could map, such as device memory, as a dma-buf.
pub(crate) const DMABUF_ALLOC: Method = Method::new(
    "UVERBS_METHOD_DMABUF_ALLOC",
    DMABUF,
    0,
    Routing::DEFAULT.needs_feature(Feature::DmaBuf),
    &[
        Attr::new_descriptor("UVERBS_ATTR_ALLOC_DMABUF_HANDLE", 0),
        Attr::number("UVERBS_ATTR_ALLOC_DMABUF_PGOFF", 1, 8).is(Role::Bits),
    ],
);
