//! Memory keys: what each allows, and the memory behind it.

use super::buffer::{Buffer, LOG_PAGE, READABLE, Umems, WRITABLE, page_entries, translate};
use super::device_memory::BAR_ADDRESS;
use super::errors::{Status, Syndrome, require};
use super::field::Field;
use super::formats::umr;
use super::ifc::{create_mkey_in, mkc, query_mkey_out};
use super::table::Table;
use crate::memory::{Fault, Span};

/// The most pages behind one key, which bounds the card's own memory.
const MAX_PAGES: u64 = 1 << 22;

// The ways in which a key translates: `MLX5_MKC_ACCESS_MODE_*`.
const PHYSICAL: u64 = 0;
const PAGES: u64 = 1;
const DEVICE_MEMORY: u64 = 5;

/// The field that each bit of a UMR's mask changes: `MLX5_MKEY_MASK_*`.
const UMR_FIELDS: [(u64, Field); 13] = [
    (0, mkc::LEN),
    (0, mkc::LENGTH64),
    (1, mkc::LOG_PAGE_SIZE),
    (6, mkc::START_ADDR),
    (7, mkc::PD),
    (13, mkc::MKEY_7_0),
    (17, mkc::LR),
    (18, mkc::LW),
    (19, mkc::RR),
    (20, mkc::RW),
    (21, mkc::A),
    (25, mkc::RELAXED_ORDERING_WRITE),
    (29, mkc::FREE),
];

/// What is done with memory.
#[derive(Clone, Copy)]
pub enum Access {
    /// A WQE sends it.
    LocalRead,
    /// A WQE receives into it.
    LocalWrite,
    /// The peer reads it.
    RemoteRead,
    /// The peer writes it.
    RemoteWrite,
    /// The peer applies an atomic to it.
    Atomic,
}

/// Memory as a WQE or a peer names it.
#[derive(Clone, Copy)]
pub struct Keyed {
    /// The key: its number, and then a byte that changes when the number is used again.
    pub key: u64,
    /// The first address, in the key's own address space.
    pub address: u64,
    /// The number of bytes.
    pub length: u64,
}

enum Backing {
    Physical,
    /// Device memory, from this offset in the BAR. The key's addresses count from 0.
    Device(u64),
    Pages(Vec<u64>),
    Umem(Buffer),
}

/// A memory key.
pub struct Key {
    context: Vec<u8>,
    backing: Backing,
}

impl Key {
    /// The key that a `CREATE_MKEY` describes. The card has no indirect keys.
    pub fn new(command: &[u8], umems: Umems) -> Result<Self, Status> {
        let context = create_mkey_in::MEMORY_KEY_MKEY_ENTRY.bytes(command);
        let mode = mkc::ACCESS_MODE_4_2.get(context) << 2 | mkc::ACCESS_MODE_1_0.get(context);
        let backing = match (mode, create_mkey_in::MKEY_UMEM_VALID.is_set(command)) {
            (PHYSICAL, false) => Backing::Physical,
            (DEVICE_MEMORY, false) => Backing::Device(mkc::START_ADDR.get(context)),
            (PAGES, false) => {
                Backing::Pages(page_entries(create_mkey_in::KLM_PAS_MTT.bytes(command)).collect())
            }
            (PAGES, true) => {
                let number = create_mkey_in::MKEY_UMEM_ID.get(command);
                let buffer = umems.buffer(number, create_mkey_in::MKEY_UMEM_OFFSET.get(command))?;
                Backing::Umem(buffer.holding(mkc::LEN.get(context))?)
            }
            _ => return Err(Status::BadParameter),
        };
        Ok(Self {
            context: context.to_vec(),
            backing,
        })
    }

    /// The key's protection domain.
    pub fn pd(&self) -> u64 {
        mkc::PD.get(&self.context)
    }

    /// Answers `QUERY_MKEY`.
    pub fn query(&self, reply: &mut [u8]) {
        query_mkey_out::MEMORY_KEY_MKEY_ENTRY.put(reply, &self.context);
    }

    /// Applies a UMR: `request` is its control segment and context, and `list` its pages.
    pub fn modify(&mut self, request: &[u8], list: &[u8]) -> Result<(), Syndrome> {
        let forbidding = if mkc::FREE.is_set(&self.context) {
            umr::MUST_BE_IN_USE
        } else {
            umr::MUST_BE_FREE
        };
        require(
            mkc::UMR_EN.is_set(&self.context) && !forbidding.is_set(request),
            Syndrome::Bind,
        )?;
        if !list.is_empty() {
            let Backing::Pages(pages) = &mut self.backing else {
                return Err(Syndrome::Bind);
            };
            // An octoword holds two entries, and the driver pads its lists to eight.
            let room = (2 * mkc::TRANSLATIONS_OCTWORD_SIZE.get(&self.context)).next_multiple_of(8);
            let offset = umr::OFFSET_HIGH.get(request) << 16 | umr::OFFSET_LOW.get(request);
            let first = 2 * offset * umr::HAS_OFFSET.get(request);
            let count = list.len() / 8;
            require(first + count as u64 <= room.min(MAX_PAGES), Syndrome::Bind)?;
            let first = usize::try_from(first).map_err(|_| Syndrome::Bind)?;
            pages.resize(pages.len().max(first + count), 0);
            pages.splice(first..first + count, page_entries(list));
        }
        for (bit, field) in UMR_FIELDS {
            if umr::MASK.get(request) >> bit & 1 != 0 {
                field.copy(umr::CONTEXT.bytes(request), &mut self.context);
            }
        }
        Ok(())
    }
}

/// The physical memory behind `keyed`, if its key allows this access to a queue of the protection domain `pd`.
/// An access to no bytes needs no key.
pub fn resolve(
    keys: &Table<Key>,
    pd: u64,
    keyed: Keyed,
    access: Access,
) -> Result<Vec<Span>, Fault> {
    let Keyed {
        key,
        address,
        length,
    } = keyed;
    if length == 0 {
        return Ok(Vec::new());
    }
    let Key { context, backing } = keys.get(key >> 8).map_err(|_| Fault)?;
    let (permission, right) = match access {
        Access::LocalRead => (mkc::LR, READABLE),
        Access::LocalWrite => (mkc::LW, WRITABLE),
        Access::RemoteRead => (mkc::RR, READABLE),
        Access::RemoteWrite => (mkc::RW, WRITABLE),
        Access::Atomic => (mkc::A, WRITABLE),
    };
    require(
        !mkc::FREE.is_set(context) && mkc::MKEY_7_0.get(context) == key & 0xff,
        Fault,
    )?;
    require(
        mkc::PD.get(context) == pd && permission.is_set(context),
        Fault,
    )?;
    let start = match backing {
        Backing::Device(_) => 0,
        _ => mkc::START_ADDR.get(context),
    };
    let offset = address.checked_sub(start).ok_or(Fault)?;
    let end = offset.checked_add(length).ok_or(Fault)?;
    require(
        mkc::LENGTH64.is_set(context) || end <= mkc::LEN.get(context),
        Fault,
    )?;
    match backing {
        Backing::Physical => Ok(vec![Span { address, length }]),
        Backing::Device(first) => {
            let address = BAR_ADDRESS.saturating_add(*first).saturating_add(offset);
            Ok(vec![Span { address, length }])
        }
        Backing::Umem(buffer) => buffer.spans(offset, length, right),
        Backing::Pages(pages) => {
            let log_page = mkc::LOG_PAGE_SIZE.get(context);
            require(log_page >= LOG_PAGE, Fault)?;
            translate(
                pages,
                log_page,
                offset + start % (1 << log_page),
                length,
                right,
            )
        }
    }
}
