//! Memory that the driver has given the card as a list of pages.

use std::rc::Rc;

use super::errors::{Status, require};
use super::field::Field;
use super::formats::Entry;
use super::ifc::{any_in, umem};
use super::table::Table;
use crate::memory::{Fault, GuestMemory, Span, paged_spans};

/// The logarithm of the card's own page size, from which most page sizes are counted.
pub const LOG_PAGE: u64 = 12;

/// The bit of a page's entry that lets the card read it.
pub const READABLE: u64 = 1;
/// The bit of a page's entry that lets the card write it.
pub const WRITABLE: u64 = 2;
const FLAGS: u64 = 7;

/// The entries of a list of pages.
pub fn page_entries(list: &[u8]) -> impl Iterator<Item = u64> {
    list.as_chunks().0.iter().copied().map(u64::from_be_bytes)
}

/// The physical memory behind `length` bytes at `offset` in a list of pages, each of which must have the bit `right`.
pub fn translate(
    pages: &[u64],
    log_page: u64,
    offset: u64,
    length: u64,
    right: u64,
) -> Result<Vec<Span>, Fault> {
    paged_spans(log_page, offset, length, |index| {
        let entry = pages.get(index).filter(|&entry| entry & right != 0)?;
        Some(entry & !FLAGS)
    })
}

/// The memory of a queue, a doorbell record or a UMEM.
#[derive(Clone)]
pub struct Buffer {
    pages: Rc<[u64]>,
    log_page: u64,
    /// The offset of the buffer's first byte in `pages`.
    start: u64,
}

impl Buffer {
    /// A queue's pages as the kernel lists them. `offset` is in 64ths of a page.
    pub fn listed(list: &[u8], log_size: u64, offset: u64) -> Self {
        let log_page = LOG_PAGE + log_size;
        let pages = page_entries(list).map(|entry| entry | READABLE | WRITABLE);
        Self {
            pages: pages.collect(),
            log_page,
            start: offset << (log_page - 6),
        }
    }

    /// Passes on the buffer if it has room for `size` bytes.
    pub fn holding(self, size: u64) -> Result<Self, Status> {
        let room = (self.pages.len() as u64).saturating_mul(1 << self.log_page);
        require(
            self.start.saturating_add(size) <= room,
            Status::BadParameter,
        )?;
        Ok(self)
    }

    /// The physical memory behind a part of the buffer, whose pages must have the bit `right`.
    pub fn spans(&self, offset: u64, length: u64, right: u64) -> Result<Vec<Span>, Fault> {
        let offset = self.start.checked_add(offset).ok_or(Fault)?;
        translate(&self.pages, self.log_page, offset, length, right)
    }

    /// Reads a part of the buffer.
    pub fn read(&self, memory: &GuestMemory, offset: u64, length: u64) -> Result<Vec<u8>, Fault> {
        memory.gather(&self.spans(offset, length, READABLE)?)
    }

    /// Reads the 32-bit counter at `offset` in a doorbell record. The guest may store to it meanwhile, and a read is
    /// not atomic, so it is read until two reads agree.
    pub fn counter(&self, memory: &GuestMemory, offset: u64) -> Result<u64, Fault> {
        let mut last = self.read(memory, offset, 4)?;
        for _ in 0..8 {
            let again = self.read(memory, offset, 4)?;
            if again == last {
                break;
            }
            last = again;
        }
        Ok(Field::new(0, 32).get(&last))
    }

    /// Writes entry number `index` of a ring of `1 << log_size` slots, at the end of its slot. The last byte says
    /// which lap of the ring this is, and so hands the entry to the guest: it is written last.
    pub fn publish(
        &self,
        memory: &GuestMemory,
        log_size: u64,
        stride: u64,
        index: u64,
        entry: &Entry,
    ) -> Result<(), Fault> {
        let end = (index % (1 << log_size) + 1) * stride;
        let [body @ .., last] = entry;
        let last = last | u8::from(index >> log_size & 1 != 0);
        memory.scatter(&self.spans(end - 64, 63, WRITABLE)?, body)?;
        memory.scatter(&self.spans(end - 1, 1, WRITABLE)?, &[last])
    }
}

/// Memory that a DEVX context has pinned. Its commands name this, never a physical address.
pub struct Umem {
    buffer: Buffer,
    owner: u64,
}

impl Umem {
    /// A UMEM of the context `owner`.
    pub fn new(owner: u64, context: &[u8]) -> Self {
        let buffer = Buffer {
            pages: page_entries(umem::MTT.bytes(context)).collect(),
            log_page: LOG_PAGE + umem::LOG_PAGE_SIZE.get(context),
            start: umem::PAGE_OFFSET.get(context),
        };
        Self { buffer, owner }
    }

    /// Whether some object lives in this memory.
    pub fn is_in_use(&self) -> bool {
        Rc::strong_count(&self.buffer.pages) > 1
    }
}

/// The UMEMs that one command may name: those of its own context.
#[derive(Clone, Copy)]
pub struct Umems<'a> {
    all: &'a Table<Umem>,
    owner: u64,
}

impl<'a> Umems<'a> {
    /// Those of `all` that `command` may name.
    pub fn of(all: &'a Table<Umem>, command: &[u8]) -> Self {
        Self {
            all,
            owner: any_in::UID.get(command),
        }
    }

    /// The memory from `offset` in a UMEM.
    pub fn buffer(self, number: u64, offset: u64) -> Result<Buffer, Status> {
        let umem = self.all.get(number)?;
        require(umem.owner == self.owner, Status::NoSuchObject)?;
        let start = umem.buffer.start.saturating_add(offset);
        Ok(Buffer {
            start,
            ..umem.buffer.clone()
        })
    }

    /// A queue's doorbell record. The fields of `context` say whether it is in a UMEM, in which, and where.
    pub fn record(
        self,
        context: &[u8],
        [in_umem, number, address]: [Field; 3],
    ) -> Result<Buffer, Status> {
        let address = address.get(context);
        if in_umem.is_set(context) {
            return self.buffer(number.get(context), address)?.holding(8);
        }
        let start = address % (1 << LOG_PAGE);
        let pages = Rc::new([(address - start) | READABLE]);
        Ok(Buffer {
            pages,
            log_page: LOG_PAGE,
            start,
        })
    }
}
