//! Works out which buffers mlx5 pins for a queue, from the fields of the driver's request.
//!
//! Sizes are computed as the kernel computes them. One may be too large for a request that no
//! library sends, but is never too small. Each `of_*` function returns addresses and lengths, with
//! the queue's ring first.

use abi::verbs::COMMAND_EXTENDED;

use crate::schema::commands::QP_CREATE_MASK;
use crate::schema::methods::QP_INDIRECTION_TABLE;
use crate::schema::{CORE_IN, CallArgs, Field, Role, UHW_IN, WRITE_CMD};

// The fields of the driver's requests that place and size the buffers, each with its C name, offset
// and size. An address has 8 bytes. `UHW_IN` is the attribute that holds the request.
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

/// The length to count as pinned for a doorbell record, where the library tells the device how far
/// it has got in a queue. The kernel pins only the page that holds its first byte.
const DOORBELL_LEN: u64 = 1;
const SEND_WQE_LEN: u64 = 64;

pub fn of_cq(args: CallArgs<'_>) -> Vec<(u64, u64)> {
    with_doorbell(
        args,
        ring_entries(args).saturating_mul(value(args, CQE_SIZE)),
    )
}

pub fn of_resized_cq(args: CallArgs<'_>) -> Vec<(u64, u64)> {
    let length = ring_entries(args).saturating_mul(value(args, RESIZED_CQE_SIZE));
    vec![(value(args, BUFFER), length)]
}

/// Returns the buffers of a QP. A raw packet QP has its send queue in a buffer of its own, and any
/// other has it after the receive queue, so both places are counted.
pub fn of_qp(args: CallArgs<'_>) -> Vec<(u64, u64)> {
    if has_indirection_table(args) {
        return Vec::new();
    }
    let send = value(args, QP_SEND_COUNT) * SEND_WQE_LEN;
    let receive = shifted(args, QP_RECEIVE_COUNT, QP_RECEIVE_SHIFT);
    let mut buffers = with_doorbell(args, receive.saturating_add(send));
    buffers.push((value(args, SEND_BUFFER), send));
    buffers
}

/// Returns the buffers of an SRQ. An entry is a header and its SGEs, of 16 bytes each, rounded up
/// to a power of two and to at least 32.
pub fn of_srq(args: CallArgs<'_>) -> Vec<(u64, u64)> {
    let segments = 1 + args.value(Role::Sges).unwrap_or(0);
    let entry = (16 * segments).next_power_of_two().max(32);
    with_doorbell(args, ring_entries(args).saturating_mul(entry))
}

pub fn of_wq(args: CallArgs<'_>) -> Vec<(u64, u64)> {
    with_doorbell(args, shifted(args, WQ_COUNT, WQ_SHIFT))
}

/// Whether a new QP has an indirection table. Its request is then `mlx5_ib_create_qp_rss`, which
/// names no memory.
pub(super) fn has_indirection_table(args: CallArgs<'_>) -> bool {
    match args.arg(&WRITE_CMD) {
        Some(number) => {
            number.value() & u64::from(COMMAND_EXTENDED) != 0
                && QP_CREATE_MASK.read(args.bytes(&CORE_IN)) & 1 != 0
        }
        None => args.arg(&QP_INDIRECTION_TABLE).is_some(),
    }
}

/// Reads a field of the driver's request.
fn value(args: CallArgs<'_>, field: Field) -> u64 {
    field.read(args.bytes(&UHW_IN))
}

/// The number of entries in a ring: one more than was asked for, rounded up to a power of two.
fn ring_entries(args: CallArgs<'_>) -> u64 {
    (args.value(Role::Entries).unwrap_or(0) + 1).next_power_of_two()
}

/// The size of a ring whose request gives a count of entries and the log2 of their size. The shift
/// is capped so that it cannot overflow.
fn shifted(args: CallArgs<'_>, count: Field, shift: Field) -> u64 {
    value(args, count) << value(args, shift).min(32)
}

/// Returns the ring, of `length` bytes, and the doorbell record.
fn with_doorbell(args: CallArgs<'_>, length: u64) -> Vec<(u64, u64)> {
    vec![
        (value(args, BUFFER), length),
        (value(args, DOORBELL), DOORBELL_LEN),
    ]
}
