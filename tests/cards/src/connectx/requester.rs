//! The sending half of a QP: runs its WQEs in order, retries them, and completes them.

use std::time::Duration;

use super::card::Card;
use super::errors::{Syndrome, require};
use super::formats::{Completed, Event, SEGMENT, control, cqe, operation, umr};
use super::ifc::{ads, qpc};
use super::message::{Message, Refusal};
use super::qp::{Qp, Request, Service, State, path};
use super::{ethernet, responder, segments, wqe};
use crate::bus::Bus;
use crate::memory::Fault;

/// The count of RNR retries that means no end.
const FOR_EVER: u64 = 7;

/// How far a WQE has come without failing.
enum Progress {
    /// It is done, and moved this many bytes.
    Done(usize),
    /// It has to be tried again.
    Stalled,
}

/// Runs the WQEs of the QP `qpn` of `cards[own]`, until one has to wait.
pub fn run(cards: &mut [Card], own: usize, bus: Bus, qpn: u64) {
    if run_requests(cards, own, bus, qpn).is_err() {
        cards[own].fail(bus, qpn, Some(Event::QpFatal));
    }
    cards[own].flush_receives(bus, qpn);
}

/// Fails if the ring or its doorbell record is unusable.
fn run_requests(cards: &mut [Card], own: usize, bus: Bus, qpn: u64) -> Result<(), Fault> {
    let qp = cards[own].qps.get(qpn).ok();
    // After a reset the doorbell record is stale until the guest clears it, so it is not read before the QP sends.
    let sending = qp.filter(|qp| {
        matches!(
            qp.state,
            State::ReadyToSend | State::SendError | State::Error
        )
    });
    let mut posted = sending.map_or(Ok(0), |qp| qp.posted_blocks(bus.memory))?;
    while posted > 0 {
        let qp = cards[own].qps.get(qpn).map_err(|_| Fault)?;
        let request = qp.next_request(bus.memory, posted)?;
        let outcome = match qp.state {
            State::ReadyToSend => execute(cards, own, bus, qpn, &request.wqe),
            _ => Err(Syndrome::Flushed),
        };
        let result = match outcome {
            Ok(Progress::Stalled) => {
                cards[own].waiting.insert(qpn);
                break;
            }
            Ok(Progress::Done(length)) => Ok(length),
            Err(syndrome) => Err(syndrome),
        };
        finish(&mut cards[own], bus, qpn, &request, result);
        posted -= request.blocks;
    }
    Ok(())
}

fn execute(
    cards: &mut [Card],
    own: usize,
    bus: Bus,
    qpn: u64,
    wqe: &[u8],
) -> Result<Progress, Syndrome> {
    require(!wqe.is_empty(), Syndrome::LocalOperation)?;
    match control::OPCODE.get(wqe) {
        operation::NOP => return Ok(Progress::Done(0)),
        operation::UMR => {
            return modify_key(&mut cards[own], bus, qpn, wqe).map(|()| Progress::Done(0));
        }
        _ => {}
    }
    let qp = cards[own].qps.get(qpn).ok();
    if let Some(queue) = qp.filter(|qp| qp.service == Service::Frames) {
        let pd = queue.get(qpc::PD);
        return ethernet::transmit(cards, own, bus, pd, wqe).map(Progress::Done);
    }
    let (message, targets) = wqe::decode(&cards[own], bus.memory, qpn, wqe)?;
    let answer = transmit(cards, own, bus, &message);
    let Card { qps, memory, .. } = &mut cards[own];
    let qp = qps.get_mut(qpn).map_err(|_| Syndrome::LocalOperation)?;
    match answer {
        Ok(data) => {
            memory.scatter(bus.memory, &targets, &data)?;
            Ok(Progress::Done(message.payload.len() + data.len()))
        }
        Err(_) if !qp.service.is_reliable() => Ok(Progress::Done(message.payload.len())),
        Err(Refusal::Rejected(syndrome)) => Err(syndrome),
        Err(Refusal::NotReady(delay)) => {
            let retries = Some(qp.get(qpc::RNR_RETRY)).filter(|&retries| retries != FOR_EVER);
            let patience = retries.map(|retries| delay.as_nanos() * u128::from(retries));
            stall(qp, bus.now, Syndrome::RnrRetryExceeded, patience)
        }
        Err(Refusal::Silence) => {
            // Each try takes 4.096 µs times a power of two. An exponent of 0 means no end.
            let exponent = Some(qp.get(path(ads::ACK_TIMEOUT))).filter(|&exponent| exponent != 0);
            let tries = u128::from(qp.get(qpc::RETRY_COUNT) + 1);
            stall(
                qp,
                bus.now,
                Syndrome::RetryExceeded,
                exponent.map(|exponent| tries * (4096 << exponent)),
            )
        }
    }
}

/// Carries a message to the port that has its destination, and the answer back.
fn transmit(
    cards: &mut [Card],
    own: usize,
    bus: Bus,
    message: &Message,
) -> Result<Vec<u8>, Refusal> {
    cards[own].port.sent.count(message.payload.len());
    let peer = cards
        .iter_mut()
        .find(|card| card.port.has(message.route.to.port))
        .ok_or(Refusal::Silence)?;
    let data = responder::respond(peer, bus, message)?;
    if !data.is_empty() {
        peer.port.sent.count(data.len());
        cards[own].port.received.count(data.len());
    }
    Ok(data)
}

/// Has a WQE wait, or fails it with `syndrome` once it has waited for that reason for `patience` nanoseconds.
fn stall(
    qp: &mut Qp,
    now: Duration,
    syndrome: Syndrome,
    patience: Option<u128>,
) -> Result<Progress, Syndrome> {
    let since = qp
        .stalled
        .filter(|&(reason, _)| reason == syndrome)
        .map_or(now, |(_, since)| since);
    qp.stalled = Some((syndrome, since));
    require(
        patience.is_none_or(|patience| now.saturating_sub(since).as_nanos() < patience),
        syndrome,
    )?;
    Ok(Progress::Stalled)
}

/// Runs a UMR. It can hold physical addresses, so only the kernel's QPs may post one.
fn modify_key(card: &mut Card, bus: Bus, qpn: u64, wqe: &[u8]) -> Result<(), Syndrome> {
    let qp = card
        .qps
        .get(qpn)
        .ok()
        .filter(|qp| qp.get(qpc::RLKY) != 0)
        .ok_or(Syndrome::LocalOperation)?;
    let request = control::REST.bytes(wqe);
    let list = if umr::IS_INLINE.is_set(request) {
        umr::REST.bytes(request).to_vec()
    } else {
        segments::gather(card, bus.memory, qp.get(qpc::PD), umr::REST.bytes(request))?
    };
    let octowords = usize::try_from(umr::OCTOWORDS.get(request)).map_err(|_| Syndrome::Bind)?;
    let key = card
        .keys
        .get_mut(control::IMMEDIATE.get(wqe) >> 8)
        .map_err(|_| Syndrome::Bind)?;
    key.modify(request, &list[..list.len().min(octowords * SEGMENT)])
}

/// Retires a WQE. A failure always has a completion, and stops the QP.
fn finish(card: &mut Card, bus: Bus, qpn: u64, request: &Request, result: Result<usize, Syndrome>) {
    let Ok(qp) = card.qps.get_mut(qpn) else {
        return;
    };
    qp.retire(request);
    let opcode = (cqe::WQE_OPCODE, control::OPCODE.get(&request.wqe));
    match result {
        Ok(length) if control::SIGNALED.is_set(&request.wqe) => {
            card.complete(
                bus,
                qpn,
                request.index,
                Completed::Request,
                &[opcode, (cqe::BYTE_COUNT, length as u64)],
            );
        }
        Ok(_) => {}
        Err(syndrome) => {
            let goes_on_receiving = matches!(qp.service, Service::Unreliable | Service::Datagram);
            if goes_on_receiving && qp.state == State::ReadyToSend {
                qp.state = State::SendError;
            }
            card.complete(
                bus,
                qpn,
                request.index,
                Completed::RequestError,
                &[opcode, (cqe::SYNDROME, syndrome as u64)],
            );
            if !goes_on_receiving {
                card.fail(bus, qpn, None);
            }
        }
    }
}
