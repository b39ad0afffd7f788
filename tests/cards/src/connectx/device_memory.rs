//! Memory on the card, which the firmware calls MEMIC. The guest reaches it at the end of the BAR, and WQEs by a key.
//!
//! The driver keeps track of which parts are in use, so the card does not.

use std::ops::Range;

use crate::memory::{Fault, GuestMemory, Span};

/// Its size.
pub const SIZE: u32 = 128 << 10;
/// Its offset in the BAR.
pub const START: u32 = (1 << 24) - SIZE;
/// What is added to an offset in the BAR to make the address of a [`Span`]. No RAM is that high.
pub const BAR_ADDRESS: u64 = 1 << 62;

/// The card's own memory.
pub struct DeviceMemory(Vec<u8>);

impl DeviceMemory {
    /// Zeroed memory.
    pub fn new() -> Self {
        Self(vec![0; SIZE as usize])
    }

    fn range(&self, offset: u64, length: u64) -> Option<Range<usize>> {
        let start = usize::try_from(offset.checked_sub(START.into())?).ok()?;
        let end = start.checked_add(usize::try_from(length).ok()?)?;
        (end <= self.0.len()).then_some(start..end)
    }

    /// The bytes at an offset in the BAR, if they are this memory's.
    pub fn at(&mut self, offset: u64, length: usize) -> Option<&mut [u8]> {
        let range = self.range(offset, length as u64)?;
        Some(&mut self.0[range])
    }

    fn holding(&self, span: &Span) -> Option<Range<usize>> {
        self.range(span.address.checked_sub(BAR_ADDRESS)?, span.length)
    }

    /// Reads spans that are here or in the guest's `memory`.
    pub fn gather(&self, memory: &GuestMemory, spans: &[Span]) -> Result<Vec<u8>, Fault> {
        let mut data = Vec::new();
        for span in spans {
            match self.holding(span) {
                Some(range) => data.extend(&self.0[range]),
                None => data.extend(memory.read(span.address, span.length)?),
            }
        }
        Ok(data)
    }

    /// Spreads `data` over such spans, until either runs out.
    pub fn scatter(
        &mut self,
        memory: &GuestMemory,
        spans: &[Span],
        mut data: &[u8],
    ) -> Result<(), Fault> {
        for span in spans {
            let length = usize::try_from(span.length).map_err(|_| Fault)?;
            let part = data.split_off(..length.min(data.len())).ok_or(Fault)?;
            match self.holding(span) {
                Some(range) => self.0[range][..part.len()].copy_from_slice(part),
                None => memory.write(span.address, part)?,
            }
        }
        Ok(())
    }
}
