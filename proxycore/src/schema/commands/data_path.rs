//! Commands that only drivers without a mapped doorbell switch on.

use crate::policy::Features;
use crate::schema::{CORE_IN, CORE_OUT, Command, Field, Payload, Routing};
use crate::{Call, Errno, Failure};

const WANTED_COMPLETIONS: Field = Field::new("ne", 12, 4);
const WR_COUNT: Field = Field::new("wr_count", 12, 4);
const SGE_COUNT: Field = Field::new("sge_count", 16, 4);
const WQE_SIZE: Field = Field::new("wqe_size", 20, 4);

const TO_QP: &[Field] = &[Field::new("qp_handle", 8, 4), WR_COUNT, SGE_COUNT, WQE_SIZE];
const TO_SRQ: &[Field] = &[
    Field::new("srq_handle", 8, 4),
    WR_COUNT,
    SGE_COUNT,
    WQE_SIZE,
];

pub const POLL_CQ: Command = Command::new(
    "IB_USER_VERBS_CMD_POLL_CQ",
    21,
    Routing::WORKER.checked(completions_fit),
    Payload::of("ib_uverbs_poll_cq", 16).with(&[Field::new("cq_handle", 8, 4), WANTED_COMPLETIONS]),
)
.answers(Payload::of("ib_uverbs_poll_cq_resp", 8).with(&[Field::new("count", 0, 4)]));

pub const REQ_NOTIFY_CQ: Command = Command::new(
    "IB_USER_VERBS_CMD_REQ_NOTIFY_CQ",
    23,
    Routing::WORKER,
    Payload::of("ib_uverbs_req_notify_cq", 8).with(&[
        Field::new("cq_handle", 0, 4),
        Field::new("solicited_only", 4, 4),
    ]),
);

/// With no work request in it, this is a soft device's doorbell.
pub const POST_SEND: Command = post(
    "IB_USER_VERBS_CMD_POST_SEND",
    28,
    "ib_uverbs_post_send",
    TO_QP,
)
.answers(Payload::of("ib_uverbs_post_send_resp", 4));

pub const POST_RECV: Command = post(
    "IB_USER_VERBS_CMD_POST_RECV",
    29,
    "ib_uverbs_post_recv",
    TO_QP,
)
.answers(Payload::of("ib_uverbs_post_recv_resp", 4));

pub const POST_SRQ_RECV: Command = post(
    "IB_USER_VERBS_CMD_POST_SRQ_RECV",
    36,
    "ib_uverbs_post_srq_recv",
    TO_SRQ,
)
.answers(Payload::of("ib_uverbs_post_srq_recv_resp", 4));

const fn post(
    name: &'static str,
    number: u32,
    request: &'static str,
    fields: &'static [Field],
) -> Command {
    Command::new(
        name,
        number,
        Routing::WORKER.checked(requests_fit),
        Payload::of(request, 24).and_array().with(fields),
    )
}

/// The kernel writes as many completions as were asked for, whatever the buffer's length.
fn completions_fit(call: &Call, _: &Features) -> Result<(), Failure> {
    const HEADER: u64 = 8;
    const COMPLETION: u64 = 48;
    let wanted = WANTED_COMPLETIONS.read(call.bytes(&CORE_IN));
    let room = call.bytes(&CORE_OUT).len() as u64;
    if HEADER + wanted * COMPLETION > room {
        return Err(Failure::refused(
            Errno::ENOSPC,
            format!("{wanted} completions do not fit in {room} bytes"),
        ));
    }
    Ok(())
}

/// The kernel multiplies these counts in 32 bits, and allocates `wqe_size` bytes before it reads any.
fn requests_fit(call: &Call, _: &Features) -> Result<(), Failure> {
    const HEADER: u128 = 24;
    const SGE: u128 = 16;
    const LARGEST_WQE: u128 = 4096;
    let request = call.bytes(&CORE_IN);
    let [requests, sges, size] =
        [WR_COUNT, SGE_COUNT, WQE_SIZE].map(|field| u128::from(field.read(request)));
    if size > LARGEST_WQE || HEADER + requests * size + sges * SGE > request.len() as u128 {
        let reason =
            format!("{requests} work requests of {size} bytes and {sges} SGEs overrun the command");
        return Err(Failure::refused(Errno::ENOSPC, reason));
    }
    Ok(())
}
