//! Shared receive queues, which the firmware calls RMPs.

use super::buffer::{Buffer, Umems};
use super::caps::{LOG_MAX_WQES, MAX_RECEIVE_WQE};
use super::errors::{Status, require};
use super::field::Field;
use super::formats::srq_link;
use super::ifc::{create_rmp_in, query_rmp_out, rmpc, wq};
use super::qp::{Receive, outstanding};
use crate::memory::{Fault, GuestMemory};

/// The work queue in a command.
const QUEUE: Field = rmpc::WQ.within(create_rmp_in::CTX);

/// A shared receive queue. Its WQEs complete out of order, so they form a linked list rather than a ring.
pub struct Srq {
    /// The whole context, without the list of pages at its end.
    context: Vec<u8>,
    buffer: Buffer,
    record: Buffer,
    /// The index of the next WQE.
    head: u64,
    taken: u64,
}

impl Srq {
    /// The SRQ that a `CREATE_RMP` describes.
    pub fn new(command: &[u8], umems: Umems) -> Result<Self, Status> {
        let (context, queue) = (create_rmp_in::CTX.bytes(command), QUEUE.bytes(command));
        let (log_size, stride) = (wq::LOG_WQ_SZ.get(queue), 1 << wq::LOG_WQ_STRIDE.get(queue));
        require(
            log_size <= LOG_MAX_WQES && stride <= MAX_RECEIVE_WQE,
            Status::BadParameter,
        )?;
        let list = wq::PAS.bytes(queue);
        let buffer = if wq::WQ_UMEM_VALID.is_set(queue) {
            umems.buffer(wq::WQ_UMEM_ID.get(queue), wq::WQ_UMEM_OFFSET.get(queue))?
        } else {
            Buffer::listed(
                list,
                wq::LOG_WQ_PG_SZ.get(queue),
                wq::PAGE_OFFSET.get(queue),
            )
        };
        Ok(Self {
            context: context[..context.len() - list.len()].to_vec(),
            buffer: buffer.holding(stride << log_size)?,
            record: umems.record(queue, [wq::DBR_UMEM_VALID, wq::DBR_UMEM_ID, wq::DBR_ADDR])?,
            head: 0,
            taken: 0,
        })
    }

    fn get(&self, field: Field) -> u64 {
        field.within(rmpc::WQ).get(&self.context)
    }

    fn set_limit(&mut self, limit: u64) {
        wq::LWM.within(rmpc::WQ).set(&mut self.context, limit);
    }

    /// The protection domain of its WQEs' keys.
    pub fn pd(&self) -> u64 {
        self.get(wq::PD)
    }

    /// Answers `QUERY_RMP`.
    pub fn query(&self, reply: &mut [u8]) {
        query_rmp_out::RMP_CONTEXT.put(reply, &self.context);
    }

    /// Takes the limit of a `MODIFY_RMP`.
    pub fn modify(&mut self, command: &[u8]) {
        self.set_limit(wq::LWM.within(QUEUE).get(command));
    }

    /// Takes the next WQE, if one is posted. With it comes whether the SRQ has now fallen below its limit, which
    /// that clears.
    pub fn take(&mut self, memory: &GuestMemory) -> Result<Option<(Receive, bool)>, Fault> {
        let (size, stride) = (
            1 << self.get(wq::LOG_WQ_SZ),
            1 << self.get(wq::LOG_WQ_STRIDE),
        );
        let posted = outstanding(self.record.counter(memory, 0)?, self.taken, size)?;
        if posted == 0 {
            return Ok(None);
        }
        let (index, wqe) = (
            self.head,
            self.buffer.read(memory, self.head * stride, stride)?,
        );
        self.head = srq_link::NEXT.get(&wqe) % size;
        self.taken += 1;
        let is_low = posted - 1 < self.get(wq::LWM);
        if is_low {
            self.set_limit(0);
        }
        let segments = srq_link::REST.bytes(&wqe).to_vec();
        Ok(Some((
            Receive {
                index,
                pd: self.pd(),
                segments,
            },
            is_low,
        )))
    }
}
