//! A small driver for the tests: a guest with two cards, and a connected QP on each.

use std::time::Duration;

use crate::bus::{Bus, Cards};
use crate::connectx::errors::Status;
use crate::connectx::field::{Field, fill};
use crate::connectx::formats::{control, cqe, data, eqe, remote, slot};
use crate::connectx::ifc::{
    ads, any_in, any_out, cqc, create_cq_in, create_eq_in, create_mkey_in, create_qp_in, eqc, mkc,
    opcode, qpc,
};
use crate::connectx::key::Keyed;
use crate::connectx::qp::path;
use crate::connectx::{Fabric, registers};
use crate::memory::GuestMemory;
use crate::pci::Register;

/// The size of a page.
pub const PAGE: u64 = 4096;
/// The address of the command queue, which both cards use.
pub const COMMAND_QUEUE: u64 = PAGE;
/// The number of slots in each ring.
pub const SLOTS: u64 = 1 << LOG_SLOTS;
/// The address, in its key's space, of a region's first byte. A region has two pages.
pub const REGION: u64 = 0x7000_0000;

const LOG_SLOTS: u64 = 3;
const INPUT_MAILBOX: u64 = 2 * PAGE;
const OUTPUT_MAILBOX: u64 = 3 * PAGE;

/// Fields with their values.
pub type Values<'a> = &'a [(Field, u64)];

/// A command with `values`, and with `context` in its field `nested`.
pub fn command(opcode: u64, values: Values, nested: Field, context: Values) -> Vec<u8> {
    let mut command = vec![0; 0x200];
    any_in::OPCODE.set(&mut command, opcode);
    fill(&mut command, values);
    for &(field, value) in context {
        field.within(nested).set(&mut command, value);
    }
    command
}

/// A command that names an object and no more.
pub fn command_on(opcode: u64, number: u64) -> Vec<u8> {
    command(opcode, &[(any_in::QPN, number)], any_in::QPN, &[])
}

/// The entry `index` of the list of pages in `list`.
pub fn page_of(list: Field, index: usize) -> Field {
    Field::new(64 * index, 64).within(list)
}

/// A ring that the card fills.
#[derive(Default)]
pub struct Ring {
    /// Its number on the card.
    pub number: u64,
    /// Its page.
    pub address: u64,
    taken: u64,
}

/// The objects on one card.
#[derive(Default)]
pub struct Side {
    /// Its protection domain.
    pub pd: u64,
    /// Its UAR.
    pub uar: u64,
    /// Its EQ, which takes all events but those of commands.
    pub eq: Ring,
    /// Its CQ.
    pub cq: Ring,
    /// Its QP.
    pub qp: u64,
    /// The page with the QP's rings.
    pub rings: u64,
    /// The page with the doorbell records: the QP's, and 64 bytes later the CQ's.
    pub records: u64,
    /// A key that allows everything.
    pub key: u64,
    /// The pages of every region. The second lies before the first.
    pub pages: [u64; 2],
    sent: u64,
    received: u64,
}

/// The guest.
pub struct Guest {
    /// Its cards.
    pub fabric: Fabric,
    /// Its memory.
    pub memory: GuestMemory,
    /// What it has made on each card.
    pub sides: [Side; 2],
    now: Duration,
    next_page: u64,
}

impl Guest {
    /// A guest whose two RC QPs are connected. `settings` override fields of their contexts.
    pub fn new(settings: Values) -> Self {
        let mut guest = Self {
            fabric: Fabric::new(2),
            memory: GuestMemory::anonymous(64 * PAGE),
            sides: Default::default(),
            now: Duration::ZERO,
            next_page: 4 * PAGE,
        };
        for card in 0..2 {
            guest.store(
                card,
                registers::QUEUE_LOW,
                &COMMAND_QUEUE.to_be_bytes()[4..],
            );
            guest.populate(card);
            guest.replace_qp(card, settings);
        }
        guest.connect(settings);
        guest
    }

    /// Connects the two QPs. `settings` override fields of their contexts.
    pub fn connect(&mut self, settings: Values) {
        for card in 0..2 {
            let (peer, lid) = (self.sides[1 - card].qp, 2 - card as u64);
            let usual = [
                (qpc::REMOTE_QPN, peer),
                (path(ads::RLID), lid),
                (qpc::RRE, 1),
                (qpc::RWE, 1),
                (qpc::RAE, 1),
            ];
            let (qp, context) = (
                [(any_in::QPN, self.sides[card].qp)],
                [&usual, settings].concat(),
            );
            for step in [opcode::RST2INIT_QP, opcode::INIT2RTR_QP, opcode::RTR2RTS_QP] {
                self.run(card, &command(step, &qp, create_qp_in::QPC, &context))
                    .unwrap();
            }
        }
    }

    fn populate(&mut self, card: usize) {
        let [events, completions, rings, records, second, first] =
            [(); 6].map(|()| self.new_page());
        let pd = self.run(card, &command_on(opcode::ALLOC_PD, 0)).unwrap();
        let uar = self.run(card, &command_on(opcode::ALLOC_UAR, 0)).unwrap();
        let mask = (page_of(create_eq_in::EVENT_BITMASK, 0), !(1 << 0x0a));
        let values = [mask, (page_of(create_eq_in::PAS, 0), events)];
        let context = [(eqc::LOG_EQ_SIZE, LOG_SLOTS), (eqc::INTR, 3)];
        let eq = self
            .run(
                card,
                &command(
                    opcode::CREATE_EQ,
                    &values,
                    create_eq_in::EQ_CONTEXT_ENTRY,
                    &context,
                ),
            )
            .unwrap();
        let values = [(page_of(create_cq_in::PAS, 0), completions)];
        let context = [
            (cqc::LOG_CQ_SIZE, LOG_SLOTS),
            (cqc::UAR_PAGE, uar),
            (cqc::C_EQN_OR_APU_ELEMENT, eq),
            (cqc::DBR_ADDR, records + 64),
        ];
        let cq = self
            .run(
                card,
                &command(
                    opcode::CREATE_CQ,
                    &values,
                    create_cq_in::CQ_CONTEXT,
                    &context,
                ),
            )
            .unwrap();
        let [eq, cq] = [(eq, events), (cq, completions)].map(|(number, address)| {
            self.memory.write(address, &[0xf1; 4096]).unwrap();
            Ring {
                number,
                address,
                taken: 0,
            }
        });
        self.sides[card] = Side {
            pd,
            uar,
            eq,
            cq,
            rings,
            records,
            pages: [first, second],
            ..Side::default()
        };
        self.sides[card].key = self.register(card, &[]);
    }

    /// Gives a side a new QP, before any traffic. `settings` override fields of its context.
    pub fn replace_qp(&mut self, card: usize, settings: Values) {
        let Side {
            pd,
            uar,
            rings,
            records,
            ..
        } = self.sides[card];
        let cq = self.sides[card].cq.number;
        let usual = [
            (qpc::PD, pd),
            (qpc::UAR_PAGE, uar),
            (qpc::CQN_SND, cq),
            (qpc::CQN_RCV, cq),
            (qpc::LOG_RQ_SIZE, LOG_SLOTS),
            (qpc::LOG_SQ_SIZE, LOG_SLOTS),
            (qpc::DBR_ADDR, records),
        ];
        let (values, context) = (
            [(page_of(create_qp_in::PAS, 0), rings)],
            [&usual, settings].concat(),
        );
        self.sides[card].qp = self
            .run(
                card,
                &command(opcode::CREATE_QP, &values, create_qp_in::QPC, &context),
            )
            .unwrap();
    }

    /// The address of an unused page.
    pub fn new_page(&mut self) -> u64 {
        self.next_page += PAGE;
        self.next_page - PAGE
    }

    /// Stores to a card's BAR.
    pub fn store(&mut self, card: usize, offset: u64, data: &[u8]) {
        let bus = Bus {
            memory: &self.memory,
            now: self.now,
        };
        self.fabric
            .write(bus, card, Register { bar: 0, offset }, data);
    }

    /// Lets time pass.
    pub fn wait(&mut self, time: Duration) {
        self.now += time;
        self.fabric.retry(Bus {
            memory: &self.memory,
            now: self.now,
        });
    }

    /// Hands the first slot of the command queue to a card, and gives it back.
    pub fn submit(&mut self, card: usize, entry: &[u8]) -> Vec<u8> {
        self.memory.write(COMMAND_QUEUE, entry).unwrap();
        self.store(card, registers::COMMAND_DOORBELL, &1_u32.to_be_bytes());
        self.memory.read(COMMAND_QUEUE, 64).unwrap()
    }

    /// Runs a command of 16 to 528 bytes. Gives the number of the object that it has made, or its status.
    pub fn run(&mut self, card: usize, command: &[u8]) -> Result<u64, u64> {
        let mut entry = [0; 64];
        slot::INPUT.put(&mut entry, command);
        self.memory.write(INPUT_MAILBOX, &command[16..]).unwrap();
        let values = [
            (slot::INPUT_LENGTH, command.len() as u64),
            (slot::INPUT_MAILBOX, INPUT_MAILBOX),
            (slot::OUTPUT_LENGTH, 0x200),
            (slot::OUTPUT_MAILBOX, OUTPUT_MAILBOX),
            (slot::OWNER, 1),
        ];
        fill(&mut entry, &values);
        let entry = self.submit(card, &entry);
        assert_eq!((slot::STATUS.get(&entry), slot::OWNER.get(&entry)), (0, 0));
        match any_out::STATUS.get(slot::OUTPUT.bytes(&entry)) {
            0 => Ok(any_out::QPN.get(slot::OUTPUT.bytes(&entry))),
            status => Err(status),
        }
    }

    /// Asserts that a command fails with `status`.
    #[track_caller]
    pub fn expect_failure(&mut self, card: usize, command: &[u8], status: Status) {
        assert_eq!(self.run(card, command), Err(status as u64));
    }

    /// A key for the side's two pages. `settings` override fields of its context, which allows everything.
    pub fn register(&mut self, card: usize, settings: Values) -> u64 {
        let Side { pd, pages, .. } = self.sides[card];
        let flags = [
            mkc::LR,
            mkc::LW,
            mkc::RR,
            mkc::RW,
            mkc::A,
            mkc::UMR_EN,
            mkc::ACCESS_MODE_1_0,
        ]
        .map(|flag| (flag, 1));
        let usual = [
            (mkc::PD, pd),
            (mkc::MKEY_7_0, 0x42),
            (mkc::START_ADDR, REGION),
            (mkc::LEN, 2 * PAGE),
            (mkc::LOG_PAGE_SIZE, 12),
            (mkc::TRANSLATIONS_OCTWORD_SIZE, 1),
        ];
        let list = [0, 1].map(|index| {
            (
                page_of(create_mkey_in::KLM_PAS_MTT, index),
                pages[index] | 3,
            )
        });
        let context = [&flags[..], &usual, settings].concat();
        let command = command(
            opcode::CREATE_MKEY,
            &list,
            create_mkey_in::MEMORY_KEY_MKEY_ENTRY,
            &context,
        );
        self.run(card, &command).unwrap() << 8 | 0x42
    }

    /// A part of the side's region, with the key that allows everything.
    pub fn part(&self, card: usize, offset: u64, length: u64) -> Keyed {
        Keyed {
            key: self.sides[card].key,
            address: REGION + offset,
            length,
        }
    }

    fn set_counter(&self, address: u64, count: u64) {
        self.memory
            .write(address, &count.to_be_bytes()[4..])
            .unwrap();
    }

    /// Posts a receive WQE.
    pub fn post_receive(&mut self, card: usize, target: Keyed) {
        let Side {
            rings,
            records,
            received,
            ..
        } = self.sides[card];
        self.memory
            .write(rings + received % SLOTS * 16, &data_segment(target))
            .unwrap();
        self.sides[card].received += 1;
        self.set_counter(records, received + 1);
    }

    /// Posts a signaled WQE of the first card, and gives its doorbell. `values` override its control segment.
    pub fn enqueue(&mut self, operation: u64, values: Values, segments: &[[u8; 16]]) -> [u8; 8] {
        let Side {
            qp, rings, records, ..
        } = self.sides[0];
        let mut wqe = [&[0; 16], segments.as_flattened()].concat();
        let size = 1 + segments.len() as u64;
        fill(
            &mut wqe,
            &[
                (control::OPCODE, operation),
                (control::QP, qp),
                (control::SEGMENTS, size),
                (control::SIGNALED, 1),
            ],
        );
        fill(&mut wqe, values);
        for block in wqe.chunks(64) {
            self.memory
                .write(rings + SLOTS * 16 + self.sides[0].sent % SLOTS * 64, block)
                .unwrap();
            self.sides[0].sent += 1;
        }
        self.set_counter(records + 4, self.sides[0].sent);
        *wqe.first_chunk().unwrap()
    }

    /// Posts such a WQE, and rings its doorbell.
    pub fn post(&mut self, operation: u64, values: Values, segments: &[[u8; 16]]) {
        let doorbell = self.enqueue(operation, values, segments);
        self.store(
            0,
            self.sides[0].uar * PAGE + registers::SEND_DOORBELLS,
            &doorbell,
        );
    }

    /// The syndromes of a card's new completions. That of a success is 0.
    pub fn completions(&mut self, card: usize) -> Vec<u64> {
        let entries = self.sides[card].cq.take(&self.memory);
        self.set_counter(self.sides[card].records + 64, self.sides[card].cq.taken);
        let syndrome = |entry: &Vec<u8>| {
            if cqe::OPCODE.get(entry) < 13 {
                0
            } else {
                cqe::SYNDROME.get(entry)
            }
        };
        entries.iter().map(syndrome).collect()
    }

    /// The types of a card's new events.
    pub fn events(&mut self, card: usize) -> Vec<u64> {
        let entries = self.sides[card].eq.take(&self.memory);
        entries.iter().map(|entry| eqe::TYPE.get(entry)).collect()
    }
}

impl Ring {
    fn take(&mut self, memory: &GuestMemory) -> Vec<Vec<u8>> {
        let next = || {
            let entry = memory
                .read(self.address + self.taken % SLOTS * 64, 64)
                .unwrap();
            let is_new = u64::from(entry[63] & 1) == self.taken / SLOTS % 2;
            self.taken += u64::from(is_new);
            is_new.then_some(entry)
        };
        std::iter::from_fn(next).take(1 << LOG_SLOTS).collect()
    }
}

/// A segment with `values`.
pub fn segment(values: Values) -> [u8; 16] {
    let mut segment = [0; 16];
    fill(&mut segment, values);
    segment
}

/// The segment that names local memory.
pub fn data_segment(
    Keyed {
        key,
        address,
        length,
    }: Keyed,
) -> [u8; 16] {
    segment(&[
        (data::KEY, key),
        (data::ADDRESS, address),
        (data::LENGTH, length),
    ])
}

/// The segment that names the peer's memory.
pub fn remote_segment(Keyed { key, address, .. }: Keyed) -> [u8; 16] {
    segment(&[(remote::KEY, key), (remote::ADDRESS, address)])
}
