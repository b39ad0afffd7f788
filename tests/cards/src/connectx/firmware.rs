//! The firmware's commands.

use super::buffer::{Umem, Umems};
use super::card::Card;
use super::cq::Cq;
use super::eq::Eq;
use super::errors::{Status, require};
use super::formats::Event;
use super::ifc::{
    alloc_memic_in, alloc_memic_out, any_in, any_out, create_umem_in, destroy_flow_group_in,
    destroy_flow_table_in, general_obj_in_cmd_hdr, opcode, qpc, query_issi_out,
    query_vport_state_out,
};
use super::key::Key;
use super::qp::{Qp, Service};
use super::srq::Srq;
use super::{caps, dct, ethernet, port};
use crate::bus::Bus;

// The modifiers of `MODIFY_CQ`.
const MODERATE: u64 = 0;
const RESIZE: u64 = 1;

/// Runs a command. `reply` is zeroed, and as long as the guest has asked for.
pub fn execute(card: &mut Card, bus: Bus, command: &[u8], reply: &mut [u8]) {
    let result = match create(card, command) {
        Ok(number) => {
            any_out::QPN.set(reply, number);
            if let Ok(qp) = card.qps.get(number) {
                any_out::ECE.set(reply, qp.ece);
            }
            Ok(())
        }
        Err(Status::UnknownCommand) => operate(card, bus, command, reply),
        Err(status) => Err(status),
    };
    if let Err(status) = result {
        any_out::STATUS.set(reply, status as u64);
    }
}

/// Runs a command that makes an object, and gives its number.
fn create(card: &mut Card, command: &[u8]) -> Result<u64, Status> {
    let umems = Umems::of(&card.umems, command);
    match any_in::OPCODE.get(command) {
        opcode::ALLOC_PD => card.pds.insert(()),
        opcode::ALLOC_UAR => card.uars.insert(()),
        opcode::CREATE_UCTX => card.contexts.insert(()),
        opcode::ALLOC_Q_COUNTER | opcode::ALLOC_XRCD | opcode::CREATE_XRC_SRQ => {
            card.placeholders.insert(())
        }
        opcode::CREATE_UMEM => {
            let owner = any_in::UID.get(command);
            card.contexts.get(owner)?;
            card.umems
                .insert(Umem::new(owner, create_umem_in::UMEM.bytes(command)))
        }
        opcode::CREATE_EQ => card.events.queues.insert(Eq::new(command)?),
        opcode::CREATE_MKEY => {
            let key = Key::new(command, umems)?;
            card.pds.get(key.pd())?;
            card.keys.insert(key)
        }
        opcode::CREATE_CQ => {
            let cq = Cq::new(command, umems)?;
            card.events.queues.get(cq.eq())?;
            card.uars.get(cq.uar())?;
            card.cqs.insert(cq)
        }
        opcode::CREATE_RMP => {
            let srq = Srq::new(command, umems)?;
            card.pds.get(srq.pd())?;
            card.srqs.insert(srq)
        }
        opcode::CREATE_QP => add_qp(card, Qp::new(command, umems)?),
        opcode::CREATE_DCT => add_qp(card, dct::new(command, umems)?),
        opcode::CREATE_SQ => add_qp(card, ethernet::send_queue(command, umems)?),
        opcode::CREATE_RQ => add_qp(card, ethernet::receive_queue(command, umems)?),
        opcode::ALLOC_TRANSPORT_DOMAIN
        | opcode::CREATE_TIR
        | opcode::CREATE_TIS
        | opcode::CREATE_RQT
        | opcode::CREATE_FLOW_TABLE
        | opcode::CREATE_FLOW_GROUP => card.steering.insert(()),
        opcode::CREATE_GENERAL_OBJECT => {
            let kind = general_obj_in_cmd_hdr::OBJ_TYPE.get(command);
            require(kind == caps::RESERVED_QPN, Status::BadParameter)?;
            card.reserved_qpns.insert(())
        }
        _ => Err(Status::UnknownCommand),
    }
}

/// Adds a QP, if the objects that it names exist.
fn add_qp(card: &mut Card, qp: Qp) -> Result<u64, Status> {
    // Neither the QP for UMRs nor the queue that drops frames has a PD.
    if !matches!(qp.service, Service::Local | Service::Frames) {
        card.pds.get(qp.get(qpc::PD))?;
    }
    qp.cqs().try_for_each(|cq| card.cqs.get(cq).map(drop))?;
    qp.srq().map(|srq| card.srqs.get(srq)).transpose()?;
    card.qps.insert(qp)
}

/// Runs any other command.
fn operate(card: &mut Card, bus: Bus, command: &[u8], reply: &mut [u8]) -> Result<(), Status> {
    let (modifier, number) = (any_in::OP_MOD.get(command), any_in::QPN.get(command));
    match any_in::OPCODE.get(command) {
        // The card needs no pages of the host's, has nothing to configure, is in no bond, and counts no errors.
        opcode::NOP
        | opcode::ENABLE_HCA
        | opcode::SET_ISSI
        | opcode::QUERY_PAGES
        | opcode::MANAGE_PAGES
        | opcode::SET_HCA_CAP
        | opcode::INIT_HCA
        | opcode::TEARDOWN_HCA
        | opcode::QUERY_LAG
        | opcode::QUERY_Q_COUNTER => {}
        // Every frame goes to one queue, whatever these say.
        opcode::MODIFY_NIC_VPORT_CONTEXT
        | opcode::MODIFY_TIR
        | opcode::MODIFY_RQT
        | opcode::SET_FLOW_TABLE_ROOT
        | opcode::MODIFY_FLOW_TABLE
        | opcode::SET_FLOW_TABLE_ENTRY
        | opcode::DELETE_FLOW_TABLE_ENTRY => {}
        // The driver proposes a place that is free.
        opcode::ALLOC_MEMIC => alloc_memic_out::MEMIC_START_ADDR
            .set(reply, alloc_memic_in::RANGE_START_ADDR.get(command)),
        opcode::DEALLOC_MEMIC => {}
        opcode::DISABLE_HCA => card.reset(),
        opcode::QUERY_ISSI => query_issi_out::SUPPORTED_ISSI_DW0.set(reply, 1 << 1),
        opcode::QUERY_HCA_CAP => caps::query(card.port.link, modifier, reply),
        opcode::QUERY_ADAPTER => caps::query_adapter(reply),

        opcode::QUERY_HCA_VPORT_CONTEXT => card.port.query(reply),
        opcode::MODIFY_HCA_VPORT_CONTEXT => card.port.modify(command),
        opcode::QUERY_HCA_VPORT_GID => card.port.query_gid(command, reply),
        opcode::QUERY_HCA_VPORT_PKEY => port::query_p_key(command, reply),
        opcode::QUERY_VPORT_COUNTER => card.port.query_counters(reply),
        opcode::ACCESS_REG => port::access_register(&mut card.port, command, reply)?,
        opcode::QUERY_VPORT_STATE => query_vport_state_out::STATE.set(reply, 1),
        opcode::QUERY_NIC_VPORT_CONTEXT => card.port.query_ethernet(reply),
        opcode::SET_ROCE_ADDRESS => card.port.gids.set(command)?,
        opcode::QUERY_ROCE_ADDRESS => card.port.gids.query(command, reply),

        opcode::QUERY_MKEY => card.keys.get(number)?.query(reply),
        opcode::QUERY_CQ => card.cqs.get(number)?.query(reply),
        opcode::QUERY_RMP => card.srqs.get(number)?.query(reply),
        opcode::QUERY_DCT => dct::query(card.qps.get(number)?, reply),
        opcode::QUERY_QP => card.qps.get(number)?.query(reply),

        opcode::MODIFY_CQ if modifier == MODERATE => card.cqs.get(number).map(drop)?,
        opcode::MODIFY_CQ => {
            require(modifier == RESIZE, Status::BadParameter)?;
            let umems = Umems::of(&card.umems, command);
            card.cqs
                .get_mut(number)?
                .resize(bus.memory, command, umems)?;
        }
        opcode::MODIFY_RMP => card.srqs.get_mut(number)?.modify(command),
        transition @ (opcode::RST2INIT_QP
        | opcode::INIT2INIT_QP
        | opcode::INIT2RTR_QP
        | opcode::RTR2RTS_QP
        | opcode::RTS2RTS_QP
        | opcode::SQERR2RTS_QP) => {
            let qp = card.qps.get_mut(number)?;
            qp.advance(transition, command)?;
            any_out::ECE.set(reply, qp.ece);
        }
        opcode::MODIFY_SQ | opcode::MODIFY_RQ => ethernet::modify(card, bus, number, command)?,
        opcode::DRAIN_DCT => {
            card.qps.get_mut(number)?.reset();
            card.raise(bus, Event::TargetDrained, number);
        }
        opcode::TO_RST_QP => card.qps.get_mut(number)?.reset(),
        opcode::TO_ERR_QP => {
            card.qps.get(number)?;
            card.fail(bus, number, None);
        }

        opcode::DEALLOC_PD => card.pds.remove(number)?,
        opcode::DEALLOC_UAR => card.uars.remove(number)?,
        opcode::DESTROY_UCTX => card.contexts.remove(number)?,
        opcode::DEALLOC_Q_COUNTER | opcode::DEALLOC_XRCD | opcode::DESTROY_XRC_SRQ => {
            card.placeholders.remove(number)?
        }
        opcode::DESTROY_EQ => card.events.queues.remove(number)?,
        opcode::DESTROY_MKEY => card.keys.remove(number)?,
        opcode::DESTROY_QP | opcode::DESTROY_DCT | opcode::DESTROY_SQ | opcode::DESTROY_RQ => {
            card.qps.remove(number)?
        }
        opcode::DEALLOC_TRANSPORT_DOMAIN
        | opcode::DESTROY_TIR
        | opcode::DESTROY_TIS
        | opcode::DESTROY_RQT => card.steering.remove(number)?,
        opcode::DESTROY_FLOW_TABLE => card
            .steering
            .remove(destroy_flow_table_in::TABLE_ID.get(command))?,
        opcode::DESTROY_FLOW_GROUP => card
            .steering
            .remove(destroy_flow_group_in::GROUP_ID.get(command))?,
        opcode::DESTROY_GENERAL_OBJECT => card.reserved_qpns.remove(number)?,
        opcode::DESTROY_UMEM => {
            require(!card.umems.get(number)?.is_in_use(), Status::InUse)?;
            card.umems.remove(number)?;
        }
        opcode::DESTROY_CQ => {
            let user = card.qps.find(|qp| qp.cqs().any(|cq| cq == number));
            require(user.is_none(), Status::InUse)?;
            card.cqs.remove(number)?;
        }
        opcode::DESTROY_RMP => {
            let user = card.qps.find(|qp| qp.srq() == Some(number));
            require(user.is_none(), Status::InUse)?;
            card.srqs.remove(number)?;
        }
        _ => return Err(Status::UnknownCommand),
    }
    Ok(())
}
