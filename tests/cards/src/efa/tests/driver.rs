//! A small driver for two cards. Like the real one, it has only their BARs and its own memory.

use std::time::Duration;

use crate::bus::{Bus, Cards};
use crate::efa::Network;
use crate::efa::bars::{
    ANSWERS_ADDRESS, ANSWERS_DEPTH, COMMANDS_ADDRESS, COMMANDS_DEPTH, COMMANDS_DOORBELL,
};
use crate::efa::features::address_of;
use crate::efa::formats::{
    ENTRY_SIZE, Entry, answer, command, control_buffer, cqe, create_ah, create_cq, create_eq,
    create_qp, created_cq, created_qp, modify_qp, object, opcode, receive, reg_mr, registered_mr,
    segment, wqe,
};
use crate::efa::layout::{DOORBELL_BAR, REGISTER_BAR, SEND_QUEUE_BAR};
use crate::efa::qp::state;
use crate::efa::region::Segment;
use crate::field::{Field, fill};
use crate::memory::GuestMemory;
use crate::pci::Register;

pub const PAGE: u64 = 4096;
/// The depth of every queue. It is small, so that the queues wrap.
pub const DEPTH: u64 = 4;
pub const QKEY: u64 = 0x1234;
pub const ALL_RIGHTS: u64 = 7;
/// Where each region starts, which is not at the start of a page.
pub const START: u64 = 0x7000_0100;
const CQE_SIZE: u64 = 32;

pub fn entry(values: &[(Field, u64)]) -> Entry {
    let mut entry = [0; 64];
    fill(&mut entry, values);
    entry
}

/// A QP in the state RTS, with what it needs.
#[derive(Default)]
pub struct Endpoint {
    pub card: usize,
    pub pd: u64,
    pub qpn: u64,
    pub send_doorbell: u64,
    pub cq_doorbell: u64,
    pub event_queue: u64,
    send_queue: u64,
    receive_queue: u64,
    receive_doorbell: u64,
    cq: u64,
    sent: u64,
    posted: u64,
    polled: u64,
}

/// A region of two pages, which are apart and out of order.
pub struct Memory {
    pub key: u64,
    pages: [u64; 2],
}

impl Memory {
    pub fn part(&self, offset: u64, length: u64) -> Segment {
        Segment {
            key: self.key,
            address: START + offset,
            length,
        }
    }

    fn address(&self, offset: u64) -> u64 {
        let offset = START % PAGE + offset;
        self.pages[usize::from(offset >= PAGE)] + offset % PAGE
    }
}

pub struct Driver {
    pub network: Network,
    pub memory: GuestMemory,
    free: u64,
    /// For each card: the addresses of its two admin queues, and the number of commands so far.
    admin: Vec<[u64; 3]>,
}

impl Driver {
    pub fn new() -> Self {
        let mut driver = Self {
            network: Network::new(2),
            memory: GuestMemory::anonymous(1 << 20),
            free: 0,
            admin: Vec::new(),
        };
        for card in 0..2 {
            let (commands, answers) = (driver.page(), driver.page());
            driver.admin.push([commands, answers, 0]);
            for (register, value) in [
                (COMMANDS_ADDRESS, commands),
                (COMMANDS_DEPTH, DEPTH),
                (ANSWERS_ADDRESS, answers),
                (ANSWERS_DEPTH, DEPTH),
            ] {
                driver.store(card, REGISTER_BAR, register, value);
            }
        }
        driver
    }

    pub fn page(&mut self) -> u64 {
        self.free += PAGE;
        self.free
    }

    /// Stores 32 bits.
    pub fn store(&mut self, card: usize, bar: usize, offset: u64, value: u64) {
        self.store_bytes(card, bar, offset, &value.to_le_bytes()[..4]);
    }

    pub fn store_bytes(&mut self, card: usize, bar: usize, offset: u64, data: &[u8]) {
        let bus = Bus {
            memory: &self.memory,
            now: Duration::ZERO,
        };
        self.network
            .write(bus, card, Register { bar, offset }, data);
    }

    /// Gives the answer, or its status.
    pub fn try_command(
        &mut self,
        card: usize,
        opcode: u64,
        mut entry: Entry,
    ) -> Result<Vec<u8>, u64> {
        let [commands, answers, count] = self.admin[card];
        self.admin[card][2] += 1;
        let slot = count % DEPTH * ENTRY_SIZE;
        fill(
            &mut entry,
            &[(command::OPCODE, opcode), (command::ID, count)],
        );
        self.memory.write(commands + slot, &entry).unwrap();
        self.store(card, REGISTER_BAR, COMMANDS_DOORBELL, count + 1);
        let answer = self.memory.read(answers + slot, ENTRY_SIZE).unwrap();
        assert_eq!(
            [answer::ID, answer::PHASE].map(|it| it.get(&answer)),
            [count, 1 - count / DEPTH % 2]
        );
        match answer::STATUS.get(&answer) {
            0 => Ok(answer),
            status => Err(status),
        }
    }

    pub fn command(&mut self, card: usize, opcode: u64, values: &[(Field, u64)]) -> Vec<u8> {
        self.try_command(card, opcode, entry(values)).unwrap()
    }

    /// Makes an object whose answer starts with its number.
    pub fn create(&mut self, card: usize, opcode: u64, values: &[(Field, u64)]) -> u64 {
        object::SHORT_OUT.get(&self.command(card, opcode, values))
    }

    /// Its CQ announces itself on vector 1. Its sends wait for a receive only if `rnr_retry` is 7.
    pub fn endpoint(&mut self, card: usize, kind: u64, rnr_retry: u64) -> Endpoint {
        let [cq, receive_queue, event_queue] = [(); 3].map(|()| self.page());
        let (pd, uar) = (
            self.create(card, opcode::ALLOC_PD, &[]),
            self.create(card, opcode::ALLOC_UAR, &[]),
        );
        let values = [
            (create_eq::ADDRESS, event_queue),
            (create_eq::DEPTH, DEPTH),
            (create_eq::ENTRY_WORDS, 4),
            (create_eq::VECTOR, 1),
        ];
        let eqn = self.create(card, opcode::CREATE_EQ, &values);
        let values = [
            (create_cq::ADDRESS, cq),
            (create_cq::DEPTH, DEPTH),
            (create_cq::ENTRY_WORDS, CQE_SIZE / 4),
            (create_cq::REPORTS_SOURCE, 1),
            (create_cq::HAS_EVENTS, 1),
            (create_cq::EQ, eqn),
            (create_cq::UAR, uar),
        ];
        let made_cq = self.command(card, opcode::CREATE_CQ, &values);
        let values = [
            (create_qp::PD, pd),
            (create_qp::TYPE, kind),
            (create_qp::UAR, uar),
            (create_qp::SEND_CQ, created_cq::NUMBER.get(&made_cq)),
            (create_qp::RECV_CQ, created_cq::NUMBER.get(&made_cq)),
            (create_qp::SQ_DEPTH, DEPTH),
            (create_qp::SQ_SIZE, DEPTH * ENTRY_SIZE),
            (create_qp::RQ_ADDRESS, receive_queue),
            (create_qp::RQ_SIZE, DEPTH * 16),
        ];
        let made_qp = self.command(card, opcode::CREATE_QP, &values);
        let qpn = created_qp::NUMBER.get(&made_qp);
        let values = [
            (modify_qp::HANDLE, qpn),
            (modify_qp::SETS_STATE, 1),
            (modify_qp::STATE, state::RTS),
            (modify_qp::SETS_QKEY, 1),
            (modify_qp::QKEY, QKEY),
            (modify_qp::SETS_RNR_RETRY, 1),
            (modify_qp::RNR_RETRY, rnr_retry),
        ];
        self.command(card, opcode::MODIFY_QP, &values);
        Endpoint {
            card,
            pd,
            qpn,
            cq,
            receive_queue,
            event_queue,
            cq_doorbell: created_cq::DOORBELL.get(&made_cq),
            send_queue: created_qp::SQ_OFFSET.get(&made_qp),
            send_doorbell: created_qp::SQ_DOORBELL.get(&made_qp),
            receive_doorbell: created_qp::RQ_DOORBELL.get(&made_qp),
            ..Endpoint::default()
        }
    }

    pub fn address_handle(&mut self, owner: &Endpoint, card: usize) -> u64 {
        let mut command = entry(&[(create_ah::PD, owner.pd)]);
        create_ah::ADDRESS.put(&mut command, &address_of(card as u64 + 1));
        object::SHORT_OUT.get(
            &self
                .try_command(owner.card, opcode::CREATE_AH, command)
                .unwrap(),
        )
    }

    /// Puts `bytes` in a new page, and gives a control buffer for them.
    fn control_buffer(&mut self, bytes: &[u8]) -> Vec<u8> {
        let page = self.page();
        self.memory.write(page, bytes).unwrap();
        entry(&[
            (control_buffer::ADDRESS, page),
            (control_buffer::LENGTH, bytes.len() as u64),
        ])[..12]
            .to_vec()
    }

    /// A region of `PAGE` bytes. Its list of pages is `indirections` pointers away from the command: 0, 1 or 2.
    pub fn region(&mut self, owner: &Endpoint, rights: u64, indirections: u64) -> Memory {
        let [second, _, first] = [(); 3].map(|()| self.page());
        let pages = [first, second];
        let mut place = pages.map(u64::to_le_bytes).concat();
        if indirections > 0 {
            place = self.control_buffer(&place);
        }
        if indirections > 1 {
            place =
                self.control_buffer(&[control_buffer::ADDRESS.bytes(&place), &[0; 12]].concat());
        }
        let mut command = entry(&[
            (command::HAS_BUFFER, (indirections > 0).into()),
            (command::IS_INDIRECT, (indirections > 1).into()),
            (reg_mr::PD, owner.pd),
            (reg_mr::RIGHTS, rights),
            (reg_mr::IOVA, START),
            (reg_mr::LENGTH, PAGE),
            (reg_mr::LOG_PAGE, 12),
        ]);
        reg_mr::PAGES.put(&mut command, &place);
        let key = registered_mr::LKEY.get(
            &self
                .try_command(owner.card, opcode::REG_MR, command)
                .unwrap(),
        );
        Memory { key, pages }
    }

    pub fn fill_region(&self, region: &Memory, bytes: &[u8]) {
        for (offset, byte) in (0..).zip(bytes) {
            self.memory.write(region.address(offset), &[*byte]).unwrap();
        }
    }

    pub fn contents(&self, region: &Memory) -> Vec<u8> {
        (0..PAGE)
            .flat_map(|offset| self.memory.read(region.address(offset), 1).unwrap())
            .collect()
    }

    /// A WQE from `from` to `to`. A send has no `remote`.
    pub fn wqe(
        &mut self,
        from: &Endpoint,
        to: &Endpoint,
        operation: u64,
        local: Segment,
        remote: Option<Segment>,
    ) -> Entry {
        let mut wqe = entry(&[
            (wqe::OPERATION, operation),
            (wqe::AH, self.address_handle(from, to.card)),
            (wqe::QP, to.qpn),
            (wqe::QKEY, QKEY),
            (wqe::COUNT, 1),
        ]);
        for (place, part) in [wqe::RDMA_REMOTE, wqe::RDMA_LOCAL]
            .into_iter()
            .zip(remote.into_iter().chain([local]))
        {
            let values = [
                (segment::KEY, part.key),
                (segment::ADDRESS, part.address),
                (segment::LENGTH, part.length),
            ];
            place.put(&mut wqe, &entry(&values));
        }
        wqe
    }

    pub fn post(&mut self, from: &mut Endpoint, wqe: &Entry) {
        let slot = from.send_queue + from.sent % DEPTH * ENTRY_SIZE;
        for (offset, word) in (slot..).step_by(8).zip(wqe.chunks(8)) {
            self.store_bytes(from.card, SEND_QUEUE_BAR, offset, word);
        }
        from.sent += 1;
        self.store(from.card, DOORBELL_BAR, from.send_doorbell, from.sent);
    }

    pub fn post_receive(&mut self, owner: &mut Endpoint, id: u64, parts: &[Segment]) {
        for (count, part) in (1..).zip(parts) {
            let entry = entry(&[
                (receive::ID, id),
                (receive::KEY, part.key),
                (receive::ADDRESS, part.address),
                (receive::LENGTH, part.length),
                (receive::IS_LAST, (count == parts.len()).into()),
            ]);
            self.memory
                .write(
                    owner.receive_queue + owner.posted % DEPTH * 16,
                    &entry[..16],
                )
                .unwrap();
            owner.posted += 1;
        }
        self.store(
            owner.card,
            DOORBELL_BAR,
            owner.receive_doorbell,
            owner.posted,
        );
    }

    pub fn poll(&self, owner: &mut Endpoint) -> Option<Vec<u8>> {
        let entry = self
            .memory
            .read(owner.cq + owner.polled % DEPTH * CQE_SIZE, CQE_SIZE)
            .unwrap();
        let is_new = cqe::PHASE.get(&entry) != owner.polled / DEPTH % 2;
        owner.polled += u64::from(is_new);
        is_new.then_some(entry)
    }

    /// The status of the next completion.
    pub fn status(&self, owner: &mut Endpoint) -> Option<u64> {
        self.poll(owner).map(|entry| cqe::STATUS.get(&entry))
    }

    /// Posts a WQE, and gives its status if it has ended.
    pub fn run(&mut self, from: &mut Endpoint, wqe: &Entry) -> Option<u64> {
        self.post(from, wqe);
        self.status(from)
    }
}
