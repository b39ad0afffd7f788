//! The core's ioctl methods that make queues.
//!
//! Each entry gives the kernel's name, the object type, the method's id, the `Routing` (what it
//! needs, and what it counts against the sandbox's limits), and the attributes. An attribute gives
//! its name, its id and any size in bytes. A `buffer` optionally describes memory to pin, and
//! `UHW_IN` and `UHW_OUT` hold the driver's own request and response. `Role::Bits` only makes a
//! trace show hexadecimal.

use crate::schema::objects::*;
use crate::schema::{Attr, Field, Method, Payload, Role, Routing, UHW_IN, UHW_OUT, Verb, rules};

/// Makes a completion queue.
pub(crate) const CQ_CREATE: Method = Method::new(
    "UVERBS_METHOD_CQ_CREATE",
    CQ,
    0,
    Routing::creates(CQ).verb(Verb::CreateCq),
    &[
        Attr::new_handle("UVERBS_ATTR_CREATE_CQ_HANDLE", 0),
        Attr::number("UVERBS_ATTR_CREATE_CQ_CQE", 1, 4).is(Role::Entries),
        Attr::number("UVERBS_ATTR_CREATE_CQ_USER_HANDLE", 2, 8).is(Role::Bits),
        Attr::descriptor("UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL", 3).optional(),
        Attr::number("UVERBS_ATTR_CREATE_CQ_COMP_VECTOR", 4, 4),
        Attr::flags("UVERBS_ATTR_CREATE_CQ_FLAGS", 5).optional(),
        Attr::out_number("UVERBS_ATTR_CREATE_CQ_RESP_CQE", 6, 4),
        Attr::event_file("UVERBS_ATTR_CREATE_CQ_EVENT_FD", 7),
        Attr::number("UVERBS_ATTR_CREATE_CQ_BUFFER_VA", 8, 8)
            .is(Role::Address)
            .optional(),
        Attr::number("UVERBS_ATTR_CREATE_CQ_BUFFER_LENGTH", 9, 8)
            .is(Role::Length)
            .optional(),
        Attr::dma_buf("UVERBS_ATTR_CREATE_CQ_BUFFER_FD", 10),
        Attr::number("UVERBS_ATTR_CREATE_CQ_BUFFER_OFFSET", 11, 8).optional(),
        Attr::buffer("UVERBS_ATTR_CREATE_CQ_BUF_UMEM", 12),
        UHW_IN,
        UHW_OUT,
    ],
);

/// The sizes that a new QP was given.
const QP_CAP: Payload = Payload::of("ib_uverbs_qp_cap", 20).with(&[
    Field::new("max_send_wr", 0, 4),
    Field::new("max_recv_wr", 4, 4),
    Field::new("max_send_sge", 8, 4),
    Field::new("max_recv_sge", 12, 4),
    Field::new("max_inline_data", 16, 4),
]);

/// The sizes that are asked for a new QP, by which a driver sizes its buffers.
const QP_CAP_ASKED: Payload = Payload::of("ib_uverbs_qp_cap", 20).with(&[
    Field::new("max_send_wr", 0, 4).is(Role::SendEntries),
    Field::new("max_recv_wr", 4, 4).is(Role::Entries),
    Field::new("max_send_sge", 8, 4),
    Field::new("max_recv_sge", 12, 4),
    Field::new("max_inline_data", 16, 4),
]);

/// The indirection table of an RSS QP, which spreads received packets over the table's work queues.
pub(crate) const QP_INDIRECTION_TABLE: Attr =
    Attr::handle("UVERBS_ATTR_CREATE_QP_IND_TABLE_HANDLE", 6).optional();

/// Makes a queue pair. The kernel asks for `CAP_NET_RAW` for a raw packet one.
pub const QP_CREATE: Method = Method::new(
    "UVERBS_METHOD_QP_CREATE",
    QP,
    0,
    Routing::creates(QP)
        .verb(Verb::CreateQp)
        .needs_capabilities(),
    &[
        Attr::new_handle("UVERBS_ATTR_CREATE_QP_HANDLE", 0),
        Attr::handle("UVERBS_ATTR_CREATE_QP_XRCD_HANDLE", 1).optional(),
        Attr::handle("UVERBS_ATTR_CREATE_QP_PD_HANDLE", 2).optional(),
        Attr::handle("UVERBS_ATTR_CREATE_QP_SRQ_HANDLE", 3).optional(),
        Attr::handle("UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE", 4).optional(),
        Attr::handle("UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE", 5).optional(),
        QP_INDIRECTION_TABLE,
        Attr::number("UVERBS_ATTR_CREATE_QP_USER_HANDLE", 7, 8).is(Role::Bits),
        Attr::input("UVERBS_ATTR_CREATE_QP_CAP", 8, QP_CAP_ASKED),
        Attr::number("UVERBS_ATTR_CREATE_QP_TYPE", 9, 8).with_rules(rules::QP_TYPE),
        Attr::flags("UVERBS_ATTR_CREATE_QP_FLAGS", 10).optional(),
        // This makes the QP send under another QP's number. Here, unlike in the legacy command, the
        // kernel asks for no capability, so the policy's `raw_packet` feature is the only guard.
        Attr::number("UVERBS_ATTR_CREATE_QP_SOURCE_QPN", 11, 4)
            .optional()
            .with_rules(rules::RAW_PACKET),
        Attr::event_file("UVERBS_ATTR_CREATE_QP_EVENT_FD", 12),
        Attr::output("UVERBS_ATTR_CREATE_QP_RESP_CAP", 13, QP_CAP),
        Attr::out_number("UVERBS_ATTR_CREATE_QP_RESP_QP_NUM", 14, 4),
        Attr::buffer("UVERBS_ATTR_CREATE_QP_BUF_UMEM", 15),
        Attr::buffer("UVERBS_ATTR_CREATE_QP_RQ_BUF_UMEM", 16),
        Attr::buffer("UVERBS_ATTR_CREATE_QP_SQ_BUF_UMEM", 17),
        UHW_IN,
        UHW_OUT,
    ],
);

/// Makes a shared receive queue.
pub(crate) const SRQ_CREATE: Method = Method::new(
    "UVERBS_METHOD_SRQ_CREATE",
    SRQ,
    0,
    Routing::creates(SRQ).verb(Verb::CreateSrq),
    &[
        Attr::new_handle("UVERBS_ATTR_CREATE_SRQ_HANDLE", 0),
        Attr::handle("UVERBS_ATTR_CREATE_SRQ_PD_HANDLE", 1),
        Attr::handle("UVERBS_ATTR_CREATE_SRQ_XRCD_HANDLE", 2).optional(),
        Attr::handle("UVERBS_ATTR_CREATE_SRQ_CQ_HANDLE", 3).optional(),
        Attr::number("UVERBS_ATTR_CREATE_SRQ_USER_HANDLE", 4, 8).is(Role::Bits),
        Attr::number("UVERBS_ATTR_CREATE_SRQ_MAX_WR", 5, 4).is(Role::Entries),
        Attr::number("UVERBS_ATTR_CREATE_SRQ_MAX_SGE", 6, 4).is(Role::Sges),
        Attr::number("UVERBS_ATTR_CREATE_SRQ_LIMIT", 7, 4),
        Attr::number("UVERBS_ATTR_CREATE_SRQ_MAX_NUM_TAGS", 8, 4).optional(),
        Attr::number("UVERBS_ATTR_CREATE_SRQ_TYPE", 9, 8),
        Attr::event_file("UVERBS_ATTR_CREATE_SRQ_EVENT_FD", 10),
        Attr::out_number("UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR", 11, 4),
        Attr::out_number("UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE", 12, 4),
        Attr::out_number("UVERBS_ATTR_CREATE_SRQ_RESP_SRQ_NUM", 13, 4).optional(),
        UHW_IN,
        UHW_OUT,
    ],
);

/// Makes a work queue. mlx5 asks for `CAP_SYS_RAWIO` for one that delays drops.
pub(crate) const WQ_CREATE: Method = Method::new(
    "UVERBS_METHOD_WQ_CREATE",
    WQ,
    0,
    Routing::creates(WQ)
        .verb(Verb::CreateWq)
        .needs_capabilities(),
    &[
        Attr::new_handle("UVERBS_ATTR_CREATE_WQ_HANDLE", 0),
        Attr::handle("UVERBS_ATTR_CREATE_WQ_PD_HANDLE", 1),
        Attr::handle("UVERBS_ATTR_CREATE_WQ_CQ_HANDLE", 2),
        Attr::number("UVERBS_ATTR_CREATE_WQ_USER_HANDLE", 3, 8).is(Role::Bits),
        Attr::number("UVERBS_ATTR_CREATE_WQ_TYPE", 4, 8),
        Attr::event_file("UVERBS_ATTR_CREATE_WQ_EVENT_FD", 5),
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
