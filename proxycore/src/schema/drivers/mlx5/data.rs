//! mlx5's own request and response for each verb. Queues and doorbell records are the caller's
//! memory, and are pinned.
//!
//! A payload is a C struct and its size: `Payload::of` needs at least that many bytes, unless
//! `at_least` names fewer, and `up_to` takes any shorter length too. A field is its C name, offset
//! and size in bytes. `Role::Bits` only makes a trace show hexadecimal.

use super::buffers::{
    self, BUFFER, CQE_SIZE, DOORBELL, QP_RECEIVE_COUNT, QP_RECEIVE_SHIFT, QP_SEND_COUNT,
    RESIZED_CQE_SIZE, SEND_BUFFER, WQ_COUNT, WQ_SHIFT, has_indirection_table,
};
use crate::policy::{Feature, Features};
use crate::schema::{CallArgs, DriverData, Field, Payload, Role, Rule, UHW_IN, Verb, When};
use crate::{Errno, Failure};

/// `MLX5_IB_ALLOC_UCTX_DEVX`: the context may send commands to the firmware.
const UCTX_DEVX: u64 = 1;

/// The request for a context. libmlx5 asks for DEVX, the right to send firmware commands, with
/// requests of 32, 24 and 16 bytes before it goes without. The flag lies within all three, so with
/// the policy's `devx` feature off all three are refused. If the flag were cleared instead, the
/// library would believe that it has DEVX.
const CONTEXT: Payload = Payload::of("mlx5_ib_alloc_ucontext_req_v2", 32)
    .at_least(8)
    .with(&[
        Field::new("flags", 8, 4).is(Role::Bits).with_rules(&[
            Rule::only_bits(UCTX_DEVX),
            Rule::needs_feature(When::AnyBit(UCTX_DEVX), Feature::Devx),
        ]),
        Field::new("comp_mask", 12, 4).with_rules(&[Rule::only_bits(0)]),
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
    // The driver writes only as much of the response as there is room for.
    DriverData::new(Verb::GetContext, CONTEXT, CONTEXT_RESPONSE.at_least(0)),
    DriverData::response_only(
        Verb::QueryDevice,
        Payload::up_to("mlx5_ib_query_device_resp", 112),
    ),
    DriverData::response_only(
        Verb::AllocPd,
        Payload::of("mlx5_ib_alloc_pd_resp", 4).with(&[Field::new("pdn", 0, 4)]),
    ),
    DriverData::response_only(Verb::CreateAh, Payload::up_to("mlx5_ib_create_ah_resp", 16)),
    DriverData::request_only(Verb::AllocMw, Payload::up_to("mlx5_ib_alloc_mw", 8)),
    DriverData::new(
        Verb::CreateCq,
        Payload::up_to("mlx5_ib_create_cq", 32).with(&[
            BUFFER,
            DOORBELL,
            CQE_SIZE,
            Field::new("flags", 22, 2)
                .is(Role::Bits)
                .with_rules(&[Rule::only_bits(0b111)]),
        ]),
        Payload::of("mlx5_ib_create_cq_resp", 8)
            .at_least(4)
            .with(&[Field::new("cqn", 0, 4)]),
    )
    .pinning(buffers::of_cq),
    DriverData::request_only(
        Verb::ResizeCq,
        Payload::of("mlx5_ib_resize_cq", 16).with(&[BUFFER, RESIZED_CQE_SIZE]),
    )
    .pinning(buffers::of_resized_cq),
    DriverData::new(
        Verb::CreateQp,
        // Any length passes here, since `check_qp` knows which of the two forms applies.
        QP.and_array(),
        Payload::up_to("mlx5_ib_create_qp_resp", 40),
    )
    .checked(check_qp)
    .pinning(buffers::of_qp),
    DriverData::new(
        Verb::ModifyQp,
        Payload::up_to("mlx5_ib_modify_qp", 16).with(&[
            Field::new("comp_mask", 0, 4).with_rules(&[Rule::only_bits(1)]),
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
    DriverData::request_only(Verb::ModifyWq, Payload::up_to("mlx5_ib_modify_wq", 8)),
    DriverData::response_only(
        Verb::CreateIndirectionTable,
        Payload::up_to("mlx5_ib_create_rwq_ind_tbl_resp", 8),
    ),
    // `CreateFlow` is not listed, so its request must be zeros. All that it can hold is a pointer
    // to counter descriptions, which the kernel would follow unchecked.
];

/// Checks the request for a QP, which has two forms. That of an RSS QP, which spreads received
/// packets over an indirection table of queues, is longer and needs the `raw_packet` feature.
/// Neither may have a nonzero byte past its end, and the ordinary one no unknown flag.
fn check_qp(args: CallArgs<'_>, features: &Features) -> Result<(), Failure> {
    const RSS_SIZE: usize = 152;
    const KNOWN_FLAGS: u64 = 0xfff;
    let has_table = has_indirection_table(args);
    let request = args.bytes(&UHW_IN);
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
