//! One card's objects and counters, and what both ends of a transfer do to them.

use super::cq::{Cq, Events};
use super::errors::{Status, Syndrome};
use super::features::MAX_OBJECTS;
use super::formats::{Entry, cqe};
use super::layout::{QUEUES, UARS};
use super::qp::Qp;
use super::region::{Access, Region, Segment};
use crate::field::fill;
use crate::memory::{Fault, GuestMemory, Span};
use crate::table::Table;

/// A peer's address, for the QPs of one PD. Asking for the same one again gives the same handle, so that a
/// completion can name its sender by a handle.
pub struct AddressHandle {
    /// The PD.
    pub pd: u64,
    /// The peer's address.
    pub address: Vec<u8>,
    /// How often it has been made and not destroyed.
    pub users: u64,
}

/// A number of WQEs or packets, and their bytes.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// The number.
    pub count: u64,
    /// The bytes.
    pub bytes: u64,
}

impl Tally {
    /// Counts one more, of `bytes` bytes.
    pub fn add(&mut self, bytes: u64) {
        self.count += 1;
        self.bytes += bytes;
    }
}

/// The counters of one kind of operation.
#[derive(Clone, Copy, Default)]
pub struct OperationCounters {
    /// This card's WQEs that succeeded.
    pub requested: Tally,
    /// This card's WQEs that failed.
    pub errors: u64,
    /// The peers' WQEs that this card carried out.
    pub served: Tally,
}

/// What the driver shows in `ports/1/hw_counters`.
#[derive(Default)]
pub struct Counters {
    /// The data that left the card. A whole message counts as one packet.
    pub transmitted: Tally,
    /// The data that reached it.
    pub received: Tally,
    /// The datagrams that it could not deliver.
    pub drops: u64,
    /// Sends.
    pub sends: OperationCounters,
    /// RDMA reads.
    pub reads: OperationCounters,
    /// RDMA writes.
    pub writes: OperationCounters,
}

/// The queue of a QP that a completion is about: `enum efa_io_queue_type`.
#[derive(Clone, Copy)]
pub enum Side {
    /// Its send queue.
    Send = 1,
    /// Its receive queue.
    Receive = 2,
}

/// A card.
pub struct Card {
    /// Its number on the network, from which its address follows.
    pub host: u64,
    /// Its event queues.
    pub events: Events,
    /// Its CQs.
    pub cqs: Table<Cq, Status>,
    /// Its QPs.
    pub qps: Table<Qp, Status>,
    /// Its regions, by their key.
    pub regions: Table<Region, Status>,
    /// Its address handles.
    pub ahs: Table<AddressHandle, Status>,
    /// Its protection domains.
    pub pds: Table<(), Status>,
    /// Its UARs.
    pub uars: Table<(), Status>,
    /// Its counters.
    pub counters: Counters,
}

impl Card {
    /// A card without objects. Its keys differ from those of other cards, so that one which is used on the wrong
    /// card names nothing.
    pub fn new(host: u64) -> Self {
        Self {
            host,
            events: Events::new(),
            cqs: Table::new(1, QUEUES - 1),
            qps: Table::new(1, QUEUES - 1),
            regions: Table::new(host << 16, MAX_OBJECTS),
            ahs: Table::new(1, MAX_OBJECTS),
            pds: Table::new(1, MAX_OBJECTS),
            uars: Table::new(0, UARS),
            counters: Counters::default(),
        }
    }

    /// Destroys every object.
    pub fn reset(&mut self) {
        *self = Self::new(self.host);
    }

    /// The handle that a PD has for an address.
    pub fn find_ah(&self, pd: u64, address: &[u8]) -> Option<u64> {
        self.ahs.find(|ah| ah.pd == pd && ah.address == address)
    }

    /// The physical memory behind `segments`, if a QP of `pd` may access them all in this way. An empty segment
    /// needs no key.
    pub fn resolve(
        &self,
        pd: u64,
        segments: &[Segment],
        access: Access,
    ) -> Result<Vec<Span>, Fault> {
        let mut spans = Vec::new();
        for &segment in segments.iter().filter(|segment| segment.length != 0) {
            let region = self.regions.get(segment.key).map_err(|_| Fault)?;
            spans.extend(region.spans(pd, segment, access)?);
        }
        Ok(spans)
    }

    /// Reports how one of a QP's WQEs has ended. `entry` has the WQE's id, and whatever is known of its message.
    pub fn complete(
        &mut self,
        memory: &GuestMemory,
        qpn: u64,
        side: Side,
        result: Result<(), Syndrome>,
        mut entry: Entry,
    ) {
        let Ok(qp) = self.qps.get(qpn) else { return };
        let cqn = match side {
            Side::Send => qp.send_cq,
            Side::Receive => qp.receive_cq,
        };
        let status = result.map_or_else(|syndrome| syndrome as u64, |()| 0);
        fill(
            &mut entry,
            &[
                (cqe::QP, qpn),
                (cqe::QUEUE, side as u64),
                (cqe::STATUS, status),
            ],
        );
        if let Ok(cq) = self.cqs.get_mut(cqn) {
            cq.push(memory, &mut self.events, cqn, entry);
        }
    }
}
