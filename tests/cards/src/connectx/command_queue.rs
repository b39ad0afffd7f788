//! The queue in which the driver passes commands to the firmware, and gets their replies.

use super::card::Card;
use super::errors::require;
use super::field::fill;
use super::firmware;
use super::formats::{Event, eqe, mailbox, slot};
use crate::bus::Bus;
use crate::memory::{Fault, GuestMemory, Span};

/// The logarithm of the number of slots.
pub const LOG_SLOTS: u8 = 5;
/// The logarithm of the size of a slot.
pub const LOG_SLOT_SIZE: u8 = 6;

/// The bytes of a command or a reply that are in its slot.
const IN_SLOT: u64 = 16;
/// The bytes of a command or a reply that each mailbox holds.
const IN_MAILBOX: u64 = 512;
const MAILBOX_SIZE: u64 = 576;
/// The size of the longest command or reply. It has room for a list of all the guest's pages.
const MAX_LENGTH: u64 = 16 << 20;

/// Why a command did not reach the firmware, or its reply the guest: `MLX5_CMD_DELIVERY_STAT_*`.
enum Undelivered {
    OutputPointer = 4,
    InputPointer = 5,
    InputLength = 7,
    OutputLength = 8,
}

/// Runs the command in each slot that has a bit in `slots`. The queue is at `address`.
pub fn ring(card: &mut Card, bus: Bus, address: u64, slots: u64) {
    for number in (0..1 << LOG_SLOTS).filter(|number| slots >> number & 1 != 0) {
        // The driver polls for the command that makes this EQ, and expects no event for it.
        let eq = card.events.subscriber(Event::Command);
        let finished = run_slot(card, bus, address + (number << LOG_SLOT_SIZE));
        if let (Ok(()), Some(eq)) = (finished, eq) {
            card.events.post(
                bus.memory,
                eq,
                Event::Command,
                &[(eqe::COMMAND_SLOTS, 1 << number)],
            );
        }
    }
}

fn run_slot(card: &mut Card, bus: Bus, address: u64) -> Result<(), Fault> {
    let mut entry = bus.memory.read(address, 1 << LOG_SLOT_SIZE)?;
    require(slot::OWNER.is_set(&entry), Fault)?;
    let status = deliver(card, bus, &mut entry)
        .err()
        .map_or(0, |status| status as u64);
    fill(&mut entry, &[(slot::STATUS, status), (slot::OWNER, 0)]);
    // The guest's CPU is held in its store to the doorbell, so the order of these bytes does not matter.
    bus.memory.write(address, &entry)
}

fn deliver(card: &mut Card, bus: Bus, entry: &mut [u8]) -> Result<(), Undelivered> {
    let (input_length, output_length) = (
        slot::INPUT_LENGTH.get(entry),
        slot::OUTPUT_LENGTH.get(entry),
    );
    require(input_length <= MAX_LENGTH, Undelivered::InputLength)?;
    require(output_length <= MAX_LENGTH, Undelivered::OutputLength)?;
    let rest = mailboxes(bus.memory, slot::INPUT_MAILBOX.get(entry), input_length)
        .and_then(|spans| bus.memory.gather(&spans))
        .map_err(|_| Undelivered::InputPointer)?;
    let outputs = mailboxes(bus.memory, slot::OUTPUT_MAILBOX.get(entry), output_length)
        .map_err(|_| Undelivered::OutputPointer)?;

    let head = slot::INPUT.bytes(entry);
    let (command, in_slot) = ([head, &rest].concat(), head.len());
    let length = usize::try_from(output_length).map_err(|_| Undelivered::OutputLength)?;
    let mut reply = vec![0; length.max(in_slot)];
    firmware::execute(card, bus, &command, &mut reply);
    slot::OUTPUT.put(entry, &reply);
    bus.memory
        .scatter(&outputs, &reply[in_slot..])
        .map_err(|_| Undelivered::OutputPointer)
}

/// Where a command or a reply of `length` bytes goes on after its slot, given its first mailbox.
fn mailboxes(memory: &GuestMemory, mut address: u64, length: u64) -> Result<Vec<Span>, Fault> {
    let (mut spans, mut left) = (Vec::new(), length.saturating_sub(IN_SLOT));
    while left > 0 {
        let length = left.min(IN_MAILBOX);
        spans.push(Span { address, length });
        address = mailbox::NEXT.get(&memory.read(address, MAILBOX_SIZE)?);
        left -= length;
    }
    Ok(spans)
}
