//! One ioctl, as `uverbs_ioctl.c` presents it to a handler.

use std::cell::Cell;
use std::os::fd::{BorrowedFd, OwnedFd};

use proxycore::schema::Place;
use proxycore::{Call, Caller, Errno, Frame};

pub type Result<T = ()> = std::result::Result<T, Errno>;

pub const UHW_IN: u16 = 0x1000;
pub const UHW_OUT: u16 = 0x1001;

const BOUNDARY: u64 = 1 << 32;
const FIRST_DESCRIPTOR: i32 = 1000;
const MANDATORY: u8 = 1;
const VALID_OUTPUT: u8 = 2;

/// A little-endian number. Bytes past the end are zeros.
pub fn field(bytes: &[u8], offset: usize, size: usize) -> u64 {
    let present = bytes.iter().skip(offset).take(size);
    present
        .rev()
        .fold(0, |value, byte| (value << 8) | u64::from(*byte))
}

/// A struct of zeros, but for these offsets, sizes and values.
pub fn record(len: usize, fields: &[(usize, usize, u64)]) -> Vec<u8> {
    let mut bytes = vec![0; len];
    for (offset, size, value) in fields {
        bytes[*offset..][..*size].copy_from_slice(&value.to_le_bytes()[..*size]);
    }
    bytes
}

pub fn ensure(condition: bool, errno: Errno) -> Result {
    if condition { Ok(()) } else { Err(errno) }
}

pub fn violation(what: &str) -> Errno {
    note!("violation: {what}");
    Errno::EIO
}

struct Slot {
    id: u16,
    len: usize,
    is_mandatory: bool,
    data: u64,
    /// Its offset in the memory.
    at: usize,
    was_seen: Cell<bool>,
}

pub struct Request<'a> {
    pub caller: Caller,
    pub driver_id: u32,
    pub object: u16,
    pub method: u16,
    /// The descriptor that the handler made.
    pub created: Option<OwnedFd>,
    place: Place,
    frame: Frame,
    /// Both halves of the frame.
    memory: Vec<u8>,
    slots: Vec<Slot>,
    descriptors: Vec<BorrowedFd<'a>>,
}

impl<'a> Request<'a> {
    pub fn new(caller: Caller, call: &'a Call) -> Request<'a> {
        let descriptors: Vec<_> = call.descriptors().collect();
        let numbers: Vec<_> = (FIRST_DESCRIPTOR..).take(descriptors.len()).collect();
        let frame = Frame::new(call, BOUNDARY, &numbers);
        let memory = [&frame.sealed[..], &frame.open].concat();
        let header = frame.sealed.len() - (BOUNDARY - frame.address) as usize;
        let slots = (0..field(&memory, header + 6, 2) as usize).map(|index| {
            let at = header + 24 + 16 * index;
            Slot {
                id: field(&memory, at, 2) as u16,
                len: field(&memory, at + 2, 2) as usize,
                is_mandatory: memory[at + 4] & MANDATORY != 0,
                data: field(&memory, at + 8, 8),
                at,
                was_seen: Cell::new(false),
            }
        });
        Request {
            caller,
            driver_id: field(&memory, header + 16, 4) as u32,
            object: field(&memory, header + 2, 2) as u16,
            method: field(&memory, header + 4, 2) as u16,
            created: None,
            place: call.place,
            slots: slots.collect(),
            frame,
            memory,
            descriptors,
        }
    }

    pub fn finish(mut self, succeeded: bool) -> (Frame, Option<OwnedFd>) {
        let is_udata = |slot: &Slot| {
            self.object < 0x1000 && self.method < 0x1000 && (UHW_IN..=UHW_OUT).contains(&slot.id)
        };
        let unknown = self
            .slots
            .iter()
            .find(|slot| slot.is_mandatory && !slot.was_seen.get() && !is_udata(slot));
        if let (true, Some(slot)) = (succeeded, unknown) {
            violation(&format!(
                "method {:#x}.{:#x} has no attribute {:#x}",
                self.object, self.method, slot.id
            ));
        }
        let (sealed, open) = self.memory.split_at(self.frame.sealed.len());
        if sealed != self.frame.sealed {
            violation("an output lies in the sealed half");
        }
        self.frame.open.copy_from_slice(open);
        (self.frame, self.created.filter(|_| succeeded))
    }

    /// For whatever makes the kernel look at `current`.
    pub fn in_callers_task(&self) -> Result {
        match self.place {
            Place::Delegate => Ok(()),
            Place::Worker => Err(violation(
                "the worker made a call that depends on the calling task",
            )),
        }
    }

    fn slot(&self, id: u16) -> Result<&Slot> {
        let slot = self
            .slots
            .iter()
            .find(|slot| slot.id == id)
            .ok_or(Errno::EINVAL)?;
        slot.was_seen.set(true);
        Ok(slot)
    }

    fn offset(&self, address: u64) -> usize {
        (address + self.frame.sealed.len() as u64 - BOUNDARY) as usize
    }

    pub fn has(&self, id: u16) -> bool {
        self.slot(id).is_ok()
    }

    pub fn len(&self, id: u16) -> usize {
        self.slot(id).map_or(0, |slot| slot.len)
    }

    /// An input of at least `min` bytes.
    pub fn bytes(&self, id: u16, min: usize) -> Result<Vec<u8>> {
        ensure(self.len(id) >= min, Errno::EINVAL)?;
        let Ok(slot) = self.slot(id) else {
            return Ok(Vec::new());
        };
        let start = if slot.len <= 8 {
            slot.at + 8
        } else {
            self.offset(slot.data)
        };
        Ok(self.memory[start..][..slot.len].to_vec())
    }

    /// An input of exactly `size` bytes. A handle or a descriptor has none.
    pub fn number(&self, id: u16, size: usize) -> Result<u64> {
        let slot = self.slot(id)?;
        ensure(slot.len == size, Errno::EINVAL).map(|()| slot.data)
    }

    pub fn optional(&self, id: u16, size: usize) -> Result<Option<u64>> {
        self.has(id).then(|| self.number(id, size)).transpose()
    }

    pub fn flags(&self, id: u16, allowed: u64) -> Result<u64> {
        let flags = self.optional(id, self.len(id).clamp(4, 8))?.unwrap_or(0);
        ensure(flags & !allowed == 0, Errno::EINVAL).map(|()| flags)
    }

    pub fn descriptor(&self, number: u64) -> Result<BorrowedFd<'a>> {
        let number = number as i32;
        if (0..FIRST_DESCRIPTOR).contains(&number) {
            return Err(violation("a descriptor's number was not translated"));
        }
        let index =
            usize::try_from(number.saturating_sub(FIRST_DESCRIPTOR)).map_err(|_| Errno::EBADF)?;
        self.descriptors.get(index).copied().ok_or(Errno::EBADF)
    }

    /// Stores a new handle or descriptor number.
    pub fn put_word(&mut self, id: u16, value: u32) -> Result {
        self.number(id, 0)?;
        let at = self.slot(id)?.at + 8;
        self.memory[at..][..8].copy_from_slice(&u64::from(value).to_le_bytes());
        Ok(())
    }

    /// `uverbs_copy_to`
    pub fn put(&mut self, id: u16, bytes: &[u8]) -> Result {
        let slot = self.slot(id)?;
        let (start, len, flags) = (
            self.offset(slot.data),
            slot.len.min(bytes.len()),
            slot.at + 4,
        );
        self.memory[start..][..len].copy_from_slice(&bytes[..len]);
        self.memory[flags] |= VALID_OUTPUT;
        Ok(())
    }

    pub fn put_number(&mut self, id: u16, size: usize, value: u64) -> Result {
        self.number(id, size)?;
        self.put(id, &value.to_le_bytes())
    }

    pub fn put_optional(&mut self, id: u16, size: usize, value: u64) -> Result {
        if self.has(id) {
            self.put_number(id, size, value)
        } else {
            Ok(())
        }
    }

    /// The driver's response, cut to the buffer.
    pub fn answer(&mut self, bytes: &[u8]) -> Result {
        if self.len(UHW_OUT) > 0 {
            self.put(UHW_OUT, bytes)
        } else {
            Ok(())
        }
    }

    /// For where the driver does not look at a buffer's length.
    pub fn assume_room(&self, id: u16, len: usize) -> Result {
        match self.len(id) >= len {
            true => Ok(()),
            false => Err(violation("the driver went past the end of a buffer")),
        }
    }
}
