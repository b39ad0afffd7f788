//! Queue pairs: their states, and the rings from which their WQEs are taken.

use std::net::Ipv6Addr;
use std::time::Duration;

use super::buffer::{Buffer, Umems};
use super::caps::MAX_RECEIVE_WQE;
use super::errors::{Status, Syndrome, require};
use super::field::Field;
use super::formats::{SEGMENT, control};
use super::ifc::{ads, any_in, create_qp_in, opcode, qpc, query_qp_out, rst2init_qp_in};
use super::roce;
use crate::memory::{Fault, GuestMemory};

/// The size of a slot of the send ring. A WQE takes one or more.
const BLOCK: u64 = 64;

// The offsets of the counters in a QP's doorbell record.
const RECEIVE_COUNTER: u64 = 0;
const SEND_COUNTER: u64 = 4;

/// The QP's receive WQEs are in its own ring: `MLX5_NON_ZERO_RQ`.
const OWN_RING: u64 = 0;
/// The QP's receive WQEs are in an SRQ: `MLX5_SRQ_RQ`.
pub const SHARED: u64 = 1;
/// The QP has no receive WQEs: `MLX5_ZERO_LEN_RQ`.
pub const NO_RING: u64 = 3;

/// The options for enhanced connection establishment (ECE) that the card offers: a version in the top bits, and two
/// options that change nothing.
const ECE_OPTIONS: u64 = 0x1000_0003;

/// A field of the QP's path to its peer.
pub const fn path(field: Field) -> Field {
    field.within(qpc::PRIMARY_ADDRESS_PATH)
}

// The fields that the first step into each state takes from its command.
const INIT_FIELDS: &[Field] = &[
    path(ads::PKEY_INDEX),
    path(ads::VHCA_PORT_NUM),
    qpc::PM_STATE,
    qpc::Q_KEY,
    qpc::RRE,
    qpc::RWE,
    qpc::RAE,
];
const RTR_FIELDS: &[Field] = &[
    qpc::MTU,
    qpc::LOG_MSG_MAX,
    qpc::REMOTE_QPN,
    qpc::LOG_RRA_MAX,
    qpc::MIN_RNR_NAK,
    qpc::NEXT_RCV_PSN,
    path(ads::RLID),
    path(ads::MLID),
    path(ads::SL),
    path(ads::STAT_RATE),
    path(ads::GRH),
    path(ads::RGID_RIP),
    roce::mac(path(ads::RMAC_47_32)),
    path(ads::SRC_ADDR_INDEX),
    path(ads::HOP_LIMIT),
    path(ads::TCLASS),
    path(ads::FLOW_LABEL),
];
const RTS_FIELDS: &[Field] = &[
    path(ads::ACK_TIMEOUT),
    qpc::RETRY_COUNT,
    qpc::RNR_RETRY,
    qpc::LOG_SRA_MAX,
    qpc::NEXT_SEND_PSN,
];

/// The field that each bit of a command's mask adds to those: `MLX5_QP_OPTPAR_*`.
const OPTIONAL_FIELDS: [(u64, Field); 6] = [
    (1, qpc::RRE),
    (2, qpc::RAE),
    (3, qpc::RWE),
    (4, path(ads::PKEY_INDEX)),
    (5, qpc::Q_KEY),
    (6, qpc::MIN_RNR_NAK),
];

/// A QP's transport service.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Service {
    /// RC.
    Reliable,
    /// UC.
    Unreliable,
    /// UD, and the GSI QP.
    Datagram,
    /// DC: an initiator, or a target.
    Dynamic,
    /// An Ethernet send or receive queue.
    Frames,
    /// A QP of the kernel's that has no peer: the one for UMRs, and QP 0, since there is no subnet manager.
    Local,
}

impl Service {
    /// Whether the peer acknowledges each message.
    pub fn is_reliable(self) -> bool {
        matches!(self, Self::Reliable | Self::Dynamic)
    }
}

/// A QP's state: `MLX5_QP_STATE_*`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// It has no WQEs.
    Reset = 0,
    /// It is not connected yet.
    Init = 1,
    /// It receives.
    ReadyToReceive = 2,
    /// It receives and sends.
    ReadyToSend = 3,
    /// It receives, and flushes its send WQEs. An RC QP is never in this state.
    SendError = 4,
    /// It flushes all its WQEs.
    Error = 6,
}

/// A receive WQE that has been taken from its queue.
pub struct Receive {
    /// What its completion calls it.
    pub index: u64,
    /// The protection domain of its keys.
    pub pd: u64,
    /// Its data segments.
    pub segments: Vec<u8>,
}

/// A send WQE.
pub struct Request {
    /// What its completion calls it.
    pub index: u64,
    /// The slots that it takes in the ring.
    pub blocks: u64,
    /// Its segments. There are none if its stated size is impossible.
    pub wqe: Vec<u8>,
}

/// The number of slots that the guest has filled and the card has not taken. The guest counts in 16 bits.
pub fn outstanding(posted: u64, taken: u64, size: u64) -> Result<u64, Fault> {
    Some(posted.wrapping_sub(taken) & 0xffff)
        .filter(|&count| count <= size)
        .ok_or(Fault)
}

/// A queue pair. Its buffer holds the receive ring, and then the send ring.
pub struct Qp {
    context: Vec<u8>,
    buffer: Buffer,
    record: Buffer,
    sent: u64,
    received: u64,
    /// Its transport service.
    pub service: Service,
    /// Whether it is the GSI QP, which peers know as number 1.
    pub is_gsi: bool,
    /// The ECE options that both it and its peer have.
    pub ece: u64,
    /// Its state.
    pub state: State,
    /// Whether a message has arrived since it was reset.
    pub has_received: bool,
    /// How the next send WQE will fail if its peer goes on as it does, and since when the peer has done so.
    pub stalled: Option<(Syndrome, Duration)>,
}

impl Qp {
    /// The QP that a `CREATE_QP` describes.
    pub fn new(command: &[u8], umems: Umems) -> Result<Self, Status> {
        let (service, is_gsi) = match qpc::ST.within(create_qp_in::QPC).get(command) {
            0x0 => (Service::Reliable, false),
            0x1 => (Service::Unreliable, false),
            0x2 => (Service::Datagram, false),
            0x5 => (Service::Dynamic, false),
            0x8 => (Service::Datagram, true),
            0x7 | 0xc => (Service::Local, false),
            _ => return Err(Status::BadParameter),
        };
        Ok(Self {
            is_gsi,
            ..Self::of_service(service, command, umems)?
        })
    }

    /// The same, with a service that the command does not name.
    pub fn of_service(service: Service, command: &[u8], umems: Umems) -> Result<Self, Status> {
        let context = create_qp_in::QPC.bytes(command);
        let buffer = if create_qp_in::WQ_UMEM_VALID.is_set(command) {
            umems.buffer(
                create_qp_in::WQ_UMEM_ID.get(command),
                create_qp_in::WQ_UMEM_OFFSET.get(command),
            )?
        } else {
            let list = create_qp_in::PAS.bytes(command);
            Buffer::listed(
                list,
                qpc::LOG_PAGE_SIZE.get(context),
                qpc::PAGE_OFFSET.get(context),
            )
        };
        let qp = Self {
            context: context.to_vec(),
            buffer,
            record: umems.record(
                context,
                [qpc::DBR_UMEM_VALID, qpc::DBR_UMEM_ID, qpc::DBR_ADDR],
            )?,
            sent: 0,
            received: 0,
            service,
            is_gsi: false,
            ece: ECE_OPTIONS,
            state: State::Reset,
            has_received: false,
            stalled: None,
        };
        require(
            qp.receive_slots() == 0 || qp.receive_stride() <= MAX_RECEIVE_WQE,
            Status::BadParameter,
        )?;
        let size = qp.receive_slots() * qp.receive_stride() + qp.send_slots() * BLOCK;
        Ok(Self {
            buffer: qp.buffer.holding(size)?,
            ..qp
        })
    }

    /// A field of its context.
    pub fn get(&self, field: Field) -> u64 {
        field.get(&self.context)
    }

    /// The GID in its path.
    pub fn peer_gid(&self) -> Ipv6Addr {
        roce::gid(path(ads::RGID_RIP), &self.context)
    }

    /// The number of its SRQ.
    pub fn srq(&self) -> Option<u64> {
        (self.get(qpc::RQ_TYPE) == SHARED).then(|| self.get(qpc::SRQN_RMPN_XRQN))
    }

    /// The CQs on which it can have completions.
    pub fn cqs(&self) -> impl Iterator<Item = u64> {
        let receives = self.receive_slots() > 0 || self.srq().is_some();
        let send = (self.send_slots() > 0).then(|| self.get(qpc::CQN_SND));
        send.into_iter()
            .chain(receives.then(|| self.get(qpc::CQN_RCV)))
    }

    /// The size of its own receive ring.
    pub fn receive_slots(&self) -> u64 {
        u64::from(self.get(qpc::RQ_TYPE) == OWN_RING) << self.get(qpc::LOG_RQ_SIZE)
    }

    fn receive_stride(&self) -> u64 {
        (SEGMENT as u64) << self.get(qpc::LOG_RQ_STRIDE)
    }

    fn send_slots(&self) -> u64 {
        u64::from(self.get(qpc::NO_SQ) == 0) << self.get(qpc::LOG_SQ_SIZE)
    }

    /// Answers `QUERY_QP`.
    pub fn query(&self, reply: &mut [u8]) {
        query_qp_out::QPC.put(reply, &self.context);
        qpc::STATE
            .within(query_qp_out::QPC)
            .set(reply, self.state as u64);
    }

    /// Forgets its WQEs.
    pub fn reset(&mut self) {
        (self.state, self.sent, self.received) = (State::Reset, 0, 0);
        (self.has_received, self.stalled) = (false, None);
    }

    /// Follows a command that leads to a working state.
    pub fn advance(&mut self, transition: u64, command: &[u8]) -> Result<(), Status> {
        let (state, fields) = match (transition, self.state) {
            (opcode::RST2INIT_QP, State::Reset) => (State::Init, INIT_FIELDS),
            (opcode::INIT2INIT_QP, State::Init) => (State::Init, &[][..]),
            (opcode::INIT2RTR_QP, State::Init) => (State::ReadyToReceive, RTR_FIELDS),
            (opcode::RTR2RTS_QP, State::ReadyToReceive) => (State::ReadyToSend, RTS_FIELDS),
            (opcode::RTS2RTS_QP, State::ReadyToSend) | (opcode::SQERR2RTS_QP, State::SendError) => {
                (State::ReadyToSend, &[][..])
            }
            _ => return Err(Status::BadQpState),
        };
        let given = rst2init_qp_in::QPC.bytes(command);
        let mask = rst2init_qp_in::OPT_PARAM_MASK.get(command);
        let optional = OPTIONAL_FIELDS
            .iter()
            .filter(|(bit, _)| mask >> bit & 1 != 0);
        for field in fields.iter().chain(optional.map(|(_, field)| field)) {
            field.copy(given, &mut self.context);
        }
        // The kernel marks its own QPs, and only now gives the one for UMRs its PD. A DEVX context can do neither.
        if transition == opcode::RST2INIT_QP && !any_in::UID.is_set(command) {
            qpc::RLKY.copy(given, &mut self.context);
            if self.service == Service::Local {
                qpc::PD.copy(given, &mut self.context);
            }
        }
        if rst2init_qp_in::ECE.is_set(command) {
            self.ece &= rst2init_qp_in::ECE.get(command);
        }
        self.state = state;
        Ok(())
    }

    /// The number of slots of the send ring that wait for the card.
    pub fn posted_blocks(&self, memory: &GuestMemory) -> Result<u64, Fault> {
        outstanding(
            self.record.counter(memory, SEND_COUNTER)?,
            self.sent,
            self.send_slots(),
        )
    }

    /// The next send WQE, when `posted` slots wait. It stays in the ring until [`Qp::retire`].
    pub fn next_request(&self, memory: &GuestMemory, posted: u64) -> Result<Request, Fault> {
        let block = |number: u64| {
            let slot = (self.sent + number)
                .checked_rem(self.send_slots())
                .ok_or(Fault)?;
            self.buffer.read(
                memory,
                self.receive_slots() * self.receive_stride() + slot * BLOCK,
                BLOCK,
            )
        };
        let mut wqe = block(0)?;
        let size = control::SEGMENTS.get(&wqe) * SEGMENT as u64;
        let size = if size <= posted * BLOCK { size } else { 0 };
        let blocks = size.div_ceil(BLOCK).max(1);
        for number in 1..blocks {
            wqe.extend(block(number)?);
        }
        wqe.truncate(usize::try_from(size).map_err(|_| Fault)?);
        Ok(Request {
            index: self.sent,
            blocks,
            wqe,
        })
    }

    /// Moves past a send WQE.
    pub fn retire(&mut self, request: &Request) {
        self.sent += request.blocks;
        self.stalled = None;
    }

    /// Takes the next WQE of its own receive ring, if one is posted.
    pub fn take_receive(&mut self, memory: &GuestMemory) -> Result<Option<Receive>, Fault> {
        let (index, slots, stride) = (self.received, self.receive_slots(), self.receive_stride());
        if slots == 0
            || outstanding(self.record.counter(memory, RECEIVE_COUNTER)?, index, slots)? == 0
        {
            return Ok(None);
        }
        let segments = self.buffer.read(memory, index % slots * stride, stride)?;
        self.received += 1;
        Ok(Some(Receive {
            index,
            pd: self.get(qpc::PD),
            segments,
        }))
    }
}
