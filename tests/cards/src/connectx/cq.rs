//! Completion queues: adding to them, arming them and resizing them.

use super::buffer::{Buffer, Umems};
use super::caps::LOG_MAX_ENTRIES;
use super::eq::Events;
use super::errors::{Status, require};
use super::formats::{Completed, Entry, Event, arm, cqe, eqe};
use super::ifc::{cqc, create_cq_in, query_cq_out};
use crate::memory::GuestMemory;

/// The guest counts completions in 24 bits.
const COUNTER_MASK: u64 = 0xff_ffff;

/// Why a CQ failed.
#[derive(Clone, Copy)]
enum Failure {
    Overrun = 1,
    Unwritable = 2,
}

/// A request for one event.
#[derive(Clone, Copy)]
struct Armed {
    sequence: u64,
    solicited_only: bool,
}

/// A completion queue.
pub struct Cq {
    context: Vec<u8>,
    buffer: Buffer,
    record: Buffer,
    produced: u64,
    /// The value of `produced` after the last solicited or failed completion.
    solicited: u64,
    armed: Option<Armed>,
    /// The sequence number of the request that the last event answered.
    answered: Option<u64>,
}

fn stride(context: &[u8]) -> u64 {
    if cqc::CQE_SZ.is_set(context) { 128 } else { 64 }
}

/// The buffer that a `CREATE_CQ` or a resizing `MODIFY_CQ` describes.
fn buffer(command: &[u8], umems: Umems) -> Result<Buffer, Status> {
    let context = create_cq_in::CQ_CONTEXT.bytes(command);
    let log_size = cqc::LOG_CQ_SIZE.get(context);
    require(log_size <= LOG_MAX_ENTRIES, Status::BadParameter)?;
    let buffer = if create_cq_in::CQ_UMEM_VALID.is_set(command) {
        umems.buffer(
            create_cq_in::CQ_UMEM_ID.get(command),
            create_cq_in::CQ_UMEM_OFFSET.get(command),
        )?
    } else {
        let list = create_cq_in::PAS.bytes(command);
        Buffer::listed(
            list,
            cqc::LOG_PAGE_SIZE.get(context),
            cqc::PAGE_OFFSET.get(context),
        )
    };
    buffer.holding(stride(context) << log_size)
}

impl Cq {
    /// The CQ that a `CREATE_CQ` describes.
    pub fn new(command: &[u8], umems: Umems) -> Result<Self, Status> {
        let context = create_cq_in::CQ_CONTEXT.bytes(command);
        Ok(Self {
            context: context.to_vec(),
            buffer: buffer(command, umems)?,
            record: umems.record(
                context,
                [cqc::DBR_UMEM_VALID, cqc::DBR_UMEM_ID, cqc::DBR_ADDR],
            )?,
            produced: 0,
            solicited: 0,
            armed: None,
            answered: None,
        })
    }

    /// The EQ that gets its completion events.
    pub fn eq(&self) -> u64 {
        cqc::C_EQN_OR_APU_ELEMENT.get(&self.context)
    }

    /// The UAR page through which it is armed.
    pub fn uar(&self) -> u64 {
        cqc::UAR_PAGE.get(&self.context)
    }

    /// Answers `QUERY_CQ`.
    pub fn query(&self, reply: &mut [u8]) {
        query_cq_out::CQ_CONTEXT.put(reply, &self.context);
        cqc::PRODUCER_COUNTER
            .within(query_cq_out::CQ_CONTEXT)
            .set(reply, self.produced);
    }

    /// The number of completions after the first `consumed`.
    fn unread(&self, consumed: u64) -> u64 {
        self.produced.wrapping_sub(consumed) & COUNTER_MASK
    }

    fn append(&mut self, memory: &GuestMemory, entry: &Entry) -> Result<(), Failure> {
        let log_size = cqc::LOG_CQ_SIZE.get(&self.context);
        if !cqc::OI.is_set(&self.context) {
            let consumed = self
                .record
                .counter(memory, 0)
                .map_err(|_| Failure::Unwritable)?;
            require(self.unread(consumed) < 1 << log_size, Failure::Overrun)?;
        }
        let written = self.buffer.publish(
            memory,
            log_size,
            stride(&self.context),
            self.produced,
            entry,
        );
        written.map_err(|_| Failure::Unwritable)?;
        self.produced += 1;
        Ok(())
    }

    /// Adds a completion to this CQ, which has the given number. A CQ that has failed drops it.
    pub fn push(&mut self, memory: &GuestMemory, events: &mut Events, number: u64, entry: &Entry) {
        if cqc::STATUS.is_set(&self.context) {
            return;
        }
        if let Err(failure) = self.append(memory, entry) {
            // A context's status is 9 after an overrun, and 10 after a failed write.
            cqc::STATUS.set(&mut self.context, 8 + failure as u64);
            let values = [(eqe::FAILED_CQ, number), (eqe::CQ_SYNDROME, failure as u64)];
            return events.raise(memory, Event::CqError, &values);
        }
        let solicited = cqe::SOLICITED.is_set(entry)
            || cqe::OPCODE.get(entry) >= Completed::RequestError as u64;
        if solicited {
            self.solicited = self.produced;
        }
        if self
            .armed
            .is_some_and(|armed| solicited || !armed.solicited_only)
        {
            self.notify(memory, events, number);
        }
    }

    /// Takes a request for an event. Completions that the guest has not yet read answer it at once.
    pub fn arm(&mut self, memory: &GuestMemory, events: &mut Events, doorbell: &[u8]) {
        let sequence = arm::SEQUENCE.get(doorbell);
        // The guest moves on to the next sequence number when it takes an event. Until then, that event serves.
        if self.answered == Some(sequence) {
            return;
        }
        let solicited_only = arm::SOLICITED_ONLY.is_set(doorbell)
            && self.armed.is_none_or(|armed| armed.solicited_only);
        self.armed = Some(Armed {
            sequence,
            solicited_only,
        });
        let unwanted = if solicited_only {
            self.produced - self.solicited
        } else {
            0
        };
        if self.unread(arm::CONSUMED.get(doorbell)) > unwanted {
            self.notify(memory, events, arm::CQ.get(doorbell));
        }
    }

    fn notify(&mut self, memory: &GuestMemory, events: &mut Events, number: u64) {
        self.answered = self.armed.take().map(|armed| armed.sequence);
        events.post(
            memory,
            self.eq(),
            Event::Completion,
            &[(eqe::OBJECT, number)],
        );
    }

    /// Moves to the buffer of a `MODIFY_CQ`. A last entry in the old one tells the guest how far to copy.
    pub fn resize(
        &mut self,
        memory: &GuestMemory,
        command: &[u8],
        umems: Umems,
    ) -> Result<(), Status> {
        let (context, buffer) = (
            create_cq_in::CQ_CONTEXT.bytes(command),
            buffer(command, umems)?,
        );
        let unread = self.unread(self.record.counter(memory, 0)?);
        require(
            unread < 1 << cqc::LOG_CQ_SIZE.get(context),
            Status::TooManyCompletions,
        )?;
        let mut entry = [0; 64];
        cqe::OPCODE.set(&mut entry, Completed::Resize as u64);
        self.append(memory, &entry)
            .map_err(|_| Status::TooManyCompletions)?;
        self.buffer = buffer;
        for field in [
            cqc::LOG_CQ_SIZE,
            cqc::CQE_SZ,
            cqc::LOG_PAGE_SIZE,
            cqc::PAGE_OFFSET,
        ] {
            field.copy(context, &mut self.context);
        }
        Ok(())
    }
}
