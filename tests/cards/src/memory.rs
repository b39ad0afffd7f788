//! The guest's physical memory.
//!
//! It is read and written through QEMU's memfd rather than mapped. A wild address is then an error, and memory that
//! the guest changes under the card needs no `unsafe`.

use std::fs::File;
use std::os::unix::fs::FileExt;

/// An access to an address that has no memory, or that the card may not use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

/// A range of physical addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The first address.
    pub address: u64,
    /// The number of bytes.
    pub length: u64,
}

/// The physical memory behind `length` bytes at `offset` in a list of pages. `page` gives the address of each page
/// that may be used.
pub fn paged_spans(
    log_page: u64,
    mut offset: u64,
    length: u64,
    page: impl Fn(usize) -> Option<u64>,
) -> Result<Vec<Span>, Fault> {
    let (page_size, end) = (1 << log_page, offset.checked_add(length).ok_or(Fault)?);
    let mut spans = Vec::new();
    while offset < end {
        let index = usize::try_from(offset >> log_page).map_err(|_| Fault)?;
        let within = offset % page_size;
        let address = page(index).and_then(|page| page.checked_add(within));
        let (address, length) = (
            address.ok_or(Fault)?,
            (page_size - within).min(end - offset),
        );
        spans.push(Span { address, length });
        offset += length;
    }
    Ok(spans)
}

/// A range of RAM, and the file that holds it.
pub struct Region {
    /// Where the guest has it.
    pub span: Span,
    /// The file that QEMU maps.
    pub file: File,
    /// Where it starts in the file.
    pub offset: u64,
}

/// All of the guest's RAM.
#[derive(Default)]
pub struct GuestMemory(pub Vec<Region>);

impl GuestMemory {
    fn locate(&self, address: u64, length: u64) -> Result<(&File, u64), Fault> {
        let found = self.0.iter().find_map(|region| {
            let within = address.checked_sub(region.span.address)?;
            (within.checked_add(length)? <= region.span.length)
                .then(|| (&region.file, region.offset + within))
        });
        found.ok_or(Fault)
    }

    /// Reads `length` bytes.
    pub fn read(&self, address: u64, length: u64) -> Result<Vec<u8>, Fault> {
        let (file, offset) = self.locate(address, length)?;
        let mut data = vec![0; usize::try_from(length).map_err(|_| Fault)?];
        file.read_exact_at(&mut data, offset).map_err(|_| Fault)?;
        Ok(data)
    }

    /// Writes `data`. The guest sees the bytes of one call in any order, and those of successive calls in order.
    pub fn write(&self, address: u64, data: &[u8]) -> Result<(), Fault> {
        let (file, offset) = self.locate(address, data.len() as u64)?;
        file.write_all_at(data, offset).map_err(|_| Fault)
    }

    /// Reads the spans, one after another.
    pub fn gather(&self, spans: &[Span]) -> Result<Vec<u8>, Fault> {
        let mut data = Vec::new();
        for span in spans {
            data.extend(self.read(span.address, span.length)?);
        }
        Ok(data)
    }

    /// Spreads `data` over the spans, until either runs out.
    pub fn scatter(&self, spans: &[Span], mut data: &[u8]) -> Result<(), Fault> {
        for span in spans {
            let length = usize::try_from(span.length).map_err(|_| Fault)?;
            let (part, rest) = data.split_at(length.min(data.len()));
            self.write(span.address, part)?;
            data = rest;
        }
        Ok(())
    }

    /// Zeroed memory from address 0.
    #[cfg(test)]
    pub fn anonymous(length: u64) -> Self {
        let flags = rustix::fs::MemfdFlags::CLOEXEC;
        let file = File::from(rustix::fs::memfd_create("guest", flags).unwrap());
        file.set_len(length).unwrap();
        let span = Span { address: 0, length };
        Self(vec![Region {
            span,
            file,
            offset: 0,
        }])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ram_can_be_reached() {
        let memory = GuestMemory::anonymous(4096);
        assert_eq!(memory.write(4094, b"ab"), Ok(()));
        assert_eq!(memory.read(4094, 2).unwrap(), b"ab");
        assert_eq!(memory.write(4095, b"ab"), Err(Fault));
        assert_eq!(memory.read(u64::MAX, 2), Err(Fault));
        assert_eq!(memory.read(1, u64::MAX), Err(Fault));
    }
}
