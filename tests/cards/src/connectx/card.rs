//! One card's objects, and what its requester and its responder both do to them.

use std::collections::BTreeSet;

use super::buffer::{LOG_PAGE, Umem};
use super::caps::{LOG_CONTEXTS, LOG_OBJECTS};
use super::cq::Cq;
use super::device_memory::{self, DeviceMemory};
use super::eq::Events;
use super::errors::Syndrome;
use super::field::{Field, fill};
use super::formats::{Completed, Event, cqe, eqe};
use super::ifc::qpc;
use super::key::Key;
use super::port::{Link, Port};
use super::qp::{Qp, State};
use super::srq::Srq;
use super::table::Table;
use crate::bus::Bus;

/// The size of the card's only BAR.
pub const BAR_SIZE: u32 = device_memory::START + device_memory::SIZE;
/// The first page of the BAR that is a UAR: a page of doorbells.
pub const FIRST_UAR: u64 = 8;

/// The user index of a QP whose completions name its SRQ instead.
const NO_USER_INDEX: u64 = 0xff_ffff;

/// The card's clock, which counts nanoseconds.
pub fn clock(bus: Bus) -> u64 {
    u64::try_from(bus.now.as_nanos()).unwrap_or(u64::MAX)
}

/// A card.
pub struct Card {
    /// Its only port.
    pub port: Port,
    /// Its EQs.
    pub events: Events,
    /// Its CQs.
    pub cqs: Table<Cq>,
    /// Its QPs, DC targets and Ethernet queues.
    pub qps: Table<Qp>,
    /// Its SRQs.
    pub srqs: Table<Srq>,
    /// Its memory keys.
    pub keys: Table<Key>,
    /// Its device memory.
    pub memory: DeviceMemory,
    /// Its UMEMs.
    pub umems: Table<Umem>,
    /// Its protection domains.
    pub pds: Table<()>,
    /// Its UARs, by their page in the BAR.
    pub uars: Table<()>,
    /// Its DEVX contexts.
    pub contexts: Table<()>,
    /// Objects that the driver makes and the card has no use for: counter sets, XRC domains and XRC SRQs.
    pub placeholders: Table<()>,
    /// The objects that would steer frames, which the card ignores: flow tables, TIRs and so on.
    pub steering: Table<()>,
    /// The QP numbers that are set aside, for connections that rdma_cm makes without a QP.
    pub reserved_qpns: Table<()>,
    /// The QPs that may have work to do now.
    pub due: BTreeSet<u64>,
    /// The QPs that may have work to do later, without a doorbell.
    pub waiting: BTreeSet<u64>,
}

impl Card {
    /// A card without objects. Its numbers differ from those of other cards and of other kinds of object, so that a
    /// number that is used in the wrong place names nothing.
    pub fn new(link: Link, lid: u64) -> Self {
        fn table<T>(lid: u64, kind: u64) -> Table<T> {
            Table::new((8 * lid + kind) << LOG_OBJECTS, 1 << LOG_OBJECTS)
        }
        Self {
            port: Port::new(link, lid),
            events: Events::new(),
            cqs: table(lid, 0),
            qps: table(lid, 1),
            srqs: table(lid, 2),
            keys: table(lid, 3),
            memory: DeviceMemory::new(),
            umems: table(lid, 4),
            pds: table(lid, 5),
            uars: Table::new(
                FIRST_UAR,
                (u64::from(device_memory::START) >> LOG_PAGE) - FIRST_UAR,
            ),
            contexts: Table::new(1, 1 << LOG_CONTEXTS),
            // A counter set's number has 8 bits.
            placeholders: Table::new(1, 0xff),
            steering: table(lid, 6),
            reserved_qpns: table(lid, 7),
            due: BTreeSet::new(),
            waiting: BTreeSet::new(),
        }
    }

    /// Returns the card to its state at power-on.
    pub fn reset(&mut self) {
        *self = Self::new(self.port.link, self.port.lid);
    }

    /// Raises an asynchronous event about a QP or an SRQ.
    pub fn raise(&mut self, bus: Bus, event: Event, object: u64) {
        self.events
            .raise(bus.memory, event, &[(eqe::OBJECT, object)]);
    }

    /// Reports on a QP's WQE number `index`. `values` are the fields that only this kind of completion has.
    pub fn complete(
        &mut self,
        bus: Bus,
        qpn: u64,
        index: u64,
        kind: Completed,
        values: &[(Field, u64)],
    ) {
        let Ok(qp) = self.qps.get(qpn) else { return };
        let cqn = qp.get(match kind {
            Completed::Request | Completed::RequestError => qpc::CQN_SND,
            _ => qpc::CQN_RCV,
        });
        let user_index = match qp.get(qpc::USER_INDEX) {
            NO_USER_INDEX => qp.srq().unwrap_or(0),
            user_index => user_index,
        };
        let mut entry = [0; 64];
        fill(
            &mut entry,
            &[
                (cqe::OPCODE, kind as u64),
                (cqe::QP, qpn),
                (cqe::USER_INDEX, user_index),
                (cqe::WQE_COUNTER, index),
            ],
        );
        if !matches!(kind, Completed::RequestError | Completed::ReceiveError) {
            cqe::TIMESTAMP.set(&mut entry, clock(bus));
        }
        fill(&mut entry, values);
        if let Ok(cq) = self.cqs.get_mut(cqn) {
            cq.push(bus.memory, &mut self.events, cqn, &entry);
        }
    }

    /// Reports that a QP's receive WQE number `index` has failed.
    pub fn fail_receive(&mut self, bus: Bus, qpn: u64, index: u64, syndrome: Syndrome) {
        self.complete(
            bus,
            qpn,
            index,
            Completed::ReceiveError,
            &[(cqe::SYNDROME, syndrome as u64)],
        );
    }

    /// Puts a QP into the error state, and announces `cause`. Its WQEs are flushed when it next runs.
    pub fn fail(&mut self, bus: Bus, qpn: u64, cause: Option<Event>) {
        let Some(qp) = self
            .qps
            .get_mut(qpn)
            .ok()
            .filter(|qp| qp.state != State::Error)
        else {
            return;
        };
        qp.state = State::Error;
        let last_wqe = qp.srq().map(|_| Event::LastWqe);
        for event in cause.into_iter().chain(last_wqe) {
            self.raise(bus, event, qpn);
        }
        self.due.insert(qpn);
    }

    /// Flushes the receive ring of a QP in the error state. No doorbell announces a receive WQE, so the QP then waits
    /// for more.
    pub fn flush_receives(&mut self, bus: Bus, qpn: u64) {
        let failed = self.qps.get(qpn).ok().filter(|qp| qp.state == State::Error);
        for _ in 0..failed.map_or(0, Qp::receive_slots) {
            self.waiting.insert(qpn);
            let Ok(Ok(Some(receive))) = self.qps.get_mut(qpn).map(|qp| qp.take_receive(bus.memory))
            else {
                return;
            };
            self.fail_receive(bus, qpn, receive.index, Syndrome::Flushed);
        }
    }
}
