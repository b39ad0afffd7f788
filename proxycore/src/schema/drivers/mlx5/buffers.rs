//! The sizes of the buffers that the driver pins for a queue, computed as the kernel computes them.
//!
//! A size may be too large for a request that no library sends, and is never too small.

use super::data::*;
use crate::Call;
use crate::schema::{Field, Role, UHW_IN};

/// A doorbell record is two counters. The kernel pins the one page that holds its first byte.
const DOORBELL_LEN: u64 = 1;
const SEND_WQE_LEN: u64 = 64;

pub fn of_cq(call: &Call) -> Vec<(u64, u64)> {
    with_doorbell(
        call,
        ring_entries(call).saturating_mul(value(call, CQE_SIZE)),
    )
}

pub fn of_resized_cq(call: &Call) -> Vec<(u64, u64)> {
    let length = ring_entries(call).saturating_mul(value(call, RESIZED_CQE_SIZE));
    vec![(value(call, BUFFER), length)]
}

/// A raw packet QP has its send queue in a buffer of its own. Any other has it after the receive queue.
pub fn of_qp(call: &Call) -> Vec<(u64, u64)> {
    if has_indirection_table(call) {
        return Vec::new();
    }
    let send = value(call, QP_SEND_COUNT) * SEND_WQE_LEN;
    let receive = shifted(call, QP_RECEIVE_COUNT, QP_RECEIVE_SHIFT);
    let mut buffers = with_doorbell(call, receive.saturating_add(send));
    buffers.push((value(call, SEND_BUFFER), send));
    buffers
}

/// An entry is a header and its SGEs, of 16 bytes each.
pub fn of_srq(call: &Call) -> Vec<(u64, u64)> {
    let segments = 1 + call.value(Role::Sges).unwrap_or(0);
    let entry = (16 * segments).next_power_of_two().max(32);
    with_doorbell(call, ring_entries(call).saturating_mul(entry))
}

pub fn of_wq(call: &Call) -> Vec<(u64, u64)> {
    with_doorbell(call, shifted(call, WQ_COUNT, WQ_SHIFT))
}

fn value(call: &Call, field: Field) -> u64 {
    field.read(call.bytes(&UHW_IN))
}

/// One entry of a ring stays empty, and its size is a power of two.
fn ring_entries(call: &Call) -> u64 {
    (call.value(Role::Entries).unwrap_or(0) + 1).next_power_of_two()
}

fn shifted(call: &Call, count: Field, shift: Field) -> u64 {
    value(call, count) << value(call, shift).min(32)
}

fn with_doorbell(call: &Call, length: u64) -> Vec<(u64, u64)> {
    vec![
        (value(call, BUFFER), length),
        (value(call, DOORBELL), DOORBELL_LEN),
    ]
}
