//! Carries out send WQEs: first the requester's checks, then the responder's, and then the copy.
//!
//! A WQE that fails leaves its QP ready, since the QP's other WQEs may be for other peers.

use super::card::{Card, Counters, OperationCounters, Side};
use super::errors::Syndrome;
use super::features::{MAX_RDMA_SIZE, MTU, address_of};
use super::formats::{Entry, SEGMENT_SIZE, cqe, operation, segment, wqe};
use super::qp::{Qp, SRD, UD, state};
use super::region::{Access, Segment};
use crate::errors::require;
use crate::field::fill;
use crate::memory::{GuestMemory, Span};

/// The room for a global routing header, which a UD QP leaves at the start of each receive.
const ROUTING_HEADER: [u8; 40] = [0; 40];
/// The handle in a completion whose sender has none.
const NO_AH: u64 = 0xffff;

/// A WQE that has passed the requester's checks.
struct Message<'a> {
    wqe: &'a Entry,
    operation: u64,
    /// The requester's card, QP and type of QP.
    source: [u8; 16],
    source_qp: u64,
    kind: u64,
    /// The address of the responder's card.
    destination: Vec<u8>,
    length: u64,
    /// What a send or a write carries.
    data: Vec<u8>,
    /// Where the result of a read goes.
    target: Vec<Span>,
}

/// Does all the work that the QPs have. None makes work for another, so one round is enough.
pub fn run_all(cards: &mut [Card], memory: &GuestMemory) {
    for own in 0..cards.len() {
        for qpn in cards[own].qps.numbers() {
            while run_next(cards, own, memory, qpn).is_some() {}
            while flush_receive(&mut cards[own], memory, qpn).is_some() {}
        }
    }
}

/// Finishes a QP's next send WQE, unless it has none or that must wait.
fn run_next(cards: &mut [Card], own: usize, memory: &GuestMemory, qpn: u64) -> Option<()> {
    let qp = cards[own].qps.get(qpn).ok()?;
    let (wqe, waits) = (qp.next_send()?, qp.waits_for_receives());
    let result = request(&cards[own], qp, memory, qpn, &wqe)
        .and_then(|message| deliver(cards, own, memory, &message));
    if waits && result == Err(Syndrome::ReceiverNotReady) {
        return None;
    }
    let (card, operation, mut entry) = (&mut cards[own], wqe::OPERATION.get(&wqe), [0; 64]);
    card.qps.get_mut(qpn).ok()?.finish_send();
    counters_of(&mut card.counters, operation).errors += u64::from(result.is_err());
    fill(
        &mut entry,
        &[(cqe::ID, wqe::ID.get(&wqe)), (cqe::OPERATION, operation)],
    );
    card.complete(memory, qpn, Side::Send, result, entry);
    Some(())
}

/// Flushes the next receive WQE of a QP in the error state, if it has one.
fn flush_receive(card: &mut Card, memory: &GuestMemory, qpn: u64) -> Option<()> {
    let qp = card
        .qps
        .get_mut(qpn)
        .ok()
        .filter(|qp| qp.state == state::ERROR)?;
    let mut entry = [0; 64];
    cqe::ID.set(&mut entry, qp.take_receive(memory)?.id);
    card.complete(memory, qpn, Side::Receive, Err(Syndrome::Flushed), entry);
    Some(())
}

fn counters_of(counters: &mut Counters, operation: u64) -> &mut OperationCounters {
    match operation {
        operation::READ => &mut counters.reads,
        operation::WRITE => &mut counters.writes,
        _ => &mut counters.sends,
    }
}

fn segment_in(bytes: &[u8]) -> Segment {
    let [key, address, length] =
        [segment::KEY, segment::ADDRESS, segment::LENGTH].map(|it| it.get(bytes));
    Segment {
        key,
        address,
        length,
    }
}

fn total_length(segments: &[Segment]) -> u64 {
    segments.iter().map(|segment| segment.length).sum()
}

/// Checks the requester's side of a WQE, and reads what it sends.
fn request<'a>(
    card: &Card,
    qp: &Qp,
    memory: &GuestMemory,
    qpn: u64,
    wqe: &'a Entry,
) -> Result<Message<'a>, Syndrome> {
    require(qp.state != state::ERROR, Syndrome::Flushed)?;
    let ah = card
        .ahs
        .get(wqe::AH.get(wqe))
        .ok()
        .filter(|ah| ah.pd == qp.pd);
    let mut message = Message {
        wqe,
        operation: wqe::OPERATION.get(wqe),
        source: address_of(card.host),
        source_qp: qpn,
        kind: qp.kind,
        destination: ah.ok_or(Syndrome::AddressHandle)?.address.clone(),
        length: 0,
        data: Vec::new(),
        target: Vec::new(),
    };
    let is_inline = wqe::IS_INLINE.is_set(wqe);
    let (room, limit) = match message.operation {
        operation::SEND => (wqe::DATA, MTU),
        operation::READ | operation::WRITE if qp.kind == SRD && !is_inline => {
            (wqe::RDMA_LOCAL, MAX_RDMA_SIZE)
        }
        _ => return Err(Syndrome::Unsupported),
    };
    let size = wqe::COUNT.get(wqe) * if is_inline { 1 } else { SEGMENT_SIZE.into() };
    let used = usize::try_from(size)
        .ok()
        .and_then(|size| room.bytes(wqe).get(..size));
    let used = used.ok_or(Syndrome::Unsupported)?;
    if is_inline {
        (message.length, message.data) = (size, used.to_vec());
        return Ok(message);
    }
    let segments: Vec<_> = used.chunks(SEGMENT_SIZE.into()).map(segment_in).collect();
    message.length = total_length(&segments);
    require(message.length <= limit, Syndrome::LocalLength)?;
    if message.operation == operation::READ {
        message.target = card.resolve(qp.pd, &segments, Access::LocalWrite)?;
    } else {
        message.data = memory.gather(&card.resolve(qp.pd, &segments, Access::LocalRead)?)?;
    }
    Ok(message)
}

/// Has the peer carry out a message, and counts it. A UD QP learns nothing of what became of it.
fn deliver(
    cards: &mut [Card],
    own: usize,
    memory: &GuestMemory,
    message: &Message,
) -> Result<(), Syndrome> {
    let peer = cards
        .iter()
        .position(|card| message.destination == address_of(card.host));
    let result = peer
        .ok_or(Syndrome::Unresponsive)
        .and_then(|peer| respond(&mut cards[peer], memory, message));
    match (peer, result) {
        (Some(peer), Ok(())) => {
            counters_of(&mut cards[peer].counters, message.operation)
                .served
                .add(message.length);
            let (from, to) = if message.operation == operation::READ {
                (peer, own)
            } else {
                (own, peer)
            };
            cards[from].counters.transmitted.add(message.length);
            cards[to].counters.received.add(message.length);
        }
        _ if message.kind == SRD => return result,
        (Some(peer), _) => cards[peer].counters.drops += 1,
        (None, _) => {}
    }
    counters_of(&mut cards[own].counters, message.operation)
        .requested
        .add(message.length);
    Ok(())
}

/// Checks the responder's side of a message, and moves its data.
fn respond(card: &mut Card, memory: &GuestMemory, message: &Message) -> Result<(), Syndrome> {
    let qp = card.qps.get(wqe::QP.get(message.wqe)).ok().filter(|qp| {
        matches!(qp.state, state::RTR | state::RTS)
            && qp.kind == message.kind
            && qp.qkey == wqe::QKEY.get(message.wqe)
    });
    let pd = qp.ok_or(Syndrome::RemoteQp)?.pd;
    let remote = Segment {
        length: message.length,
        ..segment_in(wqe::RDMA_REMOTE.bytes(message.wqe))
    };
    let resolve = |access| {
        card.resolve(pd, &[remote], access)
            .map_err(|_| Syndrome::RemoteAccess)
    };
    match message.operation {
        operation::READ => memory.scatter(
            &message.target,
            &memory.gather(&resolve(Access::RemoteRead)?)?,
        )?,
        operation::WRITE => {
            let spans = resolve(Access::RemoteWrite)?;
            if wqe::HAS_IMMEDIATE.is_set(message.wqe) {
                receive(card, memory, message, &[])?;
            }
            memory.scatter(&spans, &message.data)?;
        }
        _ if message.kind == UD => receive(
            card,
            memory,
            message,
            &[&ROUTING_HEADER[..], &message.data].concat(),
        )?,
        _ => receive(card, memory, message, &message.data)?,
    }
    Ok(())
}

/// Uses up a receive WQE for a message, and puts `data` into its buffers. Fails with the requester's error.
fn receive(
    card: &mut Card,
    memory: &GuestMemory,
    message: &Message,
    data: &[u8],
) -> Result<(), Syndrome> {
    let qpn = wqe::QP.get(message.wqe);
    let qp = card.qps.get_mut(qpn).map_err(|_| Syndrome::RemoteQp)?;
    let taken = qp.take_receive(memory).ok_or(Syndrome::ReceiverNotReady)?;
    let (pd, cqn) = (qp.pd, qp.receive_cq);
    let result = require(
        data.len() as u64 <= total_length(&taken.segments),
        Syndrome::LocalLength,
    )
    .and_then(|()| {
        Ok(memory.scatter(
            &card.resolve(pd, &taken.segments, Access::LocalWrite)?,
            data,
        )?)
    });

    let (ah, mut entry) = (card.find_ah(pd, &message.source), [0; 64]);
    let length = message.length.max(data.len() as u64);
    let values = [
        (cqe::ID, taken.id),
        (cqe::OPERATION, message.operation),
        (cqe::LENGTH, length),
        (cqe::AH, ah.unwrap_or(NO_AH)),
        (cqe::SOURCE_QP, message.source_qp),
        (cqe::HAS_IMMEDIATE, wqe::HAS_IMMEDIATE.get(message.wqe)),
        (cqe::IMMEDIATE, wqe::IMMEDIATE.get(message.wqe)),
    ];
    fill(&mut entry, &values);
    if message.operation == operation::WRITE {
        cqe::WRITE_LENGTH_HIGH.set(&mut entry, length >> 16);
    } else if ah.is_none() && card.cqs.get(cqn).is_ok_and(|cq| cq.reports_source) {
        cqe::SOURCE_ADDRESS.put(&mut entry, &message.source);
    }
    card.complete(memory, qpn, Side::Receive, result, entry);
    result.map_err(|syndrome| match syndrome {
        Syndrome::LocalLength => Syndrome::RemoteLength,
        _ => Syndrome::RemoteReceive,
    })
}
