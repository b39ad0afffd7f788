//! The receiving half of a QP: checks a message, and carries it out.

use std::time::Duration;

use super::card::Card;
use super::errors::{Syndrome, require};
use super::field::Field;
use super::formats::{Completed, Event, GRH_SIZE, cqe, grh};
use super::ifc::{ads, qpc};
use super::key::{Access, Keyed, resolve};
use super::message::{GSI_QP, Message, Operation, PortAddress, Refusal, Route};
use super::port::{DEFAULT_P_KEY, Link, Port};
use super::qp::{Qp, Receive, Service, State, path};
use super::{roce, route, segments};
use crate::bus::Bus;
use crate::memory::{Fault, Span};

/// Carries out a message that has reached the card's port. Gives the data of the answer.
pub fn respond(card: &mut Card, bus: Bus, message: &Message) -> Result<Vec<u8>, Refusal> {
    card.port.received.count(message.payload.len());
    let qpn = match message.route.to.qpn {
        GSI_QP => card.qps.find(|qp| qp.is_gsi).ok_or(Refusal::Silence)?,
        qpn => qpn,
    };
    let Card { qps, port, .. } = card;
    let qp = qps
        .get_mut(qpn)
        .ok()
        .filter(|qp| accepts(port, qpn, qp, message))
        .ok_or(Refusal::Silence)?;
    let is_first = !std::mem::replace(&mut qp.has_received, true);
    let is_connected = matches!(qp.service, Service::Reliable | Service::Unreliable);
    if is_first && qp.state == State::ReadyToReceive && is_connected {
        card.raise(bus, Event::Established, qpn);
    }
    Responder {
        card,
        bus,
        qpn,
        message,
    }
    .run()
}

fn accepts(port: &Port, qpn: u64, qp: &Qp, message: &Message) -> bool {
    let Route { from, to, key, .. } = message.route;
    let is_from_peer = match qp.service {
        Service::Datagram => key == qp.get(qpc::Q_KEY),
        Service::Dynamic => {
            let own = port.address(qp.get(path(ads::SRC_ADDR_INDEX)));
            key == qp.get(qpc::DC_ACCESS_KEY) && own == Some(to.port)
        }
        _ => route::connected(port, qpn, qp).is_some_and(|back| (back.from, back.to) == (to, from)),
    };
    let receives = matches!(
        qp.state,
        State::ReadyToReceive | State::ReadyToSend | State::SendError
    );
    receives && qp.service == message.service && is_from_peer
}

/// The wait that an RNR timer's code stands for: from 10 µs, doubling every two codes. Code 0 is the longest.
fn rnr_delay(code: u64) -> Duration {
    Duration::from_micros(match code {
        0 => 10 << 16,
        1 => 10,
        _ => (10 + 5 * (code % 2)) << (code / 2),
    })
}

/// A message, and the QP that has accepted it.
struct Responder<'a> {
    card: &'a mut Card,
    bus: Bus<'a>,
    qpn: u64,
    message: &'a Message,
}

impl Responder<'_> {
    fn run(&mut self) -> Result<Vec<u8>, Refusal> {
        let (memory, message) = (self.bus.memory, self.message);
        match message.operation {
            Operation::Send => self.receive()?,
            Operation::Write(target) => {
                let spans = self.open(target, qpc::RWE, Access::RemoteWrite)?;
                let receive = message.immediate.map(|_| self.take_receive()).transpose()?;
                if let Err(fault) = self.card.memory.scatter(memory, &spans, &message.payload) {
                    if let Some(receive) = receive {
                        self.card
                            .fail_receive(self.bus, self.qpn, receive.index, fault.into());
                    }
                    return Err(self.deny(fault));
                }
                if let Some(receive) = receive {
                    self.complete(&receive, Completed::WriteImmediate, target.length);
                }
            }
            Operation::Read(source) => {
                let spans = self.open(source, qpc::RRE, Access::RemoteRead)?;
                let data = self.card.memory.gather(memory, &spans);
                return data.map_err(|fault| self.deny(fault));
            }
            Operation::CompareSwap(target, expected, new) => {
                return self.update(target, |old| if old == expected { new } else { old });
            }
            Operation::FetchAdd(target, addend) => {
                return self.update(target, |old| old.wrapping_add(addend));
            }
        }
        Ok(Vec::new())
    }

    fn get(&self, field: Field) -> u64 {
        self.card.qps.get(self.qpn).map_or(0, |qp| qp.get(field))
    }

    /// Rejects a request that has no receive WQE to report on. That ends an RC connection; UC and DC go on.
    fn reject(&mut self, event: Event, syndrome: Syndrome) -> Refusal {
        if self.message.service == Service::Reliable {
            self.card.fail(self.bus, self.qpn, Some(event));
        }
        Refusal::Rejected(syndrome)
    }

    fn deny(&mut self, _: Fault) -> Refusal {
        self.reject(Event::AccessError, Syndrome::RemoteAccess)
    }

    /// The memory that the peer names, if both the QP's flag `enabled` and the key allow the access.
    fn open(&mut self, keyed: Keyed, enabled: Field, access: Access) -> Result<Vec<Span>, Refusal> {
        let is_misaligned = matches!(access, Access::Atomic) && !keyed.address.is_multiple_of(8);
        if self.get(enabled) == 0 || is_misaligned {
            return Err(self.reject(Event::InvalidRequest, Syndrome::RemoteInvalidRequest));
        }
        resolve(&self.card.keys, self.get(qpc::PD), keyed, access).map_err(|fault| self.deny(fault))
    }

    /// Applies an atomic. It is atomic among the cards' operations, and not against the guest's CPU.
    fn update(&mut self, target: Keyed, change: impl Fn(u64) -> u64) -> Result<Vec<u8>, Refusal> {
        let (memory, spans) = (
            self.bus.memory,
            self.open(target, qpc::RAE, Access::Atomic)?,
        );
        let own = &mut self.card.memory;
        let updated = own.gather(memory, &spans).and_then(|old| {
            let value = u64::from_le_bytes(*old.first_chunk().ok_or(Fault)?);
            own.scatter(memory, &spans, &change(value).to_le_bytes())?;
            Ok(old)
        });
        updated.map_err(|fault| self.deny(fault))
    }

    fn take_receive(&mut self) -> Result<Receive, Refusal> {
        let qp = self
            .card
            .qps
            .get_mut(self.qpn)
            .map_err(|_| Refusal::Silence)?;
        let taken = match qp.srq() {
            None => qp.take_receive(self.bus.memory),
            Some(number) => {
                let srq = self
                    .card
                    .srqs
                    .get_mut(number)
                    .map_err(|_| Refusal::Silence)?;
                let taken = srq.take(self.bus.memory);
                if let Ok(Some((_, true))) = taken {
                    self.card.raise(self.bus, Event::SrqLimit, number);
                }
                taken.map(|taken| taken.map(|(receive, _)| receive))
            }
        };
        match taken {
            Ok(receive) => receive.ok_or(Refusal::NotReady(rnr_delay(self.get(qpc::MIN_RNR_NAK)))),
            Err(Fault) => {
                self.card.fail(self.bus, self.qpn, Some(Event::QpFatal));
                Err(Refusal::Rejected(Syndrome::RemoteOperation))
            }
        }
    }

    /// Puts a send into the next receive WQE.
    fn receive(&mut self) -> Result<(), Refusal> {
        let (message, room) = (
            self.message,
            self.message.route.grh.unwrap_or([0; GRH_SIZE]),
        );
        // On Ethernet, the GID has already chosen the port.
        let port = &self.card.port;
        let has_gid = message.route.grh.is_some() && port.link == Link::InfiniBand;
        require(
            !has_gid || roce::gid(grh::DESTINATION, &room) == port.gid(),
            Refusal::Silence,
        )?;
        let receive = self.take_receive()?;
        let header = if message.service == Service::Datagram {
            &room[..]
        } else {
            &[]
        };
        let data = [header, &message.payload].concat();
        if let Err(syndrome) = segments::scatter(self.card, self.bus.memory, &receive, &data) {
            self.card
                .fail_receive(self.bus, self.qpn, receive.index, syndrome);
            if message.service != Service::Dynamic {
                self.card.fail(self.bus, self.qpn, None);
            }
            return Err(Refusal::Rejected(match syndrome {
                Syndrome::LocalLength => Syndrome::RemoteInvalidRequest,
                _ => Syndrome::RemoteOperation,
            }));
        }
        let kind = message
            .immediate
            .map_or(Completed::Send, |_| Completed::SendImmediate);
        self.complete(&receive, kind, data.len() as u64);
        Ok(())
    }

    fn complete(&mut self, receive: &Receive, kind: Completed, length: u64) {
        let Message {
            route,
            immediate,
            solicited,
            ..
        } = self.message;
        let (lid, level) = match route.from.port {
            PortAddress::Lid(lid) => (lid, (cqe::SL, route.level)),
            PortAddress::Roce(source) => (0, (cqe::ROCE_HEADER, source.header_kind())),
        };
        let values = [
            (cqe::BYTE_COUNT, length),
            // Without immediate data, this field holds the P_Key.
            (cqe::IMMEDIATE, immediate.unwrap_or(DEFAULT_P_KEY.into())),
            (cqe::SLID, lid),
            (cqe::SOURCE_QP, route.from.qpn),
            level,
            (cqe::HAS_GRH, route.grh.is_some().into()),
            (cqe::SOLICITED, (*solicited).into()),
        ];
        self.card
            .complete(self.bus, self.qpn, receive.index, kind, &values);
    }
}
