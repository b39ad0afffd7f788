//! ConnectX cards with one port each, on one InfiniBand or Ethernet fabric.
//!
//! A store to a card's BAR ([`registers`]) starts a command ([`firmware`]) or a QP's WQEs ([`requester`]). A WQE
//! becomes a [`message`], which the peer's [`responder`] carries out. All memory that a WQE or a message names is
//! checked in [`key::resolve`]. On Ethernet, messages go by the addresses in [`roce`], and [`ethernet`] carries the
//! netdevs' own frames.
//!
//! The card follows the kernel's driver and the InfiniBand specification. It has not been compared with hardware.

mod buffer;
mod caps;
mod card;
mod checksum;
mod command_queue;
mod cq;
mod dct;
mod device_memory;
mod eq;
mod errors;
mod ethernet;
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
mod roce;
mod route;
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
use port::Link;
use registers::Registers;

/// The cards. On InfiniBand, their LIDs count from 1.
pub struct Fabric<const IS_ETHERNET: bool = false> {
    cards: Vec<Card>,
    registers: Vec<Registers>,
}

impl Fabric {
    /// An InfiniBand fabric of `count` cards.
    pub fn new(count: u16) -> Self {
        Self::with_link(Link::InfiniBand, count)
    }
}

impl Fabric<true> {
    /// An Ethernet fabric of `count` cards.
    pub fn roce(count: u16) -> Self {
        Self::with_link(Link::Ethernet, count)
    }
}

impl<const IS_ETHERNET: bool> Fabric<IS_ETHERNET> {
    fn with_link(link: Link, count: u16) -> Self {
        Self {
            cards: (1..=count).map(|lid| Card::new(link, lid.into())).collect(),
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

impl<const IS_ETHERNET: bool> Cards for Fabric<IS_ETHERNET> {
    /// A ConnectX-7, as an Ethernet or an InfiniBand controller.
    const IDENTITY: Identity = Identity {
        vendor: 0x15b3,
        device: 0x1021,
        class: if IS_ETHERNET { 0x02_00_00 } else { 0x02_07_00 },
        bars: [card::BAR_SIZE, 0, 0, 0, 0, 0],
        msix_table: registers::MSIX_TABLE,
    };

    fn count(&self) -> usize {
        self.cards.len()
    }

    fn reset(&mut self, card: usize) {
        self.cards[card].reset();
        self.registers[card] = Registers::default();
    }

    fn read(&mut self, bus: Bus, card: usize, register: Register, data: &mut [u8]) {
        self.registers[card].read(&mut self.cards[card], bus, register.offset, data);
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
