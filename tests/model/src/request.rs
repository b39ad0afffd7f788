//! One `RDMA_VERBS_IOCTL` call, as the kernel's `uverbs_ioctl.c` presents it to a method's handler.
//!
//! The proxy lays a call out as a [`IoctlFrame`]: a sealed half with the header and the inputs, and an open half
//! for the outputs. This module parses those bytes as the kernel would, and gives the model access to each
//! attribute by its id.

use std::cell::Cell;
use std::os::fd::{BorrowedFd, OwnedFd};

use abi::cast::{low_u16, low_u32, to_usize};
use proxycore::{Call, Caller, Errno, IoctlFrame};

use crate::bytes::field;

/// A handler's result. The error is what the ioctl fails with.
pub type Result<T = ()> = std::result::Result<T, Errno>;

/// The id of the attribute with the driver's own input, which the kernel calls udata.
pub const UHW_IN: u16 = 0x1000;
/// The id of the attribute for the driver's own response.
pub const UHW_OUT: u16 = 0x1001;

/// The made-up address at which the frame's two halves meet.
const BOUNDARY: u64 = 1 << 32;
/// The number given to the call's first descriptor. It is high, so that a lower one shows that the proxy
/// passed on the caller's own number.
const FIRST_DESCRIPTOR: i32 = 1000;
/// `UVERBS_ATTR_F_MANDATORY`: the call must fail if the method does not know the attribute.
const MANDATORY: u8 = 1;
/// `UVERBS_ATTR_F_VALID_OUTPUT`: the kernel has written the output.
const VALID_OUTPUT: u8 = 2;

/// Fails with `errno` unless `condition` holds.
pub fn ensure(condition: bool, errno: Errno) -> Result {
    if condition { Ok(()) } else { Err(errno) }
}

/// Converts a system call's error.
pub fn errno(error: rustix::io::Errno) -> Errno {
    Errno(error.raw_os_error())
}

/// Logs a call that a real kernel would have mishandled rather than refused, which fails the test. Returns
/// EIO.
pub fn violation(what: &str) -> Errno {
    note!("violation: {what}");
    Errno::EIO
}

/// One parsed `ib_uverbs_attr`.
struct Attribute {
    id: u16,
    len: usize,
    is_mandatory: bool,
    /// The value itself if it has up to 8 bytes, and otherwise its address.
    data: u64,
    /// The offset of the `ib_uverbs_attr` in [`IoctlRequest::memory`].
    at: usize,
    /// Whether the handler has asked for the attribute, and so knows it.
    was_seen: Cell<bool>,
}

/// One call in progress. An accessor fails with EINVAL if its attribute is missing or has the wrong size.
pub struct IoctlRequest<'a> {
    /// The thread that made the call.
    pub caller: Caller,
    /// The header's `RDMA_DRIVER_*` id.
    pub driver_id: u32,
    /// The header's object type.
    pub object: u16,
    /// The header's method, within that object type.
    pub method: u16,
    /// The descriptor that the handler made for the caller, if any.
    pub created: Option<OwnedFd>,
    /// Where the proxy would make the call on a real kernel.
    needs_caller: bool,
    frame: IoctlFrame,
    /// A copy of both halves of the frame, which the handler reads and writes.
    memory: Vec<u8>,
    attrs: Vec<Attribute>,
    /// The call's descriptors, numbered from [`FIRST_DESCRIPTOR`].
    descriptors: Vec<BorrowedFd<'a>>,
}

impl<'a> IoctlRequest<'a> {
    /// Lays `call` out as a frame, and parses that.
    pub fn new(caller: Caller, call: &'a Call) -> IoctlRequest<'a> {
        let descriptors: Vec<_> = call.descriptors().collect();
        let numbers: Vec<_> = (FIRST_DESCRIPTOR..).take(descriptors.len()).collect();
        let frame = IoctlFrame::new(call, BOUNDARY, &numbers);
        let memory = [&frame.sealed[..], &frame.open].concat();
        // An `ib_uverbs_ioctl_hdr` of 24 bytes is followed by an `ib_uverbs_attr` of 16 for each attribute.
        let header = frame.sealed.len() - to_usize(BOUNDARY - frame.address);
        let attrs = (0..to_usize(field(&memory, header + 6, 2))).map(|index| {
            let at = header + 24 + 16 * index;
            Attribute {
                id: low_u16(field(&memory, at, 2)),
                len: to_usize(field(&memory, at + 2, 2)),
                is_mandatory: memory[at + 4] & MANDATORY != 0,
                data: field(&memory, at + 8, 8),
                at,
                was_seen: Cell::new(false),
            }
        });
        IoctlRequest {
            caller,
            driver_id: low_u32(field(&memory, header + 16, 4)),
            object: low_u16(field(&memory, header + 2, 2)),
            method: low_u16(field(&memory, header + 4, 2)),
            created: None,
            needs_caller: call.needs_caller(),
            attrs: attrs.collect(),
            frame,
            memory,
            descriptors,
        }
    }

    /// Ends the call, and returns the frame with its outputs and any new descriptor. Logs a violation if the
    /// handler wrote to the sealed half, or succeeded without knowing a mandatory attribute.
    pub fn finish(mut self, succeeded: bool) -> (IoctlFrame, Option<OwnedFd>) {
        let is_udata = |attr: &Attribute| {
            self.object < 0x1000 && self.method < 0x1000 && (UHW_IN..=UHW_OUT).contains(&attr.id)
        };
        let unknown = self
            .attrs
            .iter()
            .find(|attr| attr.is_mandatory && !attr.was_seen.get() && !is_udata(attr));
        if let (true, Some(attr)) = (succeeded, unknown) {
            violation(&format!(
                "method {:#x}.{:#x} has no attribute {:#x}",
                self.object, self.method, attr.id
            ));
        }
        let (sealed, open) = self.memory.split_at(self.frame.sealed.len());
        if sealed != self.frame.sealed {
            violation("an output lies in the sealed half");
        }
        self.frame.open.copy_from_slice(open);
        (self.frame, self.created.filter(|_| succeeded))
    }

    /// Fails with a violation unless the proxy would make this call from a delegate, its task in the caller's
    /// address space. Handlers call this wherever the kernel consults `current`.
    pub fn require_callers_task(&self) -> Result {
        if self.needs_caller {
            Ok(())
        } else {
            Err(violation(
                "the worker made a call that depends on the calling task",
            ))
        }
    }

    /// Finds an attribute, and marks it as known to the handler.
    fn attr(&self, id: u16) -> Result<&Attribute> {
        let attr = self
            .attrs
            .iter()
            .find(|attr| attr.id == id)
            .ok_or(Errno::EINVAL)?;
        attr.was_seen.set(true);
        Ok(attr)
    }

    /// Converts an address in the frame to an offset in [`Self::memory`].
    fn offset(&self, address: u64) -> usize {
        to_usize(address + self.frame.sealed.len() as u64 - BOUNDARY)
    }

    /// Whether the call has the attribute `id`.
    pub fn has(&self, id: u16) -> bool {
        self.attr(id).is_ok()
    }

    /// The attribute's length in bytes, or 0 if it is absent.
    pub fn len(&self, id: u16) -> usize {
        self.attr(id).map_or(0, |attr| attr.len)
    }

    /// Reads an input of at least `min` bytes. If `min` is 0, an absent one is empty.
    pub fn bytes(&self, id: u16, min: usize) -> Result<Vec<u8>> {
        ensure(self.len(id) >= min, Errno::EINVAL)?;
        let Ok(attr) = self.attr(id) else {
            return Ok(Vec::new());
        };
        let start = if attr.len <= 8 {
            attr.at + 8
        } else {
            self.offset(attr.data)
        };
        Ok(self.memory[start..][..attr.len].to_vec())
    }

    /// Reads an input of exactly `size` bytes as a number. The size of a handle or a descriptor is 0.
    pub fn number(&self, id: u16, size: usize) -> Result<u64> {
        let attr = self.attr(id)?;
        ensure(attr.len == size, Errno::EINVAL).map(|()| attr.data)
    }

    /// Reads a number like [`Self::number`], or returns `None` if the attribute is absent.
    pub fn optional(&self, id: u16, size: usize) -> Result<Option<u64>> {
        self.has(id).then(|| self.number(id, size)).transpose()
    }

    /// Reads 4 to 8 bytes of flags, which must all be in `allowed`. An absent attribute is 0.
    pub fn flags(&self, id: u16, allowed: u64) -> Result<u64> {
        let flags = self.optional(id, self.len(id).clamp(4, 8))?.unwrap_or(0);
        ensure(flags & !allowed == 0, Errno::EINVAL).map(|()| flags)
    }

    /// Returns the descriptor that has this number in the call.
    pub fn descriptor(&self, number: u64) -> Result<BorrowedFd<'a>> {
        let number = low_u32(number).cast_signed();
        if (0..FIRST_DESCRIPTOR).contains(&number) {
            return Err(violation("a descriptor's number was not translated"));
        }
        let index =
            usize::try_from(number.saturating_sub(FIRST_DESCRIPTOR)).map_err(|_| Errno::EBADF)?;
        self.descriptors.get(index).copied().ok_or(Errno::EBADF)
    }

    /// Stores a new object's handle, or a new descriptor's number, in the attribute itself.
    pub fn put_handle(&mut self, id: u16, value: u32) -> Result {
        self.number(id, 0)?;
        let at = self.attr(id)?.at + 8;
        self.memory[at..][..8].copy_from_slice(&u64::from(value).to_le_bytes());
        Ok(())
    }

    /// Writes an output, cut to its buffer's length, and marks it valid, as `uverbs_copy_to` does.
    pub fn put(&mut self, id: u16, bytes: &[u8]) -> Result {
        let attr = self.attr(id)?;
        let (start, len, flags) = (
            self.offset(attr.data),
            attr.len.min(bytes.len()),
            attr.at + 4,
        );
        self.memory[start..][..len].copy_from_slice(&bytes[..len]);
        self.memory[flags] |= VALID_OUTPUT;
        Ok(())
    }

    /// Writes a number to an output of exactly `size` bytes.
    pub fn put_number(&mut self, id: u16, size: usize, value: u64) -> Result {
        self.number(id, size)?;
        self.put(id, &value.to_le_bytes())
    }

    /// Writes a number like [`Self::put_number`], if the call has that attribute.
    pub fn put_optional(&mut self, id: u16, size: usize, value: u64) -> Result {
        if self.has(id) {
            self.put_number(id, size, value)
        } else {
            Ok(())
        }
    }

    /// Writes the driver's response to [`UHW_OUT`], if the call has a buffer for it.
    pub fn put_udata(&mut self, bytes: &[u8]) -> Result {
        if self.len(UHW_OUT) > 0 {
            self.put(UHW_OUT, bytes)
        } else {
            Ok(())
        }
    }

    /// Fails with a violation unless the attribute has at least `len` bytes. It is for where the real driver
    /// accesses that many without checking the length.
    pub fn require_unchecked_room(&self, id: u16, len: usize) -> Result {
        match self.len(id) >= len {
            true => Ok(()),
            false => Err(violation("the driver went past the end of a buffer")),
        }
    }
}
