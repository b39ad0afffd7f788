//! The legacy commands that have only the 8-byte header. If one has a response, the first 8 bytes
//! of its request point to it.
//!
//! Each entry gives the kernel's name and number, the `Routing` (what it needs, and what it counts
//! against the sandbox's limits), and the request's struct and size. A field is its C name, offset
//! and size; a handle has 4 bytes, and gives only its offset. `subject` is the handle of the object
//! acted on, and `Role::Bits` only makes a trace show hexadecimal.

use crate::policy::Resource;
use crate::schema::objects::*;
use crate::schema::{
    CallerNeeds, Effect, Field, Payload, Role, Routing, Rule, Then, Verb, When, WriteCommand, rules,
};

/// The fields of `ib_uverbs_query_device_resp` that are lowered to the policy's limits, under the
/// given prefix.
macro_rules! device_maxima {
    ($prefix:literal) => {
        &[
            Field::new(concat!($prefix, "max_mr_size"), 24, 8)
                .is(Role::Maximum(Resource::PinnedBytes)),
            Field::new(concat!($prefix, "max_qp"), 52, 4).is(Role::Maximum(Resource::Qps)),
            Field::new(concat!($prefix, "max_cq"), 72, 4).is(Role::Maximum(Resource::Cqs)),
            Field::new(concat!($prefix, "max_mr"), 80, 4).is(Role::Maximum(Resource::Mrs)),
            Field::new(concat!($prefix, "max_pd"), 84, 4).is(Role::Maximum(Resource::Pds)),
            Field::new(concat!($prefix, "max_ah"), 144, 4).is(Role::Maximum(Resource::Ahs)),
            Field::new(concat!($prefix, "max_srq"), 156, 4).is(Role::Maximum(Resource::Srqs)),
        ]
    };
}

/// The fields of `ib_uverbs_modify_qp`, under the given prefix.
macro_rules! qp_changes {
    ($prefix:literal) => {
        &[
            Field::new(concat!($prefix, "qp_handle"), 64, 4),
            Field::new(concat!($prefix, "attr_mask"), 68, 4).is(Role::Bits),
            Field::new(concat!($prefix, "qp_state"), 96, 1),
            Field::new(concat!($prefix, "dest_qp_num"), 84, 4),
            Field::new(concat!($prefix, "dest.sgid_index"), 24, 1),
            Field::new(concat!($prefix, "qkey"), 72, 4)
                .is(Role::Bits)
                .with_rules(CONTROLLED_QKEY),
        ]
    };
}

/// The rule for a controlled Q_Key, one with the top bit set, for which the kernel asks for
/// `CAP_NET_RAW`.
const CONTROLLED_QKEY: &[Rule] = &[Rule {
    when: When::AnyBit(1 << 31),
    then: Then::NeedsCaller(CallerNeeds::CAPABILITIES),
}];

pub(super) const EX_DEVICE_MAXIMA: &[Field] = device_maxima!("base.");
pub(super) const EX_QP_CHANGES: &[Field] = qp_changes!("base.");

const QP_CREATED: Payload = Payload::of("ib_uverbs_create_qp_resp", 32)
    .with(&[Field::new_handle("qp_handle", 0), Field::new("qpn", 4, 4)]);

const SRQ_CREATED: Payload = Payload::of("ib_uverbs_create_srq_resp", 16).with(&[
    Field::new_handle("srq_handle", 0),
    Field::new("max_wr", 4, 4),
]);

const MULTICAST_GROUP: &[Field] = &[Field::new("qp_handle", 16, 4), Field::new("mlid", 20, 2)];

/// The plain commands that every driver has.
pub(super) const ALL: &[WriteCommand] = &[
    WriteCommand::new(
        "IB_USER_VERBS_CMD_GET_CONTEXT",
        0,
        Routing::GET_CONTEXT,
        Payload::of("ib_uverbs_get_context", 8),
    )
    .responds(Payload::of("ib_uverbs_get_context_resp", 8).with(&[
        Field::new("async_fd", 0, 4).is(Role::NewDescriptor),
        Field::new("num_comp_vectors", 4, 4),
    ]))
    .and_driver_data(),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_QUERY_DEVICE",
        1,
        Routing::DEFAULT,
        Payload::of("ib_uverbs_query_device", 8),
    )
    .responds(Payload::of("ib_uverbs_query_device_resp", 176).with(device_maxima!(""))),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_QUERY_PORT",
        2,
        Routing::DEFAULT,
        Payload::of("ib_uverbs_query_port", 16).with(&[Field::new("port_num", 8, 1)]),
    )
    .responds(Payload::of("ib_uverbs_query_port_resp", 40).with(&[Field::new("state", 26, 1)])),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_ALLOC_PD",
        3,
        Routing::creates(PD).verb(Verb::AllocPd),
        Payload::of("ib_uverbs_alloc_pd", 8),
    )
    .responds(Payload::of("ib_uverbs_alloc_pd_resp", 4).with(&[Field::new_handle("pd_handle", 0)]))
    .and_driver_data(),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_DEALLOC_PD",
        4,
        Routing::destroys(PD),
        Payload::of("ib_uverbs_dealloc_pd", 4).with(&[Field::subject("pd_handle", 0)]),
    ),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_CREATE_AH",
        5,
        Routing::creates(AH).verb(Verb::CreateAh),
        Payload::of("ib_uverbs_create_ah", 56).with(&[
            Field::new("pd_handle", 16, 4),
            Field::new("attr.grh.sgid_index", 44, 1),
            Field::new("attr.dlid", 48, 2),
            Field::new("attr.is_global", 53, 1),
            Field::new("attr.port_num", 54, 1),
        ]),
    )
    .responds(Payload::of("ib_uverbs_create_ah_resp", 4).with(&[Field::new_handle("ah_handle", 0)]))
    .and_driver_data(),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_DESTROY_AH",
        8,
        Routing::destroys(AH),
        Payload::of("ib_uverbs_destroy_ah", 4).with(&[Field::subject("ah_handle", 0)]),
    ),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_REG_MR",
        9,
        Routing::creates(MR).verb(Verb::RegMr),
        Payload::of("ib_uverbs_reg_mr", 40).with(&[
            Field::new("start", 8, 8).is(Role::RegionStart),
            Field::new("length", 16, 8).is(Role::RegionLength),
            Field::new("hca_va", 24, 8).is(Role::RegionIova),
            Field::new("pd_handle", 32, 4),
            Field::new("access_flags", 36, 4)
                .is(Role::RegionAccess)
                .with_rules(rules::ACCESS),
        ]),
    )
    .responds(Payload::of("ib_uverbs_reg_mr_resp", 12).with(&[
        Field::new_handle("mr_handle", 0),
        Field::new("lkey", 4, 4).is(Role::Bits),
        Field::new("rkey", 8, 4).is(Role::Bits),
    ]))
    .and_driver_data(),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_REREG_MR",
        11,
        Routing {
            effect: Effect::Reregisters,
            ..Routing::DEFAULT
                .verb(Verb::ReregMr)
                .needs_caller(CallerNeeds::PINNING.union(CallerNeeds::RDMA_CGROUP))
        },
        Payload::of("ib_uverbs_rereg_mr", 48).with(&[
            Field::subject("mr_handle", 8),
            // The three bits change the region's memory, its protection domain and its access.
            Field::new("flags", 12, 4)
                .is(Role::RegionChanges)
                .with_rules(&[Rule::only_bits(0b111)]),
            Field::new("start", 16, 8).is(Role::RegionStart),
            Field::new("length", 24, 8).is(Role::RegionLength),
            Field::new("hca_va", 32, 8).is(Role::RegionIova),
            Field::new("pd_handle", 40, 4),
            Field::new("access_flags", 44, 4)
                .is(Role::RegionAccess)
                .with_rules(rules::ACCESS),
        ]),
    )
    .responds(Payload::of("ib_uverbs_rereg_mr_resp", 8))
    .and_driver_data(),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_DEREG_MR",
        13,
        Routing::destroys(MR),
        Payload::of("ib_uverbs_dereg_mr", 4).with(&[Field::subject("mr_handle", 0)]),
    ),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_ALLOC_MW",
        14,
        Routing::creates(MW).verb(Verb::AllocMw),
        Payload::of("ib_uverbs_alloc_mw", 16)
            .with(&[Field::new("pd_handle", 8, 4), Field::new("mw_type", 12, 1)]),
    )
    .responds(Payload::of("ib_uverbs_alloc_mw_resp", 8).with(&[Field::new_handle("mw_handle", 0)]))
    .and_driver_data(),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_DEALLOC_MW",
        16,
        Routing::destroys(MW),
        Payload::of("ib_uverbs_dealloc_mw", 4).with(&[Field::subject("mw_handle", 0)]),
    ),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL",
        17,
        Routing::DEFAULT,
        Payload::of("ib_uverbs_create_comp_channel", 8),
    )
    .responds(
        Payload::of("ib_uverbs_create_comp_channel_resp", 4)
            .with(&[Field::new("fd", 0, 4).is(Role::NewDescriptor)]),
    ),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_CREATE_CQ",
        18,
        Routing::creates(CQ).verb(Verb::CreateCq),
        Payload::of("ib_uverbs_create_cq", 32).with(&[
            Field::new("cqe", 16, 4).is(Role::Entries),
            Field::new("comp_channel", 24, 4).is(Role::Descriptor),
        ]),
    )
    .responds(Payload::of("ib_uverbs_create_cq_resp", 8).with(&[Field::new_handle("cq_handle", 0)]))
    .and_driver_data(),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_RESIZE_CQ",
        19,
        Routing {
            effect: Effect::Resizes(CQ),
            ..Routing::DEFAULT.verb(Verb::ResizeCq)
        },
        Payload::of("ib_uverbs_resize_cq", 16).with(&[
            Field::subject("cq_handle", 8),
            Field::new("cqe", 12, 4).is(Role::Entries),
        ]),
    )
    .responds(Payload::of("ib_uverbs_resize_cq_resp", 8).with(&[Field::new("cqe", 0, 4)]))
    .and_driver_data(),
    // The response to destroying a queue says how many events the queue had.
    WriteCommand::new(
        "IB_USER_VERBS_CMD_DESTROY_CQ",
        20,
        Routing::destroys(CQ),
        Payload::of("ib_uverbs_destroy_cq", 16).with(&[Field::subject("cq_handle", 8)]),
    )
    .responds(Payload::of("ib_uverbs_destroy_cq_resp", 8)),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_CREATE_QP",
        24,
        Routing::creates(QP)
            .verb(Verb::CreateQp)
            .needs_capabilities(),
        Payload::of("ib_uverbs_create_qp", 56).with(&[
            Field::new("pd_handle", 16, 4),
            Field::new("max_send_wr", 32, 4).is(Role::SendEntries),
            Field::new("max_recv_wr", 36, 4).is(Role::Entries),
            Field::new("qp_type", 53, 1).with_rules(rules::QP_TYPE),
        ]),
    )
    .responds(QP_CREATED)
    .and_driver_data(),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_QUERY_QP",
        25,
        Routing::DEFAULT,
        Payload::of("ib_uverbs_query_qp", 16).with(&[
            Field::new("qp_handle", 8, 4),
            Field::new("attr_mask", 12, 4).is(Role::Bits),
        ]),
    )
    .responds(Payload::of("ib_uverbs_query_qp_resp", 128).with(&[
        Field::new("qp_state", 108, 1),
        Field::new("port_num", 116, 1),
    ])),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_MODIFY_QP",
        26,
        Routing::DEFAULT.verb(Verb::ModifyQp),
        Payload::of("ib_uverbs_modify_qp", 112).with(qp_changes!("")),
    ),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_DESTROY_QP",
        27,
        Routing::destroys(QP),
        Payload::of("ib_uverbs_destroy_qp", 16).with(&[Field::subject("qp_handle", 8)]),
    )
    .responds(Payload::of("ib_uverbs_destroy_qp_resp", 4)),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_ATTACH_MCAST",
        30,
        Routing::DEFAULT,
        Payload::of("ib_uverbs_attach_mcast", 24).with(MULTICAST_GROUP),
    ),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_DETACH_MCAST",
        31,
        Routing::DEFAULT,
        Payload::of("ib_uverbs_detach_mcast", 24).with(MULTICAST_GROUP),
    ),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_CREATE_SRQ",
        32,
        Routing::creates(SRQ).verb(Verb::CreateSrq),
        Payload::of("ib_uverbs_create_srq", 32).with(&[
            Field::new("pd_handle", 16, 4),
            Field::new("max_wr", 20, 4).is(Role::Entries),
            Field::new("max_sge", 24, 4).is(Role::Sges),
        ]),
    )
    .responds(SRQ_CREATED)
    .and_driver_data(),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_MODIFY_SRQ",
        33,
        Routing::DEFAULT.verb(Verb::ModifySrq),
        Payload::of("ib_uverbs_modify_srq", 16).with(&[
            Field::new("srq_handle", 0, 4),
            Field::new("attr_mask", 4, 4).is(Role::Bits),
            Field::new("max_wr", 8, 4),
            Field::new("srq_limit", 12, 4),
        ]),
    )
    .and_driver_data(),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_QUERY_SRQ",
        34,
        Routing::DEFAULT,
        Payload::of("ib_uverbs_query_srq", 16).with(&[Field::new("srq_handle", 8, 4)]),
    )
    .responds(Payload::of("ib_uverbs_query_srq_resp", 16)),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_DESTROY_SRQ",
        35,
        Routing::destroys(SRQ),
        Payload::of("ib_uverbs_destroy_srq", 16).with(&[Field::subject("srq_handle", 8)]),
    )
    .responds(Payload::of("ib_uverbs_destroy_srq_resp", 4)),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_OPEN_XRCD",
        37,
        Routing::creates(XRCD),
        Payload::of("ib_uverbs_open_xrcd", 16).with(&[
            Field::new("fd", 8, 4).is(Role::Descriptor),
            Field::new("oflags", 12, 4).is(Role::Bits),
        ]),
    )
    .responds(
        Payload::of("ib_uverbs_open_xrcd_resp", 4).with(&[Field::new_handle("xrcd_handle", 0)]),
    )
    .and_driver_data(),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_CLOSE_XRCD",
        38,
        Routing::destroys(XRCD),
        Payload::of("ib_uverbs_close_xrcd", 4).with(&[Field::subject("xrcd_handle", 0)]),
    ),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_CREATE_XSRQ",
        39,
        Routing::creates(SRQ).verb(Verb::CreateSrq),
        Payload::of("ib_uverbs_create_xsrq", 48).with(&[
            Field::new("srq_type", 16, 4),
            Field::new("pd_handle", 20, 4),
            Field::new("max_wr", 24, 4).is(Role::Entries),
            Field::new("max_sge", 28, 4).is(Role::Sges),
        ]),
    )
    .responds(SRQ_CREATED)
    .and_driver_data(),
    WriteCommand::new(
        "IB_USER_VERBS_CMD_OPEN_QP",
        40,
        Routing::creates(QP),
        Payload::of("ib_uverbs_open_qp", 32).with(&[
            Field::new("qpn", 20, 4),
            Field::new("qp_type", 24, 1).with_rules(rules::QP_TYPE),
        ]),
    )
    .responds(QP_CREATED)
    .and_driver_data(),
];
