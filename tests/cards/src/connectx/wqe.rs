//! Turns a send WQE into a message.

use super::card::Card;
use super::errors::{Syndrome, require};
use super::field::fill;
use super::formats::{GRH_SIZE, atomic, av, control, grh, operation, remote};
use super::ifc::{ads, qpc};
use super::key::Keyed;
use super::message::{Address, GSI_QP, Message, Operation, Route};
use super::port::{MTU, Port};
use super::qp::{Qp, Service, path};
use super::segments;
use crate::memory::{GuestMemory, Span};

/// The bit of a WQE's Q_Key that asks for the QP's own.
const USE_OWN_Q_KEY: u64 = 1 << 31;
/// The GRH's code for an InfiniBand transport header.
const TRANSPORT_HEADER: u64 = 0x1b;

/// The message that a WQE of the QP `qpn` asks for, and the memory for the data of its answer.
pub fn decode(
    card: &Card,
    memory: &GuestMemory,
    qpn: u64,
    wqe: &[u8],
) -> Result<(Message, Vec<Span>), Syndrome> {
    let qp = card.qps.get(qpn).map_err(|_| Syndrome::LocalOperation)?;
    let (opcode, pd) = (control::OPCODE.get(wqe), qp.get(qpc::PD));
    let (route, rest) = route(&card.port, qp, control::REST.bytes(wqe));
    let target = |length| Keyed {
        key: remote::KEY.get(rest),
        address: remote::ADDRESS.get(rest),
        length,
    };
    let after_target = remote::REST.bytes(rest);
    let gather = |segments| segments::gather(memory, &card.keys, pd, segments);
    let targets = |segments, length| segments::targets(&card.keys, pd, segments, length);

    let (operation, payload, answer) = match (opcode, qp.service) {
        (_, Service::Local) => return Err(Syndrome::LocalOperation),
        (operation::SEND | operation::SEND_IMMEDIATE, _) => {
            (Operation::Send, gather(rest)?, Vec::new())
        }
        (
            operation::WRITE | operation::WRITE_IMMEDIATE,
            Service::Reliable | Service::Unreliable,
        ) => {
            let payload = gather(after_target)?;
            (
                Operation::Write(target(payload.len() as u64)),
                payload,
                Vec::new(),
            )
        }
        (operation::READ, Service::Reliable) => {
            let length = segments::capacity(after_target);
            (
                Operation::Read(target(length)),
                Vec::new(),
                targets(after_target, length)?,
            )
        }
        (operation::COMPARE_SWAP | operation::FETCH_ADD, Service::Reliable) => {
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
        from: Address {
            lid: card.port.lid,
            qpn: if qp.is_gsi { GSI_QP } else { qpn },
        },
        service: qp.service,
        route,
        operation,
        payload,
        immediate: has_immediate.then(|| control::IMMEDIATE.get(wqe)),
        solicited: control::SOLICITED.is_set(wqe),
    };
    Ok((message, answer))
}

/// Where a WQE goes, and its segments after those that say so.
fn route<'a>(port: &Port, qp: &Qp, segments: &'a [u8]) -> (Route, &'a [u8]) {
    if qp.service != Service::Datagram {
        let to = Address {
            lid: qp.get(path(ads::RLID)),
            qpn: qp.get(qpc::REMOTE_QPN),
        };
        return (
            Route {
                to,
                level: qp.get(path(ads::SL)),
                q_key: 0,
                grh: None,
            },
            segments,
        );
    }
    let (is_extended, q_key) = (av::EXTENDED.is_set(segments), av::Q_KEY.get(segments));
    let route = Route {
        to: Address {
            lid: av::LID.get(segments),
            qpn: av::QP.get(segments),
        },
        level: av::SL.get(segments),
        q_key: if q_key & USE_OWN_Q_KEY == 0 {
            q_key
        } else {
            qp.get(qpc::Q_KEY)
        },
        grh: (is_extended && av::HAS_GRH.is_set(segments)).then(|| global_header(port, segments)),
    };
    (
        route,
        if is_extended {
            av::REST
        } else {
            av::REST_IF_SHORT
        }
        .bytes(segments),
    )
}

fn global_header(port: &Port, vector: &[u8]) -> [u8; GRH_SIZE] {
    let mut header = [0; GRH_SIZE];
    let values = [
        (grh::VERSION, 6),
        (grh::TRAFFIC_CLASS, av::TRAFFIC_CLASS.get(vector)),
        (grh::FLOW_LABEL, av::FLOW_LABEL.get(vector)),
        (grh::NEXT_HEADER, TRANSPORT_HEADER),
        (grh::HOP_LIMIT, av::HOP_LIMIT.get(vector)),
    ];
    fill(&mut header, &values);
    grh::SOURCE.put(&mut header, &port.gid());
    grh::DESTINATION.put(&mut header, av::GID.bytes(vector));
    header
}
