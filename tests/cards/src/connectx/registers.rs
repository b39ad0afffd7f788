//! A card's BAR: `struct mlx5_init_seg` at its start, and then pages of doorbells, and device memory at its end.

use super::buffer::LOG_PAGE;
use super::card::{Card, FIRST_UAR, clock};
use super::command_queue::{self, LOG_SLOT_SIZE, LOG_SLOTS};
use super::field::Field;
use super::formats::{arm, control};
use super::ifc::qpc;
use crate::bus::Bus;

/// The offset of the MSI-X table, between the initialization segment and the first UAR.
pub const MSIX_TABLE: u32 = 0x3000;

// The words of the initialization segment.
const FIRMWARE_VERSION: u64 = 0x00;
const INTERFACE_VERSION: u64 = 0x04;
/// The high word of the command queue's address.
pub const QUEUE_HIGH: u64 = 0x10;
/// The low word of the command queue's address. Its low byte reads as the queue's shape.
pub const QUEUE_LOW: u64 = 0x14;
/// The doorbell of the command queue, with a bit for each slot.
pub const COMMAND_DOORBELL: u64 = 0x18;
const CLOCK_HIGH: u64 = 0x1000;
const CLOCK_LOW: u64 = 0x1004;
const HEALTH_COUNTER: u64 = 0x1010;

/// The offset in a UAR of the doorbell that arms a CQ.
pub const ARM_DOORBELL: u64 = 0x20;
/// The offset in a UAR of the first send doorbell. Each starts a buffer for a copy of the WQE, which is ignored.
pub const SEND_DOORBELLS: u64 = 0x800;
const SEND_BUFFER_SIZE: u64 = 0x100;

const WORD: Field = Field::new(0, 32);

/// The registers that keep a value.
#[derive(Default)]
pub struct Registers {
    queue_high: u64,
    queue_low: u64,
    health: u64,
}

impl Registers {
    /// Fills `data` for a load. Any other register reads as zero, which means ready and healthy.
    pub fn read(&mut self, card: &mut Card, bus: Bus, offset: u64, data: &mut [u8]) {
        if let Some(bytes) = card.memory.at(offset, data.len()) {
            return data.copy_from_slice(bytes);
        }
        let value = match offset {
            // The firmware's version is 28.0.0, with the major number of a ConnectX-7.
            FIRMWARE_VERSION => 28,
            INTERFACE_VERSION => 5 << 16,
            QUEUE_HIGH => self.queue_high,
            QUEUE_LOW => self.queue_low | u64::from(LOG_SLOTS << 4 | LOG_SLOT_SIZE),
            CLOCK_HIGH => clock(bus) >> 32,
            CLOCK_LOW => clock(bus),
            HEALTH_COUNTER => {
                self.health += 1;
                self.health
            }
            _ => 0,
        };
        WORD.set(data, value);
    }

    /// Takes a store.
    pub fn write(&mut self, card: &mut Card, bus: Bus, offset: u64, data: &[u8]) {
        if let Some(bytes) = card.memory.at(offset, data.len()) {
            return bytes.copy_from_slice(data);
        }
        let (page, within) = (offset >> LOG_PAGE, offset % (1 << LOG_PAGE));
        match offset {
            QUEUE_HIGH => self.queue_high = WORD.get(data),
            QUEUE_LOW => self.queue_low = WORD.get(data) >> LOG_PAGE << LOG_PAGE,
            COMMAND_DOORBELL => command_queue::ring(
                card,
                bus,
                self.queue_high << 32 | self.queue_low,
                WORD.get(data),
            ),
            _ if page >= FIRST_UAR && data.len() == 8 => ring(card, bus, page, within, data),
            _ => {}
        }
    }
}

/// Takes a doorbell. It counts only on its queue's own UAR, since that is what keeps programs apart.
fn ring(card: &mut Card, bus: Bus, uar: u64, offset: u64, doorbell: &[u8]) {
    if offset == ARM_DOORBELL {
        if let Some(cq) = card
            .cqs
            .get_mut(arm::CQ.get(doorbell))
            .ok()
            .filter(|cq| cq.uar() == uar)
        {
            cq.arm(bus.memory, &mut card.events, doorbell);
        }
    } else if offset >= SEND_DOORBELLS && offset.is_multiple_of(SEND_BUFFER_SIZE) {
        let qpn = control::QP.get(doorbell);
        if card
            .qps
            .get(qpn)
            .is_ok_and(|qp| qp.get(qpc::UAR_PAGE) == uar)
        {
            card.due.insert(qpn);
        }
    }
}
