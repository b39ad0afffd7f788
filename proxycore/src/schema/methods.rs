//! The core's ioctl methods, from `ib_user_ioctl_cmds.h` and `uverbs_std_types*.c`.

use super::objects::*;
use super::{
    Attr, CORE_IN, CORE_OUT, Conduct, Field, MAX_LEN, Method, Payload, Role, UHW_IN, UHW_OUT, Verb,
    WRITE_CMD, rules,
};
use crate::policy::Feature;

/// A method that takes the handle to destroy, and perhaps a response.
macro_rules! destroy {
    ($name:literal, $object:expr, $id:literal, $handle:literal $(, $response:expr)?) => {
        Method::new(
            $name,
            $object,
            $id,
            Conduct::destroys($object),
            &[Attr::handle($handle, 0).is(Role::Subject) $(, $response)?],
        )
    };
}

/// Its conduct is that of the command inside.
pub const INVOKE_WRITE: Method = Method::new(
    "UVERBS_METHOD_INVOKE_WRITE",
    DEVICE,
    0,
    Conduct::WORKER,
    &[WRITE_CMD, CORE_IN, CORE_OUT, UHW_IN, UHW_OUT],
);

pub const INFO_HANDLES: Method = Method::new(
    "UVERBS_METHOD_INFO_HANDLES",
    DEVICE,
    1,
    Conduct::WORKER,
    &[
        Attr::number("UVERBS_ATTR_INFO_OBJECT_ID", 0, 8),
        Attr::out_number("UVERBS_ATTR_INFO_TOTAL_HANDLES", 1, 4).optional(),
        Attr::out_buffer("UVERBS_ATTR_INFO_HANDLES_LIST", 2, 4).optional(),
    ],
);

pub const QUERY_PORT: Method = Method::new(
    "UVERBS_METHOD_QUERY_PORT",
    DEVICE,
    2,
    Conduct::WORKER,
    &[
        Attr::number("UVERBS_ATTR_QUERY_PORT_PORT_NUM", 0, 8),
        Attr::output(
            "UVERBS_ATTR_QUERY_PORT_RESP",
            1,
            Payload::of("ib_uverbs_query_port_resp_ex", 48).with(&[
                Field::new("legacy_resp.gid_tbl_len", 16, 4),
                Field::new("legacy_resp.state", 26, 1),
                Field::new("legacy_resp.link_layer", 37, 1),
            ]),
        ),
    ],
);

pub const GET_CONTEXT: Method = Method::new(
    "UVERBS_METHOD_GET_CONTEXT",
    DEVICE,
    3,
    Conduct::DELEGATE.verb(Verb::GetContext),
    &[
        Attr::out_number("UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS", 0, 4).optional(),
        Attr::out_number("UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT", 1, 8).optional(),
        UHW_IN,
        UHW_OUT,
    ],
);

pub const QUERY_CONTEXT: Method = Method::new(
    "UVERBS_METHOD_QUERY_CONTEXT",
    DEVICE,
    4,
    Conduct::WORKER,
    &[
        Attr::out_number("UVERBS_ATTR_QUERY_CONTEXT_NUM_COMP_VECTORS", 0, 4).optional(),
        Attr::out_number("UVERBS_ATTR_QUERY_CONTEXT_CORE_SUPPORT", 1, 8).optional(),
    ],
);

pub const QUERY_GID_TABLE: Method = Method::new(
    "UVERBS_METHOD_QUERY_GID_TABLE",
    DEVICE,
    5,
    Conduct::WORKER.verb(Verb::QueryGidTable),
    &[
        Attr::number("UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE", 0, 8),
        Attr::flags("UVERBS_ATTR_QUERY_GID_TABLE_FLAGS", 1).optional(),
        Attr::out_buffer("UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES", 2, 0),
        Attr::out_number("UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES", 3, 8),
    ],
);

pub const QUERY_GID_ENTRY: Method = Method::new(
    "UVERBS_METHOD_QUERY_GID_ENTRY",
    DEVICE,
    6,
    Conduct::WORKER.verb(Verb::QueryGidEntry),
    &[
        Attr::number("UVERBS_ATTR_QUERY_GID_ENTRY_PORT", 0, 8),
        Attr::number("UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX", 1, 8),
        Attr::flags("UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS", 2),
        Attr::output(
            "UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY",
            3,
            Payload::of("ib_uverbs_gid_entry", 32).with(&[
                Field::new("gid_type", 24, 4),
                Field::new("netdev_ifindex", 28, 4),
            ]),
        ),
    ],
);

pub const CQ_CREATE: Method = Method::new(
    "UVERBS_METHOD_CQ_CREATE",
    CQ,
    0,
    Conduct::creates(CQ).verb(Verb::CreateCq),
    &[
        Attr::new_handle("UVERBS_ATTR_CREATE_CQ_HANDLE", 0),
        Attr::number("UVERBS_ATTR_CREATE_CQ_CQE", 1, 4),
        Attr::number("UVERBS_ATTR_CREATE_CQ_USER_HANDLE", 2, 8).is(Role::Bits),
        Attr::descriptor("UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL", 3).optional(),
        Attr::number("UVERBS_ATTR_CREATE_CQ_COMP_VECTOR", 4, 4),
        Attr::flags("UVERBS_ATTR_CREATE_CQ_FLAGS", 5).optional(),
        Attr::out_number("UVERBS_ATTR_CREATE_CQ_RESP_CQE", 6, 4),
        Attr::descriptor("UVERBS_ATTR_CREATE_CQ_EVENT_FD", 7).optional(),
        UHW_IN,
        UHW_OUT,
    ],
);

const QP_CAP: Payload = Payload::of("ib_uverbs_qp_cap", 20).with(&[
    Field::new("max_send_wr", 0, 4),
    Field::new("max_recv_wr", 4, 4),
    Field::new("max_send_sge", 8, 4),
    Field::new("max_recv_sge", 12, 4),
    Field::new("max_inline_data", 16, 4),
]);

pub const QP_CREATE: Method = Method::new(
    "UVERBS_METHOD_QP_CREATE",
    QP,
    0,
    Conduct::creates(QP).verb(Verb::CreateQp),
    &[
        Attr::new_handle("UVERBS_ATTR_CREATE_QP_HANDLE", 0),
        Attr::handle("UVERBS_ATTR_CREATE_QP_XRCD_HANDLE", 1).optional(),
        Attr::handle("UVERBS_ATTR_CREATE_QP_PD_HANDLE", 2).optional(),
        Attr::handle("UVERBS_ATTR_CREATE_QP_SRQ_HANDLE", 3).optional(),
        Attr::handle("UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE", 4).optional(),
        Attr::handle("UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE", 5).optional(),
        Attr::handle("UVERBS_ATTR_CREATE_QP_IND_TABLE_HANDLE", 6).optional(),
        Attr::number("UVERBS_ATTR_CREATE_QP_USER_HANDLE", 7, 8).is(Role::Bits),
        Attr::input("UVERBS_ATTR_CREATE_QP_CAP", 8, QP_CAP),
        Attr::number("UVERBS_ATTR_CREATE_QP_TYPE", 9, 8).ruled(rules::QP_TYPE),
        Attr::flags("UVERBS_ATTR_CREATE_QP_FLAGS", 10).optional(),
        // Sends under another QP's number. Here, unlike in the command, the kernel asks for no capability.
        Attr::number("UVERBS_ATTR_CREATE_QP_SOURCE_QPN", 11, 4)
            .optional()
            .ruled(rules::RAW_PACKET),
        Attr::descriptor("UVERBS_ATTR_CREATE_QP_EVENT_FD", 12).optional(),
        Attr::output("UVERBS_ATTR_CREATE_QP_RESP_CAP", 13, QP_CAP),
        Attr::out_number("UVERBS_ATTR_CREATE_QP_RESP_QP_NUM", 14, 4),
        UHW_IN,
        UHW_OUT,
    ],
);

pub const SRQ_CREATE: Method = Method::new(
    "UVERBS_METHOD_SRQ_CREATE",
    SRQ,
    0,
    Conduct::creates(SRQ).verb(Verb::CreateSrq),
    &[
        Attr::new_handle("UVERBS_ATTR_CREATE_SRQ_HANDLE", 0),
        Attr::handle("UVERBS_ATTR_CREATE_SRQ_PD_HANDLE", 1),
        Attr::handle("UVERBS_ATTR_CREATE_SRQ_XRCD_HANDLE", 2).optional(),
        Attr::handle("UVERBS_ATTR_CREATE_SRQ_CQ_HANDLE", 3).optional(),
        Attr::number("UVERBS_ATTR_CREATE_SRQ_USER_HANDLE", 4, 8).is(Role::Bits),
        Attr::number("UVERBS_ATTR_CREATE_SRQ_MAX_WR", 5, 4),
        Attr::number("UVERBS_ATTR_CREATE_SRQ_MAX_SGE", 6, 4),
        Attr::number("UVERBS_ATTR_CREATE_SRQ_LIMIT", 7, 4),
        Attr::number("UVERBS_ATTR_CREATE_SRQ_MAX_NUM_TAGS", 8, 4).optional(),
        Attr::number("UVERBS_ATTR_CREATE_SRQ_TYPE", 9, 8),
        Attr::descriptor("UVERBS_ATTR_CREATE_SRQ_EVENT_FD", 10).optional(),
        Attr::out_number("UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR", 11, 4),
        Attr::out_number("UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE", 12, 4),
        Attr::out_number("UVERBS_ATTR_CREATE_SRQ_RESP_SRQ_NUM", 13, 4).optional(),
        UHW_IN,
        UHW_OUT,
    ],
);

pub const WQ_CREATE: Method = Method::new(
    "UVERBS_METHOD_WQ_CREATE",
    WQ,
    0,
    Conduct::creates(WQ).verb(Verb::CreateWq),
    &[
        Attr::new_handle("UVERBS_ATTR_CREATE_WQ_HANDLE", 0),
        Attr::handle("UVERBS_ATTR_CREATE_WQ_PD_HANDLE", 1),
        Attr::handle("UVERBS_ATTR_CREATE_WQ_CQ_HANDLE", 2),
        Attr::number("UVERBS_ATTR_CREATE_WQ_USER_HANDLE", 3, 8).is(Role::Bits),
        Attr::number("UVERBS_ATTR_CREATE_WQ_TYPE", 4, 8),
        Attr::descriptor("UVERBS_ATTR_CREATE_WQ_EVENT_FD", 5).optional(),
        Attr::number("UVERBS_ATTR_CREATE_WQ_MAX_WR", 6, 4),
        Attr::number("UVERBS_ATTR_CREATE_WQ_MAX_SGE", 7, 4),
        Attr::flags("UVERBS_ATTR_CREATE_WQ_FLAGS", 8),
        Attr::out_number("UVERBS_ATTR_CREATE_WQ_RESP_MAX_WR", 9, 4),
        Attr::out_number("UVERBS_ATTR_CREATE_WQ_RESP_MAX_SGE", 10, 4),
        Attr::out_number("UVERBS_ATTR_CREATE_WQ_RESP_WQ_NUM", 11, 4).optional(),
        UHW_IN,
        UHW_OUT,
    ],
);

pub const DM_MR_REG: Method = Method::new(
    "UVERBS_METHOD_DM_MR_REG",
    MR,
    0,
    Conduct::creates(MR).needs(Feature::DeviceMemory),
    &[
        Attr::new_handle("UVERBS_ATTR_REG_DM_MR_HANDLE", 0),
        Attr::number("UVERBS_ATTR_REG_DM_MR_OFFSET", 1, 8),
        Attr::number("UVERBS_ATTR_REG_DM_MR_LENGTH", 2, 8).is(Role::RegionLength),
        Attr::handle("UVERBS_ATTR_REG_DM_MR_PD_HANDLE", 3),
        Attr::flags("UVERBS_ATTR_REG_DM_MR_ACCESS_FLAGS", 4)
            .is(Role::RegionAccess)
            .ruled(rules::ACCESS)
            .optional(),
        Attr::handle("UVERBS_ATTR_REG_DM_MR_DM_HANDLE", 5),
        Attr::out_number("UVERBS_ATTR_REG_DM_MR_RESP_LKEY", 6, 4),
        Attr::out_number("UVERBS_ATTR_REG_DM_MR_RESP_RKEY", 7, 4),
    ],
);

/// Its addresses resolve in the address space that the region saved, so the worker can make the call.
const ADVISE_MR: Method = Method::new(
    "UVERBS_METHOD_ADVISE_MR",
    MR,
    2,
    Conduct::WORKER.needs(Feature::OnDemandPaging),
    &[
        Attr::handle("UVERBS_ATTR_ADVISE_MR_PD_HANDLE", 0),
        Attr::number("UVERBS_ATTR_ADVISE_MR_ADVICE", 1, 8),
        Attr::flags("UVERBS_ATTR_ADVISE_MR_FLAGS", 2),
        Attr::input(
            "UVERBS_ATTR_ADVISE_MR_SGE_LIST",
            3,
            Payload::bytes(16, MAX_LEN),
        ),
    ],
);

pub const QUERY_MR: Method = Method::new(
    "UVERBS_METHOD_QUERY_MR",
    MR,
    3,
    Conduct::WORKER,
    &[
        Attr::handle("UVERBS_ATTR_QUERY_MR_HANDLE", 0),
        Attr::out_number("UVERBS_ATTR_QUERY_MR_RESP_LKEY", 1, 4),
        Attr::out_number("UVERBS_ATTR_QUERY_MR_RESP_RKEY", 2, 4),
        Attr::out_number("UVERBS_ATTR_QUERY_MR_RESP_LENGTH", 3, 8).is(Role::RegionLength),
        Attr::out_number("UVERBS_ATTR_QUERY_MR_RESP_IOVA", 4, 8)
            .is(Role::RegionIova)
            .optional(),
    ],
);

pub const REG_DMABUF_MR: Method = Method::new(
    "UVERBS_METHOD_REG_DMABUF_MR",
    MR,
    4,
    Conduct::creates(MR).needs(Feature::DmaBuf),
    &[
        Attr::new_handle("UVERBS_ATTR_REG_DMABUF_MR_HANDLE", 0),
        Attr::handle("UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE", 1),
        Attr::number("UVERBS_ATTR_REG_DMABUF_MR_OFFSET", 2, 8),
        Attr::number("UVERBS_ATTR_REG_DMABUF_MR_LENGTH", 3, 8).is(Role::RegionLength),
        Attr::number("UVERBS_ATTR_REG_DMABUF_MR_IOVA", 4, 8).is(Role::RegionIova),
        Attr::number("UVERBS_ATTR_REG_DMABUF_MR_FD", 5, 4).is(Role::Descriptor),
        Attr::flags("UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS", 6)
            .is(Role::RegionAccess)
            .ruled(rules::ACCESS)
            .optional(),
        Attr::out_number("UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY", 7, 4),
        Attr::out_number("UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY", 8, 4),
    ],
);

pub const DM_ALLOC: Method = Method::new(
    "UVERBS_METHOD_DM_ALLOC",
    DM,
    0,
    Conduct::creates(DM).needs(Feature::DeviceMemory),
    &[
        Attr::new_handle("UVERBS_ATTR_ALLOC_DM_HANDLE", 0),
        Attr::number("UVERBS_ATTR_ALLOC_DM_LENGTH", 1, 8),
        Attr::number("UVERBS_ATTR_ALLOC_DM_ALIGNMENT", 2, 4),
    ],
);

pub const CORE: &[Method] = &[
    INVOKE_WRITE,
    INFO_HANDLES,
    QUERY_PORT,
    GET_CONTEXT,
    QUERY_CONTEXT,
    QUERY_GID_TABLE,
    QUERY_GID_ENTRY,
    CQ_CREATE,
    QP_CREATE,
    SRQ_CREATE,
    WQ_CREATE,
    DM_MR_REG,
    ADVISE_MR,
    QUERY_MR,
    REG_DMABUF_MR,
    DM_ALLOC,
    Method::new(
        "UVERBS_METHOD_COUNTERS_CREATE",
        COUNTERS,
        0,
        Conduct::creates(COUNTERS),
        &[Attr::new_handle("UVERBS_ATTR_CREATE_COUNTERS_HANDLE", 0)],
    ),
    Method::new(
        "UVERBS_METHOD_COUNTERS_READ",
        COUNTERS,
        2,
        Conduct::WORKER,
        &[
            Attr::handle("UVERBS_ATTR_READ_COUNTERS_HANDLE", 0),
            Attr::out_buffer("UVERBS_ATTR_READ_COUNTERS_BUFF", 1, 0),
            Attr::flags("UVERBS_ATTR_READ_COUNTERS_FLAGS", 2).optional(),
        ],
    ),
    Method::new(
        "UVERBS_METHOD_ASYNC_EVENT_ALLOC",
        ASYNC_EVENT,
        0,
        Conduct::WORKER,
        &[Attr::new_descriptor(
            "UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE",
            0,
        )],
    ),
    destroy!(
        "UVERBS_METHOD_PD_DESTROY",
        PD,
        0,
        "UVERBS_ATTR_DESTROY_PD_HANDLE"
    ),
    destroy!(
        "UVERBS_METHOD_CQ_DESTROY",
        CQ,
        1,
        "UVERBS_ATTR_DESTROY_CQ_HANDLE",
        Attr::out_number("UVERBS_ATTR_DESTROY_CQ_RESP", 1, 8)
    ),
    destroy!(
        "UVERBS_METHOD_QP_DESTROY",
        QP,
        1,
        "UVERBS_ATTR_DESTROY_QP_HANDLE",
        Attr::out_number("UVERBS_ATTR_DESTROY_QP_RESP", 1, 4)
    ),
    destroy!(
        "UVERBS_METHOD_SRQ_DESTROY",
        SRQ,
        1,
        "UVERBS_ATTR_DESTROY_SRQ_HANDLE",
        Attr::out_number("UVERBS_ATTR_DESTROY_SRQ_RESP", 1, 4)
    ),
    destroy!(
        "UVERBS_METHOD_WQ_DESTROY",
        WQ,
        1,
        "UVERBS_ATTR_DESTROY_WQ_HANDLE",
        Attr::out_number("UVERBS_ATTR_DESTROY_WQ_RESP", 1, 4)
    ),
    destroy!(
        "UVERBS_METHOD_AH_DESTROY",
        AH,
        0,
        "UVERBS_ATTR_DESTROY_AH_HANDLE"
    ),
    destroy!(
        "UVERBS_METHOD_MR_DESTROY",
        MR,
        1,
        "UVERBS_ATTR_DESTROY_MR_HANDLE"
    ),
    destroy!(
        "UVERBS_METHOD_MW_DESTROY",
        MW,
        0,
        "UVERBS_ATTR_DESTROY_MW_HANDLE"
    ),
    destroy!(
        "UVERBS_METHOD_FLOW_DESTROY",
        FLOW,
        0,
        "UVERBS_ATTR_DESTROY_FLOW_HANDLE"
    ),
    destroy!(
        "UVERBS_METHOD_XRCD_DESTROY",
        XRCD,
        0,
        "UVERBS_ATTR_DESTROY_XRCD_HANDLE"
    ),
    destroy!(
        "UVERBS_METHOD_RWQ_IND_TBL_DESTROY",
        RWQ_IND_TBL,
        0,
        "UVERBS_ATTR_DESTROY_RWQ_IND_TBL_HANDLE"
    ),
    destroy!(
        "UVERBS_METHOD_FLOW_ACTION_DESTROY",
        FLOW_ACTION,
        1,
        "UVERBS_ATTR_DESTROY_FLOW_ACTION_HANDLE"
    ),
    destroy!("UVERBS_METHOD_DM_FREE", DM, 1, "UVERBS_ATTR_FREE_DM_HANDLE"),
    destroy!(
        "UVERBS_METHOD_COUNTERS_DESTROY",
        COUNTERS,
        1,
        "UVERBS_ATTR_DESTROY_COUNTERS_HANDLE"
    ),
];
