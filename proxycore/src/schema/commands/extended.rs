//! The extended legacy commands. These have a second header, which holds the response pointer and
//! the lengths of the driver's parts.
//!
//! Each entry gives the kernel's name and number, the `Routing` (what it needs, and what it counts
//! against the sandbox's limits), and the request's struct and size. A field is its C name, offset
//! and size; a handle has 4 bytes, and gives only its offset. `subject` is the handle of the object
//! acted on, and `Role::Bits` only makes a trace show hexadecimal. `at_least` is the size of an
//! older, shorter form.

use super::plain::{EX_DEVICE_MAXIMA, EX_QP_CHANGES};
use crate::policy::Feature;
use crate::schema::objects::*;
use crate::schema::{Field, Payload, Role, Routing, Rule, Verb, When, WriteCommand, rules};
use abi::verbs::COMMAND_EXTENDED;

/// `IB_QP_CREATE_SOURCE_QPN`: the QP sends under another QP's number.
const QP_CREATE_SOURCE_QPN: u64 = 1 << 10;

/// The `comp_mask` of `CREATE_QP`. Its lowest bit says that the QP has an indirection table.
pub(crate) const QP_CREATE_MASK: Field = Field::new("comp_mask", 48, 4).is(Role::Bits);

const fn extended(
    name: &'static str,
    number: u32,
    routing: Routing,
    request: Payload,
) -> WriteCommand {
    WriteCommand::new(name, number | COMMAND_EXTENDED, routing, request)
}

/// The extended commands that every driver has.
pub(super) const ALL: &[WriteCommand] = &[
    extended(
        "IB_USER_VERBS_EX_CMD_QUERY_DEVICE",
        1,
        Routing::DEFAULT.verb(Verb::QueryDevice),
        Payload::of("ib_uverbs_ex_query_device", 8),
    )
    .responds(
        Payload::of("ib_uverbs_ex_query_device_resp", 304)
            .at_least(184)
            .with(EX_DEVICE_MAXIMA),
    ),
    extended(
        "IB_USER_VERBS_EX_CMD_CREATE_CQ",
        18,
        Routing::creates(CQ).verb(Verb::CreateCq),
        Payload::of("ib_uverbs_ex_create_cq", 32).with(&[
            Field::new("cqe", 8, 4).is(Role::Entries),
            Field::new("comp_channel", 16, 4).is(Role::Descriptor),
            Field::new("flags", 24, 4).is(Role::Bits),
        ]),
    )
    .responds(
        Payload::of("ib_uverbs_ex_create_cq_resp", 16)
            .with(&[Field::new_handle("base.cq_handle", 0)]),
    ),
    extended(
        "IB_USER_VERBS_EX_CMD_CREATE_QP",
        24,
        Routing::creates(QP)
            .verb(Verb::CreateQp)
            .needs_capabilities(),
        Payload::of("ib_uverbs_ex_create_qp", 64)
            .at_least(52)
            .with(&[
                Field::new("pd_handle", 8, 4),
                Field::new("max_send_wr", 24, 4).is(Role::SendEntries),
                Field::new("max_recv_wr", 28, 4).is(Role::Entries),
                Field::new("qp_type", 45, 1).with_rules(rules::QP_TYPE),
                QP_CREATE_MASK,
                Field::new("create_flags", 52, 4)
                    .is(Role::Bits)
                    .with_rules(&[Rule::needs_feature(
                        When::AnyBit(QP_CREATE_SOURCE_QPN),
                        Feature::RawPacket,
                    )]),
            ]),
    )
    .responds(Payload::of("ib_uverbs_ex_create_qp_resp", 40).with(&[
        Field::new_handle("base.qp_handle", 0),
        Field::new("base.qpn", 4, 4),
    ])),
    extended(
        "IB_USER_VERBS_EX_CMD_MODIFY_QP",
        26,
        Routing::DEFAULT.verb(Verb::ModifyQp),
        Payload::of("ib_uverbs_ex_modify_qp", 120)
            .at_least(112)
            .with(EX_QP_CHANGES),
    )
    .responds(Payload::of("ib_uverbs_ex_modify_qp_resp", 8)),
    // Flow specifications follow the struct. They hold match values and handles, but no pointer.
    extended(
        "IB_USER_VERBS_EX_CMD_CREATE_FLOW",
        50,
        Routing::creates(FLOW)
            .verb(Verb::CreateFlow)
            .needs_capabilities()
            .needs_feature(Feature::FlowSteering),
        Payload::of("ib_uverbs_create_flow", 24).and_array().with(&[
            Field::new("qp_handle", 4, 4),
            Field::new("flow_attr.num_of_specs", 16, 1),
        ]),
    )
    .responds(
        Payload::of("ib_uverbs_create_flow_resp", 8).with(&[Field::new_handle("flow_handle", 4)]),
    ),
    extended(
        "IB_USER_VERBS_EX_CMD_DESTROY_FLOW",
        51,
        Routing::destroys(FLOW),
        Payload::of("ib_uverbs_destroy_flow", 8).with(&[Field::subject("flow_handle", 4)]),
    ),
    extended(
        "IB_USER_VERBS_EX_CMD_CREATE_WQ",
        52,
        Routing::creates(WQ)
            .verb(Verb::CreateWq)
            .needs_capabilities(),
        Payload::of("ib_uverbs_ex_create_wq", 40)
            .at_least(32)
            .with(&[
                Field::new("pd_handle", 16, 4),
                Field::new("cq_handle", 20, 4),
            ]),
    )
    .responds(
        Payload::of("ib_uverbs_ex_create_wq_resp", 24).with(&[Field::new_handle("wq_handle", 8)]),
    ),
    extended(
        "IB_USER_VERBS_EX_CMD_MODIFY_WQ",
        53,
        Routing::DEFAULT.verb(Verb::ModifyWq),
        Payload::of("ib_uverbs_ex_modify_wq", 24)
            .at_least(16)
            .with(&[Field::new("wq_handle", 4, 4), Field::new("wq_state", 8, 4)]),
    ),
    extended(
        "IB_USER_VERBS_EX_CMD_DESTROY_WQ",
        54,
        Routing::destroys(WQ),
        Payload::of("ib_uverbs_ex_destroy_wq", 8).with(&[Field::subject("wq_handle", 4)]),
    )
    .responds(Payload::of("ib_uverbs_ex_destroy_wq_resp", 16)),
    // The handles of the work queues follow the struct.
    extended(
        "IB_USER_VERBS_EX_CMD_CREATE_RWQ_IND_TBL",
        55,
        Routing::creates(RWQ_IND_TBL).verb(Verb::CreateIndirectionTable),
        Payload::of("ib_uverbs_ex_create_rwq_ind_table", 8)
            .and_array()
            .with(&[Field::new("log_ind_tbl_size", 4, 4)]),
    )
    .responds(
        Payload::of("ib_uverbs_ex_create_rwq_ind_table_resp", 16)
            .with(&[Field::new_handle("ind_tbl_handle", 8)]),
    ),
    extended(
        "IB_USER_VERBS_EX_CMD_DESTROY_RWQ_IND_TBL",
        56,
        Routing::destroys(RWQ_IND_TBL),
        Payload::of("ib_uverbs_ex_destroy_rwq_ind_table", 8)
            .with(&[Field::subject("ind_tbl_handle", 4)]),
    ),
    extended(
        "IB_USER_VERBS_EX_CMD_MODIFY_CQ",
        57,
        Routing::DEFAULT,
        Payload::of("ib_uverbs_ex_modify_cq", 16).with(&[Field::new("cq_handle", 0, 4)]),
    ),
];
