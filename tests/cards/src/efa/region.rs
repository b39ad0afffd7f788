//! Memory regions: the pages that the kernel has pinned, and who may do what to them.

use super::errors::Status;
use super::features::MAX_PAGES;
use super::formats::{command, control_buffer, reg_mr};
use crate::errors::require;
use crate::memory::{Fault, GuestMemory, Span, paged_spans};

/// What an access needs of a region. Each is the bit of that right in the command.
#[derive(Clone, Copy)]
pub enum Access {
    /// Every region allows this.
    LocalRead = 0,
    /// For a receive, and for the result of an RDMA read.
    LocalWrite = 1,
    /// For a peer's RDMA write.
    RemoteWrite = 2,
    /// For a peer's RDMA read.
    RemoteRead = 4,
}

/// A part of a region, as a WQE names it.
#[derive(Clone, Copy)]
pub struct Segment {
    /// The region's key.
    pub key: u64,
    /// The first address, counted as the region counts them.
    pub address: u64,
    /// The number of bytes.
    pub length: u64,
}

/// A memory region.
pub struct Region {
    pd: u64,
    rights: u64,
    start: u64,
    length: u64,
    log_page: u64,
    pages: Vec<u64>,
}

impl Region {
    /// The region that a command describes. Its list of pages is copied, since the driver frees that afterwards.
    pub fn new(memory: &GuestMemory, command: &[u8]) -> Result<Self, Status> {
        let [pd, rights, start, length, log_page] = [
            reg_mr::PD,
            reg_mr::RIGHTS,
            reg_mr::IOVA,
            reg_mr::LENGTH,
            reg_mr::LOG_PAGE,
        ]
        .map(|it| it.get(command));
        let page_size = 1 << log_page;
        let count = length.saturating_add(start % page_size).div_ceil(page_size);
        require(count <= MAX_PAGES, Status::Limit)?;
        let place = reg_mr::PAGES.bytes(command);
        let list = if command::IS_INDIRECT.is_set(command) {
            read_chunks(memory, place, 8 * count)?
        } else if command::HAS_BUFFER.is_set(command) {
            read_buffer(memory, place)?
        } else {
            place.to_vec()
        };
        let pages: Vec<_> = addresses(&list).collect();
        require(pages.len() as u64 >= count, Status::BadParameter)?;
        Ok(Self {
            pd,
            rights,
            start,
            length,
            log_page,
            pages,
        })
    }

    /// The physical memory behind a segment, if a QP of `pd` may access it in this way.
    pub fn spans(&self, pd: u64, segment: Segment, access: Access) -> Result<Vec<Span>, Fault> {
        let offset = segment.address.checked_sub(self.start).ok_or(Fault)?;
        let is_within = offset.saturating_add(segment.length) <= self.length;
        let is_allowed = self.rights & access as u64 == access as u64;
        require(pd == self.pd && is_within && is_allowed, Fault)?;
        let offset = offset + self.start % (1 << self.log_page);
        paged_spans(self.log_page, offset, segment.length, |index| {
            self.pages.get(index).copied()
        })
    }
}

fn addresses(list: &[u8]) -> impl Iterator<Item = u64> {
    list.as_chunks().0.iter().copied().map(u64::from_le_bytes)
}

fn read_buffer(memory: &GuestMemory, buffer: &[u8]) -> Result<Vec<u8>, Fault> {
    memory.read(
        control_buffer::ADDRESS.get(buffer),
        control_buffer::LENGTH.get(buffer),
    )
}

/// Reads at least `size` bytes of a list that is not physically contiguous. Each chunk has the addresses of some of
/// the list's own pages, and then the control buffer of the next chunk.
fn read_chunks(memory: &GuestMemory, first: &[u8], size: u64) -> Result<Vec<u8>, Fault> {
    let (mut list, mut buffer) = (Vec::new(), first.to_vec());
    while (list.len() as u64) < size {
        let chunk = read_buffer(memory, &buffer)?;
        let (pages, next) = chunk.split_last_chunk::<12>().ok_or(Fault)?;
        require(pages.len() >= 8, Fault)?;
        for page in addresses(pages) {
            list.extend(memory.read(page, 4096)?);
        }
        buffer = next.to_vec();
    }
    Ok(list)
}
