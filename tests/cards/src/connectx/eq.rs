//! Event queues, and the interrupts that they raise.

use super::buffer::Buffer;
use super::caps::{LOG_EQS, LOG_MAX_ENTRIES};
use super::errors::{Status, require};
use super::field::{Field, fill};
use super::formats::{Event, eqe};
use super::ifc::{create_eq_in, eqc};
use super::table::Table;
use crate::memory::GuestMemory;
use crate::pci::VECTORS;

/// The part of an EQ's mask that has a bit for each kind of event that the card raises.
const FIRST_EVENTS: Field = Field::new(0, 64).within(create_eq_in::EVENT_BITMASK);

/// An event queue. It is always armed, and the driver sizes it so that it cannot overflow.
pub struct Eq {
    buffer: Buffer,
    log_size: u64,
    vector: u64,
    mask: u64,
    produced: u64,
}

impl Eq {
    /// The EQ that a `CREATE_EQ` describes.
    pub fn new(command: &[u8]) -> Result<Self, Status> {
        let context = create_eq_in::EQ_CONTEXT_ENTRY.bytes(command);
        let (log_size, vector) = (eqc::LOG_EQ_SIZE.get(context), eqc::INTR.get(context));
        require(
            log_size <= LOG_MAX_ENTRIES && vector < VECTORS.into(),
            Status::BadParameter,
        )?;
        let buffer = Buffer::listed(
            create_eq_in::PAS.bytes(command),
            eqc::LOG_PAGE_SIZE.get(context),
            0,
        );
        Ok(Self {
            buffer: buffer.holding(64 << log_size)?,
            log_size,
            vector,
            mask: FIRST_EVENTS.get(command),
            produced: 0,
        })
    }
}

/// A card's EQs.
pub struct Events {
    /// The queues.
    pub queues: Table<Eq>,
    /// The vectors that have been raised and not yet taken, a bit for each.
    pub interrupts: u64,
}

impl Events {
    /// No EQs.
    pub fn new() -> Self {
        Self {
            queues: Table::new(1, 1 << LOG_EQS),
            interrupts: 0,
        }
    }

    /// The EQ that takes a kind of event.
    pub fn subscriber(&self, event: Event) -> Option<u64> {
        self.queues.find(|eq| eq.mask >> event as u64 & 1 != 0)
    }

    /// Adds an event to an EQ. If that is gone or unwritable, there is no one to tell.
    pub fn post(
        &mut self,
        memory: &GuestMemory,
        number: u64,
        event: Event,
        values: &[(Field, u64)],
    ) {
        let Ok(eq) = self.queues.get_mut(number) else {
            return;
        };
        let mut entry = [0; 64];
        eqe::TYPE.set(&mut entry, event as u64);
        fill(&mut entry, values);
        if eq
            .buffer
            .publish(memory, eq.log_size, 64, eq.produced, &entry)
            .is_ok()
        {
            eq.produced += 1;
            self.interrupts |= 1 << eq.vector;
        }
    }

    /// Adds an asynchronous event to the EQ that takes its kind.
    pub fn raise(&mut self, memory: &GuestMemory, event: Event, values: &[(Field, u64)]) {
        if let Some(number) = self.subscriber(event) {
            self.post(memory, number, event, values);
        }
    }
}
