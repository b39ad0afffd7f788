//! The admin commands, by which the driver makes and destroys objects.

use super::card::{AddressHandle, Card, Counters, OperationCounters};
use super::cq::{Cq, EventQueue};
use super::errors::Status;
use super::features;
use super::formats::{
    Entry, answer, command, create_ah, create_cq, created_cq, created_qp, get_feature, get_stats,
    modify_qp, object, opcode, reg_mr, registered_mr,
};
use super::layout::{Doorbell, Queue, SEND_QUEUE_SIZE};
use super::qp::Qp;
use super::region::Region;
use crate::errors::require;
use crate::field::fill;
use crate::memory::GuestMemory;

/// Runs a command, and gives its answer.
pub fn run(card: &mut Card, memory: &GuestMemory, command: &[u8]) -> Entry {
    let mut answer = [0; 64];
    answer::ID.set(&mut answer, command::ID.get(command));
    if let Err(status) = dispatch(card, memory, command, &mut answer) {
        answer::STATUS.set(&mut answer, status as u64);
    }
    answer
}

fn dispatch(
    card: &mut Card,
    memory: &GuestMemory,
    command: &[u8],
    answer: &mut Entry,
) -> Result<(), Status> {
    let (short, long) = (object::SHORT_IN.get(command), object::LONG_IN.get(command));
    let feature = get_feature::FEATURE.get(command);
    match command::OPCODE.get(command) {
        opcode::GET_FEATURE => features::describe(feature, card.host, answer)?,
        opcode::SET_FEATURE => require(feature == features::ASYNC_EVENTS, Status::Unsupported)?,
        opcode::GET_STATS => report_counters(&card.counters, command, answer)?,
        opcode::ALLOC_PD => object::SHORT_OUT.set(answer, card.pds.insert(())?),
        opcode::DEALLOC_PD => card.pds.remove(short)?,
        opcode::ALLOC_UAR => object::SHORT_OUT.set(answer, card.uars.insert(())?),
        opcode::DEALLOC_UAR => card.uars.remove(short)?,
        opcode::CREATE_EQ => object::SHORT_OUT.set(
            answer,
            card.events.queues.insert(EventQueue::new(command)?)?,
        ),
        opcode::DESTROY_EQ => card.events.queues.remove(short)?,
        opcode::CREATE_AH => object::SHORT_OUT.set(answer, create_ah(card, command)?),
        opcode::DESTROY_AH => destroy_ah(card, short)?,
        opcode::REG_MR => {
            card.pds.get(reg_mr::PD.get(command))?;
            let key = card.regions.insert(Region::new(memory, command)?)?;
            fill(
                answer,
                &[(registered_mr::LKEY, key), (registered_mr::RKEY, key)],
            );
        }
        opcode::DEREG_MR => card.regions.remove(long)?,
        opcode::CREATE_CQ => create_cq(card, command, answer)?,
        opcode::DESTROY_CQ => card.cqs.remove(short)?,
        opcode::CREATE_QP => create_qp(card, command, answer)?,
        opcode::MODIFY_QP => card
            .qps
            .get_mut(modify_qp::HANDLE.get(command))?
            .modify(command),
        opcode::QUERY_QP => card.qps.get(long)?.describe(answer),
        opcode::DESTROY_QP => card.qps.remove(long)?,
        _ => return Err(Status::Unsupported),
    }
    Ok(())
}

fn create_ah(card: &mut Card, command: &[u8]) -> Result<u64, Status> {
    let (pd, address) = (
        create_ah::PD.get(command),
        create_ah::ADDRESS.bytes(command).to_vec(),
    );
    card.pds.get(pd)?;
    let number = match card.find_ah(pd, &address) {
        Some(number) => number,
        None => card.ahs.insert(AddressHandle {
            pd,
            address,
            users: 0,
        })?,
    };
    card.ahs.get_mut(number)?.users += 1;
    Ok(number)
}

fn destroy_ah(card: &mut Card, number: u64) -> Result<(), Status> {
    let ah = card.ahs.get_mut(number)?;
    ah.users -= 1;
    if ah.users == 0 {
        card.ahs.remove(number)?;
    }
    Ok(())
}

fn create_cq(card: &mut Card, command: &[u8], answer: &mut Entry) -> Result<(), Status> {
    let cq = Cq::new(command)?;
    let (uar, eqn) = (cq.uar, cq.eqn);
    card.uars.get(uar)?;
    if let Some(eqn) = eqn {
        card.events.queues.get(eqn)?;
    }
    let (queue, number) = (Queue::Completion, card.cqs.insert(cq)?);
    let values = [
        (created_cq::NUMBER, number),
        (created_cq::DEPTH, create_cq::DEPTH.get(command)),
        (
            created_cq::DOORBELL,
            Doorbell { uar, queue, number }.offset(),
        ),
        (created_cq::HAS_DOORBELL, eqn.is_some().into()),
    ];
    fill(answer, &values);
    Ok(())
}

fn create_qp(card: &mut Card, command: &[u8], answer: &mut Entry) -> Result<(), Status> {
    let qp = Qp::new(command)?;
    let uar = qp.uar;
    card.pds.get(qp.pd)?;
    for cqn in [qp.send_cq, qp.receive_cq] {
        require(card.cqs.get(cqn)?.uar == uar, Status::BadParameter)?;
    }
    let number = card.qps.insert(qp)?;
    let doorbell = |queue| Doorbell { uar, queue, number }.offset();
    let values = [
        (created_qp::HANDLE, number),
        (created_qp::NUMBER, number),
        (created_qp::SQ_DOORBELL, doorbell(Queue::Send)),
        (created_qp::RQ_DOORBELL, doorbell(Queue::Receive)),
        (created_qp::SQ_OFFSET, number * SEND_QUEUE_SIZE),
    ];
    fill(answer, &values);
    Ok(())
}

/// The answer is `efa_admin_basic_stats`, or that for messages, reads or writes, as the command's type says.
fn report_counters(counters: &Counters, command: &[u8], answer: &mut Entry) -> Result<(), Status> {
    let Counters {
        transmitted,
        received,
        sends,
        ..
    } = counters;
    let rdma = |it: OperationCounters| {
        vec![
            it.requested.count,
            it.requested.bytes,
            it.errors,
            it.served.bytes,
        ]
    };
    let values = match get_stats::TYPE.get(command) {
        0 => vec![
            transmitted.bytes,
            transmitted.count,
            received.bytes,
            received.count,
            counters.drops,
        ],
        1 => vec![
            sends.requested.bytes,
            sends.requested.count,
            sends.served.bytes,
            sends.served.count,
        ],
        2 => rdma(counters.reads),
        3 => rdma(counters.writes),
        _ => return Err(Status::Unsupported),
    };
    let bytes: Vec<_> = values.into_iter().flat_map(u64::to_le_bytes).collect();
    answer::BODY.put(answer, &bytes);
    Ok(())
}
