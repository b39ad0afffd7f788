//! The driver's part of each verb. Queues and doorbell records are the caller's memory, and are pinned.

use super::buffers;
use crate::policy::{Feature, Features};
use crate::schema::commands::QP_CREATE_MASK;
use crate::schema::methods::QP_INDIRECTION_TABLE;
use crate::schema::{CORE_IN, DriverData, Field, Payload, Role, Rule, UHW_IN, Verb, When};
use crate::{Call, Errno, Failure};
use abi::verbs::COMMAND_EXTENDED;

pub(super) const BUFFER: Field = Field::address("buf_addr", 0);
pub(super) const DOORBELL: Field = Field::address("db_addr", 8);
pub(super) const SEND_BUFFER: Field = Field::address("sq_buf_addr", 40);
pub(super) const CQE_SIZE: Field = Field::new("cqe_size", 16, 4);
pub(super) const RESIZED_CQE_SIZE: Field = Field::new("cqe_size", 8, 2);
pub(super) const QP_SEND_COUNT: Field = Field::new("sq_wqe_count", 16, 4);
pub(super) const QP_RECEIVE_COUNT: Field = Field::new("rq_wqe_count", 20, 4);
pub(super) const QP_RECEIVE_SHIFT: Field = Field::new("rq_wqe_shift", 24, 4);
pub(super) const WQ_COUNT: Field = Field::new("rq_wqe_count", 16, 4);
pub(super) const WQ_SHIFT: Field = Field::new("rq_wqe_shift", 20, 4);

const UCTX_DEVX: u64 = 1;

/// libmlx5 asks for DEVX with a request of 32, 24 and 16 bytes before it goes without. The flag lies
/// within all three, so all three are refused. Clearing it instead would leave the library believing.
const CONTEXT: Payload = Payload::of("mlx5_ib_alloc_ucontext_req_v2", 32)
    .at_least(8)
    .with(&[
        Field::new("flags", 8, 4).is(Role::Bits).ruled(&[
            Rule::only_bits(UCTX_DEVX),
            Rule::needs(When::AnyBit(UCTX_DEVX), Feature::Devx),
        ]),
        Field::new("comp_mask", 12, 4).ruled(&[Rule::only_bits(0)]),
        Field::new("lib_caps", 24, 8).is(Role::Bits),
    ]);

pub const CONTEXT_RESPONSE: Payload = Payload::of("mlx5_ib_alloc_ucontext_resp", 72);

const QP: Payload = Payload::up_to("mlx5_ib_create_qp", 56).with(&[
    BUFFER,
    DOORBELL,
    QP_SEND_COUNT,
    QP_RECEIVE_COUNT,
    QP_RECEIVE_SHIFT,
    QP_FLAGS,
    SEND_BUFFER,
    Field::new("ece_options", 48, 4).is(Role::Bits),
]);
const QP_FLAGS: Field = Field::new("flags", 28, 4).is(Role::Bits);

pub const ALL: &[DriverData] = &[
    DriverData::new(Verb::GetContext, CONTEXT, CONTEXT_RESPONSE.at_least(0)),
    DriverData::answer(
        Verb::QueryDevice,
        Payload::up_to("mlx5_ib_query_device_resp", 112),
    ),
    DriverData::answer(
        Verb::AllocPd,
        Payload::of("mlx5_ib_alloc_pd_resp", 4).with(&[Field::new("pdn", 0, 4)]),
    ),
    DriverData::answer(Verb::CreateAh, Payload::up_to("mlx5_ib_create_ah_resp", 16)),
    DriverData::new(
        Verb::AllocMw,
        Payload::up_to("mlx5_ib_alloc_mw", 8),
        Payload::NONE,
    ),
    DriverData::new(
        Verb::CreateCq,
        Payload::up_to("mlx5_ib_create_cq", 32).with(&[
            BUFFER,
            DOORBELL,
            CQE_SIZE,
            Field::new("flags", 22, 2)
                .is(Role::Bits)
                .ruled(&[Rule::only_bits(0b111)]),
        ]),
        Payload::of("mlx5_ib_create_cq_resp", 8)
            .at_least(4)
            .with(&[Field::new("cqn", 0, 4)]),
    )
    .pinning(buffers::of_cq),
    DriverData::new(
        Verb::ResizeCq,
        Payload::of("mlx5_ib_resize_cq", 16).with(&[BUFFER, RESIZED_CQE_SIZE]),
        Payload::NONE,
    )
    .pinning(buffers::of_resized_cq),
    DriverData::new(
        Verb::CreateQp,
        QP.and_array(),
        Payload::up_to("mlx5_ib_create_qp_resp", 40),
    )
    .checked(check_qp)
    .pinning(buffers::of_qp),
    DriverData::new(
        Verb::ModifyQp,
        Payload::up_to("mlx5_ib_modify_qp", 16).with(&[
            Field::new("comp_mask", 0, 4).ruled(&[Rule::only_bits(1)]),
            Field::new("ece_options", 12, 4).is(Role::Bits),
        ]),
        Payload::up_to("mlx5_ib_modify_qp_resp", 16)
            .with(&[Field::new("ece_options", 8, 4).is(Role::Bits)]),
    ),
    DriverData::new(
        Verb::CreateSrq,
        Payload::up_to("mlx5_ib_create_srq", 32).with(&[BUFFER, DOORBELL]),
        Payload::up_to("mlx5_ib_create_srq_resp", 8).with(&[Field::new("srqn", 0, 4)]),
    )
    .pinning(buffers::of_srq),
    DriverData::new(
        Verb::CreateWq,
        Payload::up_to("mlx5_ib_create_wq", 48).with(&[BUFFER, DOORBELL, WQ_COUNT, WQ_SHIFT]),
        Payload::up_to("mlx5_ib_create_wq_resp", 8),
    )
    .pinning(buffers::of_wq),
    DriverData::new(
        Verb::ModifyWq,
        Payload::up_to("mlx5_ib_modify_wq", 8),
        Payload::NONE,
    ),
    DriverData::answer(
        Verb::CreateIndirectionTable,
        Payload::up_to("mlx5_ib_create_rwq_ind_tbl_resp", 8),
    ),
    // `CreateFlow` is not listed: all that its request can hold is a pointer to counter descriptions.
];

/// A QP with an indirection table has another request, `mlx5_ib_create_qp_rss`, which names no memory.
pub(super) fn has_indirection_table(call: &Call) -> bool {
    match call.command {
        Some(command) => {
            command.number & COMMAND_EXTENDED != 0
                && QP_CREATE_MASK.read(call.bytes(&CORE_IN)) & 1 != 0
        }
        None => call.arg(&QP_INDIRECTION_TABLE).is_some(),
    }
}

fn check_qp(call: &Call, features: &Features) -> Result<(), Failure> {
    const RSS_SIZE: usize = 152;
    const KNOWN_FLAGS: u64 = 0xfff;
    let has_table = has_indirection_table(call);
    let request = call.bytes(&UHW_IN);
    if has_table {
        features.require(Feature::RawPacket, Errno::EOPNOTSUPP)?;
    }
    let size = if has_table { RSS_SIZE } else { QP.size };
    let has_tail = request.iter().skip(size).any(|byte| *byte != 0);
    if has_tail || (!has_table && QP_FLAGS.read(request) & !KNOWN_FLAGS != 0) {
        return Err(Failure::refused(
            Errno::EOPNOTSUPP,
            "the driver's request has a field or a flag that the schema does not know",
        ));
    }
    Ok(())
}
