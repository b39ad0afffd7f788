//! ConnectX cards with one InfiniBand port each, on one fabric.
//!
//! A store to a card's BAR ([`registers`]) starts a command ([`firmware`]) or a QP's WQEs ([`requester`]). A WQE
//! becomes a [`message`], which the peer's [`responder`] carries out. All memory that a WQE or a message names is
//! checked in [`key::resolve`].
//!
//! The card follows the kernel's driver and the InfiniBand specification. It has not been compared with hardware.

mod buffer;
mod caps;
mod card;
mod command_queue;
mod cq;
mod eq;
mod errors;
mod firmware;
mod formats;
mod ifc;
mod key;
mod message;
mod port;
mod qp;
mod registers;
mod requester;
mod responder;
mod segments;
mod srq;
mod table;
#[cfg(test)]
mod tests;
mod wqe;

use std::mem;

use crate::bus::{Bus, Cards};
use crate::field;
use crate::pci::{Identity, Register};
use card::Card;
use registers::Registers;

/// The cards. Their LIDs count from 1.
pub struct Fabric {
    cards: Vec<Card>,
    registers: Vec<Registers>,
}

impl Fabric {
    /// A fabric of `count` cards.
    pub fn new(count: u16) -> Self {
        Self {
            cards: (1..=count).map(|lid| Card::new(lid.into())).collect(),
            registers: (1..=count).map(|_| Registers::default()).collect(),
        }
    }

    /// Runs every QP that is due. Running one makes another due only by failing it, so this ends.
    fn settle(&mut self, bus: Bus) {
        while let Some(own) = self.cards.iter().position(|card| !card.due.is_empty()) {
            for qpn in mem::take(&mut self.cards[own].due) {
                requester::run(&mut self.cards, own, bus, qpn);
            }
        }
    }
}

impl Cards for Fabric {
    /// A ConnectX-7, as an InfiniBand controller.
    const IDENTITY: Identity = Identity {
        vendor: 0x15b3,
        device: 0x1021,
        class: 0x02_07_00,
        bars: [card::BAR_SIZE, 0, 0, 0, 0, 0],
        msix_table: registers::MSIX_TABLE,
    };

    fn count(&self) -> usize {
        self.cards.len()
    }

    fn reset(&mut self, card: usize) {
        self.cards[card] = Card::new(self.cards[card].port.lid);
        self.registers[card] = Registers::default();
    }

    fn read(&mut self, bus: Bus, card: usize, register: Register, data: &mut [u8]) {
        self.registers[card].read(bus, register.offset, data);
    }

    fn write(&mut self, bus: Bus, card: usize, register: Register, data: &[u8]) {
        self.registers[card].write(&mut self.cards[card], bus, register.offset, data);
        self.settle(bus);
    }

    fn is_waiting(&self) -> bool {
        self.cards.iter().any(|card| !card.waiting.is_empty())
    }

    fn retry(&mut self, bus: Bus) {
        for card in &mut self.cards {
            card.due.append(&mut card.waiting);
        }
        self.settle(bus);
    }

    fn take_interrupts(&mut self, card: usize) -> u64 {
        mem::take(&mut self.cards[card].events.interrupts)
    }
}
