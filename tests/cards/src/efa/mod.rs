//! Amazon's Elastic Fabric Adapters (EFAs), on one network.
//!
//! A store to a card's BARs ([`bars`]) starts an admin command ([`admin`]), fills a send queue, or rings a doorbell.
//! Each send WQE is then carried out whole, on both cards ([`transfer`]). All memory that a WQE names is checked in
//! [`card::Card::resolve`].
//!
//! The card follows the kernel's driver and libefa. It has not been compared with hardware.

mod admin;
mod bars;
mod card;
mod cq;
mod errors;
mod features;
mod formats;
mod layout;
mod qp;
mod region;
mod ring;
#[cfg(test)]
mod tests;
mod transfer;

use std::mem;

use crate::bus::{Bus, Cards};
use crate::pci::{Identity, Register};
use bars::Registers;
use card::Card;

/// The cards.
pub struct Network {
    cards: Vec<Card>,
    registers: Vec<Registers>,
}

impl Network {
    /// A network of `count` cards.
    pub fn new(count: u16) -> Self {
        Self {
            cards: (1..=count).map(|host| Card::new(host.into())).collect(),
            registers: (1..=count).map(|_| Registers::default()).collect(),
        }
    }
}

impl Cards for Network {
    /// The second generation of the EFA, as an Ethernet controller.
    const IDENTITY: Identity = Identity {
        vendor: 0x1d0f,
        device: 0xefa1,
        class: 0x02_00_00,
        bars: layout::BAR_SIZES,
        msix_table: layout::MSIX_TABLE,
    };

    fn count(&self) -> usize {
        self.cards.len()
    }

    fn reset(&mut self, card: usize) {
        self.cards[card].reset();
        self.registers[card] = Registers::default();
    }

    /// The driver loads nothing: it asks for a register by a store, and gets the value by DMA.
    fn read(&mut self, _: Bus, _: usize, _: Register, data: &mut [u8]) {
        data.fill(0);
    }

    fn write(&mut self, bus: Bus, card: usize, register: Register, data: &[u8]) {
        self.registers[card].write(&mut self.cards[card], bus.memory, register, data);
        if register.bar != layout::SEND_QUEUE_BAR {
            transfer::run_all(&mut self.cards, bus.memory);
        }
    }

    /// A WQE waits only for a receive, and a doorbell announces each of those.
    fn is_waiting(&self) -> bool {
        false
    }

    fn retry(&mut self, _: Bus) {}

    fn take_interrupts(&mut self, card: usize) -> u64 {
        mem::take(&mut self.cards[card].events.interrupts)
    }
}
