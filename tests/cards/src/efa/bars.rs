//! What a store to each of a card's BARs does. The registers are those of `efa_regs_defs.h`.

use super::admin;
use super::card::Card;
use super::formats::{ENTRY_SIZE, answer, doorbell, register_read};
use super::layout::{DOORBELL_BAR, Doorbell, Queue, REGISTER_BAR, SEND_QUEUE_BAR, SEND_QUEUE_SIZE};
use super::ring::{Ring, backlog};
use crate::field::Field;
use crate::memory::{Fault, GuestMemory};
use crate::pci::Register;

const VERSION: u64 = 0x00;
const CONTROLLER_VERSION: u64 = 0x04;
const CAPS: u64 = 0x08;
/// The low word of the admin queue's address. Each high word follows its low word.
pub const COMMANDS_ADDRESS: u64 = 0x10;
/// The admin queue's depth. Storing it starts the queue.
pub const COMMANDS_DEPTH: u64 = 0x18;
/// The low word of the address of the queue of answers.
pub const ANSWERS_ADDRESS: u64 = 0x20;
/// That queue's depth. Storing it starts the queue.
pub const ANSWERS_DEPTH: u64 = 0x28;
/// The admin queue's doorbell.
pub const COMMANDS_DOORBELL: u64 = 0x2c;
/// The register whose lowest bit holds the card in reset.
pub const CONTROL: u64 = 0x54;
/// The register that says whether the card is ready, and whether it is in reset.
pub const STATUS: u64 = 0x58;
/// The register that takes a request for another's value.
pub const READ_REQUEST: u64 = 0x5c;
/// The low word of the address to which that value is written.
pub const READ_ADDRESS: u64 = 0x60;

const REGISTERS_SIZE: usize = 0x80;

/// The driver gives the admin queue the first vector.
const ADMIN_VECTOR: u64 = 0;

/// The registers, and the two admin queues that they describe.
pub struct Registers {
    /// What the driver has last stored.
    stored: [u8; REGISTERS_SIZE],
    commands: Option<Ring>,
    answers: Option<Ring>,
}

impl Default for Registers {
    fn default() -> Self {
        Self {
            stored: [0; REGISTERS_SIZE],
            commands: None,
            answers: None,
        }
    }
}

/// The first `width` bits from a register on. One past the last register has no bits that can be set.
fn bits(register: u64, width: usize) -> Field {
    let offset = usize::try_from(register).unwrap_or(REGISTERS_SIZE);
    Field::little_endian(8 * offset.min(REGISTERS_SIZE), width)
}

impl Registers {
    /// Takes a store to any BAR.
    pub fn write(
        &mut self,
        card: &mut Card,
        memory: &GuestMemory,
        register: Register,
        data: &[u8],
    ) {
        let Register { bar, offset } = register;
        match bar {
            REGISTER_BAR => {
                // The card cannot report a queue or an address that has no memory. The driver times out.
                let _ = self.write_register(card, memory, offset, data);
            }
            SEND_QUEUE_BAR => {
                if let Ok(qp) = card.qps.get_mut(offset / SEND_QUEUE_SIZE) {
                    qp.store(offset % SEND_QUEUE_SIZE, data);
                }
            }
            DOORBELL_BAR => {
                ring(card, memory, offset, data);
            }
            _ => {}
        }
    }

    fn get(&self, register: u64, width: usize) -> u64 {
        bits(register, width).get(&self.stored)
    }

    fn write_register(
        &mut self,
        card: &mut Card,
        memory: &GuestMemory,
        register: u64,
        data: &[u8],
    ) -> Result<(), Fault> {
        bits(register, 32).put(&mut self.stored, data);
        let queue =
            |address| Ring::new(self.get(address, 64), self.get(register, 16), ENTRY_SIZE).ok();
        match register {
            COMMANDS_DEPTH => self.commands = queue(COMMANDS_ADDRESS),
            ANSWERS_DEPTH => self.answers = queue(ANSWERS_ADDRESS),
            COMMANDS_DOORBELL => self.run_commands(card, memory)?,
            CONTROL if self.is_in_reset() => {
                card.reset();
                (self.commands, self.answers) = (None, None);
            }
            READ_REQUEST => {
                let mut response = [0; 8];
                bits(0, 32).put(&mut response, data);
                register_read::VALUE.set(
                    &mut response,
                    self.value_of(register_read::OFFSET.get(data)),
                );
                memory.write(self.get(READ_ADDRESS, 64), &response)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn is_in_reset(&self) -> bool {
        self.get(CONTROL, 1) != 0
    }

    fn value_of(&self, register: u64) -> u64 {
        match register {
            VERSION | CONTROLLER_VERSION => 1,
            // Addresses have 48 bits, and a reset takes a second at most.
            CAPS => 48 << 8 | 10 << 1,
            // The card is always ready.
            STATUS => u64::from(self.is_in_reset()) << 3 | 1,
            _ => 0,
        }
    }

    fn run_commands(&mut self, card: &mut Card, memory: &GuestMemory) -> Result<(), Fault> {
        let rung = self.get(COMMANDS_DOORBELL, 16);
        let (commands, answers) = self
            .commands
            .as_mut()
            .zip(self.answers.as_mut())
            .ok_or(Fault)?;
        for _ in 0..backlog(rung, commands.count) {
            let mut answer = admin::run(card, memory, &commands.take(memory)?);
            answers.publish(memory, &mut answer, answer::PHASE)?;
            card.events.interrupts |= 1 << ADMIN_VECTOR;
        }
        Ok(())
    }
}

/// Takes a doorbell, unless it is on another UAR than its queue's: that is what keeps programs apart.
fn ring(card: &mut Card, memory: &GuestMemory, offset: u64, data: &[u8]) -> Option<()> {
    let Doorbell { uar, queue, number } = Doorbell::at(offset)?;
    let qp = card.qps.get_mut(number).ok().filter(|qp| qp.uar == uar);
    match queue {
        Queue::Send => qp?.sends_rung = doorbell::COUNT.get(data),
        Queue::Receive => qp?.receives_rung = doorbell::COUNT.get(data),
        Queue::Completion => {
            let cq = card.cqs.get_mut(number).ok().filter(|cq| cq.uar == uar)?;
            cq.ring(memory, &mut card.events, number, data);
        }
    }
    Some(())
}
