//! The RDMA core's ioctl methods, from the kernel's `ib_user_ioctl_cmds.h` and
//! `uverbs_std_types*.c`.
//!
//! Each `Method::destroy` gives the kernel's name, the object type, the method's id, and the
//! attributes. An attribute gives its name, its id and any size in bytes. A `subject` is the handle
//! of the object acted on.

mod counters;
mod device;
mod memory;
mod queues;

pub(crate) use counters::*;
pub use device::*;
pub use memory::*;
pub use queues::*;

use super::objects::*;
use super::{Attr, Method};

/// The methods that every driver has. A driver lists any of the others that its library sends.
pub(crate) const CORE: &[Method] = &[
    INVOKE_WRITE,
    INFO_HANDLES,
    QUERY_PORT,
    GET_CONTEXT,
    QUERY_CONTEXT,
    QUERY_GID_TABLE,
    QUERY_GID_ENTRY,
    QUERY_PORT_SPEED,
    ASYNC_EVENT_ALLOC,
    CQ_CREATE,
    QP_CREATE,
    SRQ_CREATE,
    WQ_CREATE,
    DM_MR_REG,
    ADVISE_MR,
    QUERY_MR,
    REG_DMABUF_MR,
    DM_ALLOC,
    COUNTERS_CREATE,
    COUNTERS_READ,
    Method::destroy(
        "UVERBS_METHOD_PD_DESTROY",
        PD,
        0,
        &[Attr::subject("UVERBS_ATTR_DESTROY_PD_HANDLE", 0)],
    ),
    Method::destroy(
        "UVERBS_METHOD_CQ_DESTROY",
        CQ,
        1,
        &[
            Attr::subject("UVERBS_ATTR_DESTROY_CQ_HANDLE", 0),
            Attr::out_number("UVERBS_ATTR_DESTROY_CQ_RESP", 1, 8),
        ],
    ),
    Method::destroy(
        "UVERBS_METHOD_QP_DESTROY",
        QP,
        1,
        &[
            Attr::subject("UVERBS_ATTR_DESTROY_QP_HANDLE", 0),
            Attr::out_number("UVERBS_ATTR_DESTROY_QP_RESP", 1, 4),
        ],
    ),
    Method::destroy(
        "UVERBS_METHOD_SRQ_DESTROY",
        SRQ,
        1,
        &[
            Attr::subject("UVERBS_ATTR_DESTROY_SRQ_HANDLE", 0),
            Attr::out_number("UVERBS_ATTR_DESTROY_SRQ_RESP", 1, 4),
        ],
    ),
    Method::destroy(
        "UVERBS_METHOD_WQ_DESTROY",
        WQ,
        1,
        &[
            Attr::subject("UVERBS_ATTR_DESTROY_WQ_HANDLE", 0),
            Attr::out_number("UVERBS_ATTR_DESTROY_WQ_RESP", 1, 4),
        ],
    ),
    Method::destroy(
        "UVERBS_METHOD_AH_DESTROY",
        AH,
        0,
        &[Attr::subject("UVERBS_ATTR_DESTROY_AH_HANDLE", 0)],
    ),
    Method::destroy(
        "UVERBS_METHOD_MR_DESTROY",
        MR,
        1,
        &[Attr::subject("UVERBS_ATTR_DESTROY_MR_HANDLE", 0)],
    ),
    Method::destroy(
        "UVERBS_METHOD_MW_DESTROY",
        MW,
        0,
        &[Attr::subject("UVERBS_ATTR_DESTROY_MW_HANDLE", 0)],
    ),
    Method::destroy(
        "UVERBS_METHOD_FLOW_DESTROY",
        FLOW,
        0,
        &[Attr::subject("UVERBS_ATTR_DESTROY_FLOW_HANDLE", 0)],
    ),
    Method::destroy(
        "UVERBS_METHOD_XRCD_DESTROY",
        XRCD,
        0,
        &[Attr::subject("UVERBS_ATTR_DESTROY_XRCD_HANDLE", 0)],
    ),
    Method::destroy(
        "UVERBS_METHOD_RWQ_IND_TBL_DESTROY",
        RWQ_IND_TBL,
        0,
        &[Attr::subject("UVERBS_ATTR_DESTROY_RWQ_IND_TBL_HANDLE", 0)],
    ),
    Method::destroy(
        "UVERBS_METHOD_FLOW_ACTION_DESTROY",
        FLOW_ACTION,
        1,
        &[Attr::subject("UVERBS_ATTR_DESTROY_FLOW_ACTION_HANDLE", 0)],
    ),
    Method::destroy(
        "UVERBS_METHOD_DM_FREE",
        DM,
        1,
        &[Attr::subject("UVERBS_ATTR_FREE_DM_HANDLE", 0)],
    ),
    Method::destroy(
        "UVERBS_METHOD_COUNTERS_DESTROY",
        COUNTERS,
        1,
        &[Attr::subject("UVERBS_ATTR_DESTROY_COUNTERS_HANDLE", 0)],
    ),
];
