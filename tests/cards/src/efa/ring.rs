//! A queue in the guest's memory. An EFA's queues are physically contiguous, since the kernel allocates them.

use super::errors::Status;
use crate::errors::require;
use crate::field::Field;
use crate::memory::{Fault, GuestMemory};

/// The place of a queue, and the card's position in it.
pub struct Ring {
    address: u64,
    depth: u64,
    entry_size: u64,
    /// The number of entries that the card has read or written.
    pub count: u64,
}

impl Ring {
    /// A queue of `depth` entries, which must be a power of two.
    pub fn new(address: u64, depth: u64, entry_size: u64) -> Result<Self, Status> {
        require(depth.is_power_of_two(), Status::BadParameter)?;
        Ok(Self {
            address,
            depth,
            entry_size,
            count: 0,
        })
    }

    fn advance(&mut self) -> Result<u64, Fault> {
        let offset = self.count % self.depth * self.entry_size;
        self.count += 1;
        self.address.checked_add(offset).ok_or(Fault)
    }

    /// Reads the next entry.
    pub fn take(&mut self, memory: &GuestMemory) -> Result<Vec<u8>, Fault> {
        memory.read(self.advance()?, self.entry_size)
    }

    /// Writes as much of `entry` as a slot holds. Its bit `phase` hands it to the guest, and is 1 on the first lap.
    /// The order of the bytes does not matter, because the guest's only CPU waits while the card works.
    pub fn publish(
        &mut self,
        memory: &GuestMemory,
        entry: &mut [u8],
        phase: Field,
    ) -> Result<(), Fault> {
        phase.set(entry, self.count / self.depth + 1);
        let size = usize::try_from(self.entry_size).map_err(|_| Fault)?;
        memory.write(self.advance()?, entry.get(..size).ok_or(Fault)?)
    }
}

/// How far a doorbell's count is ahead of the card's. A doorbell has 16 bits of it.
pub fn backlog(rung: u64, done: u64) -> u64 {
    rung.wrapping_sub(done) % (1 << 16)
}
