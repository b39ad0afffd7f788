//! The netdev's send and receive queues, and the frames between them.
//!
//! The ports are on a hub, and the card ignores the driver's steering rules: every frame reaches every other card's
//! first receive queue, and Linux drops what is not for it. Such a queue is half a QP, and the card keeps it as one.

use super::buffer::Umems;
use super::card::Card;
use super::errors::{Status, Syndrome, require};
use super::field::{Field, fill};
use super::formats::{Completed, ETHERNET_HEADER, SEGMENT, control, cqe, ethernet, operation};
use super::ifc::{create_qp_in, create_sq_in, qpc, sqc, wq};
use super::qp::{NO_RING, Qp, Service, State};
use super::{checksum, segments};
use crate::bus::Bus;

/// The work queue in `CREATE_SQ` and `CREATE_RQ`.
const QUEUE: Field = sqc::WQ.within(create_sq_in::CTX);

// The states of a queue: `MLX5_SQC_STATE_*`.
const RESET: u64 = 0;
const READY: u64 = 1;

/// Where a QP's context has the fields that it shares with a work queue.
const SHARED_FIELDS: [(Field, Field); 7] = [
    (wq::PD, qpc::PD),
    (wq::UAR_PAGE, qpc::UAR_PAGE),
    (wq::LOG_WQ_PG_SZ, qpc::LOG_PAGE_SIZE),
    (wq::PAGE_OFFSET, qpc::PAGE_OFFSET),
    (wq::DBR_ADDR, qpc::DBR_ADDR),
    (wq::DBR_UMEM_VALID, qpc::DBR_UMEM_VALID),
    (wq::DBR_UMEM_ID, qpc::DBR_UMEM_ID),
];

/// The queue that a `CREATE_SQ` describes.
pub fn send_queue(command: &[u8], umems: Umems) -> Result<Qp, Status> {
    let log_size = wq::LOG_WQ_SZ.within(QUEUE).get(command);
    let shape = [(qpc::LOG_SQ_SIZE, log_size), (qpc::RQ_TYPE, NO_RING)];
    queue(command, umems, &shape)
}

/// The queue that a `CREATE_RQ` describes.
pub fn receive_queue(command: &[u8], umems: Umems) -> Result<Qp, Status> {
    let given = QUEUE.bytes(command);
    let log_segments = wq::LOG_WQ_STRIDE
        .get(given)
        .saturating_sub(SEGMENT.ilog2().into());
    let shape = [
        (qpc::LOG_RQ_SIZE, wq::LOG_WQ_SZ.get(given)),
        (qpc::LOG_RQ_STRIDE, log_segments),
        (qpc::NO_SQ, 1),
    ];
    queue(command, umems, &shape)
}

/// Rewrites the command as a `CREATE_QP` whose rings have this `shape`.
fn queue(command: &[u8], umems: Umems, shape: &[(Field, u64)]) -> Result<Qp, Status> {
    let (given, mut context) = (QUEUE.bytes(command), create_qp_in::QPC.zeros());
    let cq = sqc::CQN.within(create_sq_in::CTX).get(command);
    fill(&mut context, shape);
    fill(&mut context, &[(qpc::CQN_SND, cq), (qpc::CQN_RCV, cq)]);
    for (from, to) in SHARED_FIELDS {
        to.set(&mut context, from.get(given));
    }
    let mut rewritten = create_qp_in::PAS.ending_in(wq::PAS.bytes(given));
    create_qp_in::QPC.put(&mut rewritten, &context);
    for (from, to) in [
        (wq::WQ_UMEM_VALID, create_qp_in::WQ_UMEM_VALID),
        (wq::WQ_UMEM_ID, create_qp_in::WQ_UMEM_ID),
        (wq::WQ_UMEM_OFFSET, create_qp_in::WQ_UMEM_OFFSET),
    ] {
        to.set(&mut rewritten, from.get(given));
    }
    Qp::of_service(Service::Frames, &rewritten, umems)
}

/// Follows `MODIFY_SQ` or `MODIFY_RQ`, which have their context where `CREATE_SQ` does.
pub fn modify(card: &mut Card, bus: Bus, number: u64, command: &[u8]) -> Result<(), Status> {
    let queue = card.qps.get_mut(number)?;
    require(queue.service == Service::Frames, Status::NoSuchObject)?;
    match sqc::STATE.within(create_sq_in::CTX).get(command) {
        RESET => queue.reset(),
        READY => queue.state = State::ReadyToSend,
        _ => card.fail(bus, number, None),
    }
    Ok(())
}

/// Sends the frame in a WQE of `cards[own]`, whose keys are in `pd`, and gives its length. The card does not segment.
pub fn transmit(
    cards: &mut [Card],
    own: usize,
    bus: Bus,
    pd: u64,
    wqe: &[u8],
) -> Result<usize, Syndrome> {
    let malformed = Syndrome::LocalOperation;
    require(control::OPCODE.get(wqe) == operation::SEND, malformed)?;
    let segment = control::REST.bytes(wqe);
    let length = usize::try_from(ethernet::INLINE_LENGTH.get(segment)).map_err(|_| malformed)?;
    let (inline, after) = ethernet::INLINE
        .bytes(segment)
        .split_at_checked(length)
        .ok_or(malformed)?;
    let rest = segments::gather(&cards[own], bus.memory, pd, &after[after.len() % SEGMENT..])?;
    let mut frame = [inline, &rest].concat();
    if ethernet::WANTS_CHECKSUM.is_set(segment) {
        checksum::finish_transport(&mut frame);
    }
    for peer in (0..cards.len()).filter(|&peer| peer != own) {
        deliver(&mut cards[peer], bus, &frame);
    }
    Ok(frame.len())
}

/// Gives a frame to a card. It is lost, and the result is `None`, if there is no room for it.
fn deliver(card: &mut Card, bus: Bus, frame: &[u8]) -> Option<()> {
    // The driver also has a queue of one slot, for frames that it wants dropped.
    let number = card.qps.find(|queue| {
        queue.service == Service::Frames
            && queue.state == State::ReadyToSend
            && queue.receive_slots() > 1
    })?;
    let queue = card.qps.get_mut(number).ok()?;
    let receive = queue.take_receive(bus.memory).ok()??;
    if let Err(syndrome) = segments::scatter(card, bus.memory, &receive, frame) {
        card.fail_receive(bus, number, receive.index, syndrome);
        return None;
    }
    let packet = frame.get(ETHERNET_HEADER..).unwrap_or_default();
    let values = [
        (cqe::BYTE_COUNT, frame.len() as u64),
        (cqe::CHECKSUM, checksum::sum(packet)),
    ];
    card.complete(bus, number, receive.index, Completed::Send, &values);
    Some(())
}
