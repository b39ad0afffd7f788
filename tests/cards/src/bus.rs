//! The interface between the transport and a kind of card.

use std::time::Duration;

use crate::memory::GuestMemory;
use crate::pci::{Identity, Register};

/// What a card can reach while it works.
#[derive(Clone, Copy)]
pub struct Bus<'a> {
    /// The guest's memory, for DMA.
    pub memory: &'a GuestMemory,
    /// The time since the machine was started.
    pub now: Duration,
}

/// Cards of one kind, and the network between them. Each `card` is below [`Cards::count`].
pub trait Cards {
    /// What each card shows in PCI configuration space.
    const IDENTITY: Identity;

    /// The number of cards.
    fn count(&self) -> usize;

    /// Returns a card to its state at power-on.
    fn reset(&mut self, card: usize);

    /// Fills `data` for the guest's load from a BAR.
    fn read(&mut self, bus: Bus, card: usize, register: Register, data: &mut [u8]);

    /// Takes the guest's store to a BAR, and does all the work that this makes possible. The guest's CPU waits
    /// meanwhile.
    fn write(&mut self, bus: Bus, card: usize, register: Register, data: &[u8]);

    /// Whether some work waits for time to pass, or for a change in memory that no doorbell will announce.
    fn is_waiting(&self) -> bool;

    /// Tries such work again.
    fn retry(&mut self, bus: Bus);

    /// The MSI-X vectors that a card has raised since the last call, a bit for each.
    fn take_interrupts(&mut self, card: usize) -> u64;
}
