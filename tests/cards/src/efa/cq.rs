//! Completion queues, and the event queues on which they announce a completion.

use super::errors::Status;
use super::features::MAX_EQS;
use super::formats::{Entry, cqe, create_cq, create_eq, doorbell, eqe};
use super::ring::{Ring, backlog};
use crate::errors::require;
use crate::memory::GuestMemory;
use crate::pci::VECTORS;
use crate::table::Table;

/// An event queue.
pub struct EventQueue {
    ring: Ring,
    vector: u64,
}

impl EventQueue {
    /// The queue that a command describes.
    pub fn new(command: &[u8]) -> Result<Self, Status> {
        let [address, depth, words, vector] = [
            create_eq::ADDRESS,
            create_eq::DEPTH,
            create_eq::ENTRY_WORDS,
            create_eq::VECTOR,
        ]
        .map(|it| it.get(command));
        require(vector < VECTORS.into(), Status::BadParameter)?;
        Ok(Self {
            ring: Ring::new(address, depth, 4 * words)?,
            vector,
        })
    }
}

/// A card's event queues and interrupts.
pub struct Events {
    /// The queues.
    pub queues: Table<EventQueue, Status>,
    /// The vectors that have been raised, a bit for each.
    pub interrupts: u64,
}

impl Events {
    /// No queue, and no interrupt.
    pub fn new() -> Self {
        Self {
            queues: Table::new(1, MAX_EQS),
            interrupts: 0,
        }
    }

    /// Announces a CQ. The driver arms a queue again whenever it has read it, so each counts as always armed.
    fn raise(&mut self, memory: &GuestMemory, eqn: u64, cqn: u64) {
        let mut entry = [0; 16];
        eqe::CQ.set(&mut entry, cqn);
        if let Ok(queue) = self.queues.get_mut(eqn)
            && queue.ring.publish(memory, &mut entry, eqe::PHASE).is_ok()
        {
            self.interrupts |= 1 << queue.vector;
        }
    }
}

/// A completion queue.
pub struct Cq {
    ring: Ring,
    /// The UAR of its context.
    pub uar: u64,
    /// Its event queue, if it has a completion channel. Only then does it have a doorbell.
    pub eqn: Option<u64>,
    /// Whether a completion has the sender's address when no address handle stands for that.
    pub reports_source: bool,
    is_armed: bool,
}

impl Cq {
    /// The queue that a command describes.
    pub fn new(command: &[u8]) -> Result<Self, Status> {
        let [address, depth, words] =
            [create_cq::ADDRESS, create_cq::DEPTH, create_cq::ENTRY_WORDS]
                .map(|it| it.get(command));
        Ok(Self {
            ring: Ring::new(address, depth, 4 * words)?,
            uar: create_cq::UAR.get(command),
            eqn: create_cq::HAS_EVENTS
                .is_set(command)
                .then(|| create_cq::EQ.get(command)),
            reports_source: create_cq::REPORTS_SOURCE.is_set(command),
            is_armed: false,
        })
    }

    /// Adds a completion to this queue, whose number is `cqn`.
    pub fn push(&mut self, memory: &GuestMemory, events: &mut Events, cqn: u64, mut entry: Entry) {
        if self.ring.publish(memory, &mut entry, cqe::PHASE).is_ok() {
            self.notify(memory, events, cqn);
        }
    }

    /// Takes a store to the doorbell. Arming a queue that has entries left to poll raises its event at once.
    pub fn ring(&mut self, memory: &GuestMemory, events: &mut Events, cqn: u64, stored: &[u8]) {
        if doorbell::ARMS.is_set(stored) {
            self.is_armed = true;
            if backlog(self.ring.count, doorbell::COUNT.get(stored)) != 0 {
                self.notify(memory, events, cqn);
            }
        }
    }

    fn notify(&mut self, memory: &GuestMemory, events: &mut Events, cqn: u64) {
        if let Some(eqn) = self.eqn.filter(|_| self.is_armed) {
            self.is_armed = false;
            events.raise(memory, eqn, cqn);
        }
    }
}
