//! Turns a send WQE into a message.

use super::card::Card;
use super::errors::{Syndrome, require};
use super::formats::{atomic, control, operation, remote};
use super::ifc::qpc;
use super::key::Keyed;
use super::message::{Message, Operation};
use super::port::MTU;
use super::qp::Service;
use super::{route, segments};
use crate::memory::{GuestMemory, Span};

/// The message that a WQE of the QP `qpn` asks for, and the memory for the data of its answer.
pub fn decode(
    card: &Card,
    memory: &GuestMemory,
    qpn: u64,
    wqe: &[u8],
) -> Result<(Message, Vec<Span>), Syndrome> {
    let qp = card.qps.get(qpn).map_err(|_| Syndrome::LocalOperation)?;
    let (opcode, pd) = (control::OPCODE.get(wqe), qp.get(qpc::PD));
    let (route, rest) = route::of_request(&card.port, qpn, qp, control::REST.bytes(wqe))?;
    let target = |length| Keyed {
        key: remote::KEY.get(rest),
        address: remote::ADDRESS.get(rest),
        length,
    };
    let after_target = remote::REST.bytes(rest);
    let gather = |segments| segments::gather(card, memory, pd, segments);
    let targets = |segments, length| segments::targets(&card.keys, pd, segments, length);

    let (operation, payload, answer) = match (opcode, qp.service) {
        (_, Service::Local) => return Err(Syndrome::LocalOperation),
        (operation::SEND | operation::SEND_IMMEDIATE, _) => {
            (Operation::Send, gather(rest)?, Vec::new())
        }
        (
            operation::WRITE | operation::WRITE_IMMEDIATE,
            Service::Reliable | Service::Dynamic | Service::Unreliable,
        ) => {
            let payload = gather(after_target)?;
            (
                Operation::Write(target(payload.len() as u64)),
                payload,
                Vec::new(),
            )
        }
        (operation::READ, Service::Reliable | Service::Dynamic) => {
            let length = segments::capacity(after_target);
            (
                Operation::Read(target(length)),
                Vec::new(),
                targets(after_target, length)?,
            )
        }
        (operation::COMPARE_SWAP | operation::FETCH_ADD, Service::Reliable | Service::Dynamic) => {
            let operand = atomic::SWAP_OR_ADD.get(after_target);
            let operation = match opcode {
                operation::FETCH_ADD => Operation::FetchAdd(target(8), operand),
                _ => Operation::CompareSwap(target(8), atomic::COMPARE.get(after_target), operand),
            };
            (
                operation,
                Vec::new(),
                targets(atomic::REST.bytes(after_target), 8)?,
            )
        }
        _ => return Err(Syndrome::LocalOperation),
    };
    require(
        qp.service != Service::Datagram || payload.len() as u64 <= MTU,
        Syndrome::LocalLength,
    )?;
    let has_immediate = matches!(
        opcode,
        operation::SEND_IMMEDIATE | operation::WRITE_IMMEDIATE
    );
    let message = Message {
        service: qp.service,
        route,
        operation,
        payload,
        immediate: has_immediate.then(|| control::IMMEDIATE.get(wqe)),
        solicited: control::SOLICITED.is_set(wqe),
    };
    Ok((message, answer))
}
