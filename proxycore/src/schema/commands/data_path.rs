//! The legacy commands of the data path. A driver lists those that its library sends through the
//! kernel, which most hardware never needs.
//!
//! Each entry gives the kernel's name and number, the `Routing` (its needs and checks), and the
//! request's struct and size. A field is its C name, offset and size in bytes.

use crate::policy::Features;
use crate::schema::{CORE_IN, CORE_OUT, CallArgs, Field, Payload, Routing, WriteCommand};
use crate::{Errno, Failure};

const WANTED_COMPLETIONS: Field = Field::new("ne", 12, 4);
const WR_COUNT: Field = Field::new("wr_count", 12, 4);
const SGE_COUNT: Field = Field::new("sge_count", 16, 4);
const WQE_SIZE: Field = Field::new("wqe_size", 20, 4);

/// `IB_USER_VERBS_CMD_POLL_CQ` takes completions from a CQ.
pub(crate) const POLL_CQ: WriteCommand = WriteCommand::new(
    "IB_USER_VERBS_CMD_POLL_CQ",
    21,
    Routing::DEFAULT.checked(completions_fit),
    Payload::of("ib_uverbs_poll_cq", 16).with(&[Field::new("cq_handle", 8, 4), WANTED_COMPLETIONS]),
)
.responds(Payload::of("ib_uverbs_poll_cq_resp", 8).with(&[Field::new("count", 0, 4)]));

/// `IB_USER_VERBS_CMD_REQ_NOTIFY_CQ` asks for an event at the next completion.
pub(crate) const REQ_NOTIFY_CQ: WriteCommand = WriteCommand::new(
    "IB_USER_VERBS_CMD_REQ_NOTIFY_CQ",
    23,
    Routing::DEFAULT,
    Payload::of("ib_uverbs_req_notify_cq", 8).with(&[
        Field::new("cq_handle", 0, 4),
        Field::new("solicited_only", 4, 4),
    ]),
);

/// `IB_USER_VERBS_CMD_POST_SEND` posts work requests to a QP. With none in it, it is the doorbell
/// by which a software device such as rxe learns of new work.
pub const POST_SEND: WriteCommand = WriteCommand::new(
    "IB_USER_VERBS_CMD_POST_SEND",
    28,
    Routing::DEFAULT.checked(requests_fit),
    Payload::of("ib_uverbs_post_send", 24).and_array().with(&[
        Field::new("qp_handle", 8, 4),
        WR_COUNT,
        SGE_COUNT,
        WQE_SIZE,
    ]),
)
.responds(Payload::of("ib_uverbs_post_send_resp", 4));

/// Checks that the response has room for the completions asked for. The kernel would write them
/// all, whatever the buffer's length.
fn completions_fit(args: CallArgs<'_>, _: &Features) -> Result<(), Failure> {
    /// The sizes of `ib_uverbs_poll_cq_resp` and of each `ib_uverbs_wc` after it.
    const HEADER: u64 = 8;
    const COMPLETION: u64 = 48;
    let wanted = WANTED_COMPLETIONS.read(args.bytes(&CORE_IN));
    let room = args.bytes(&CORE_OUT).len() as u64;
    if HEADER + wanted * COMPLETION > room {
        return Err(Failure::refused(
            Errno::ENOSPC,
            format!("{wanted} completions do not fit in {room} bytes"),
        ));
    }
    Ok(())
}

/// Checks that the work requests and SGEs lie within the command. The kernel multiplies their
/// counts in 32 bits, and allocates `wqe_size` bytes before it reads any.
fn requests_fit(args: CallArgs<'_>, _: &Features) -> Result<(), Failure> {
    /// The sizes of `ib_uverbs_post_send` and of each scatter/gather entry (SGE).
    const HEADER: u128 = 24;
    const SGE: u128 = 16;
    const LARGEST_WQE: u128 = 4096;
    let request = args.bytes(&CORE_IN);
    let [requests, sges, size] =
        [WR_COUNT, SGE_COUNT, WQE_SIZE].map(|field| u128::from(field.read(request)));
    if size > LARGEST_WQE || HEADER + requests * size + sges * SGE > request.len() as u128 {
        let reason =
            format!("{requests} work requests of {size} bytes and {sges} SGEs overrun the command");
        return Err(Failure::refused(Errno::ENOSPC, reason));
    }
    Ok(())
}
