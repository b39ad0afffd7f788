//! The host's end of [`Packed`]: a verbs ioctl or a `write` that the preload, our library in the sandbox, sent with a
//! copy of the memory around it.

use std::cell::RefCell;
use std::ops::Range;
use std::os::fd::OwnedFd;

use abi::Packed;
use abi::cast::low_u16;
use proxycore::{Caller, CallerAccess, Failure};
use zerocopy::{FromBytes, IntoBytes};

/// One message, which becomes its own answer.
pub struct PackedCall {
    pub head: Packed,
    /// The bytes of the head as it came, and then the copy.
    bytes: Vec<u8>,
}

impl PackedCall {
    /// Parses a message. Returns `None` if it is too short or too long.
    pub fn parse(message: &[u8]) -> Option<PackedCall> {
        let (head, copy) = Packed::read_from_prefix(message).ok()?;
        (copy.len() <= Packed::CAPACITY).then(|| PackedCall {
            head: Packed {
                changed: Default::default(),
                width: 0,
                ..head
            },
            bytes: message.to_vec(),
        })
    }

    /// Returns the answer for a call that ended with `errno`, or with 0. It ends after the last output.
    pub fn answer(&mut self, errno: i32) -> &[u8] {
        self.head.errno = errno;
        self.bytes[..size_of::<Packed>()].copy_from_slice(self.head.as_bytes());
        let end = self
            .head
            .changed
            .iter()
            .map(|[_, end]| usize::from(*end))
            .max();
        &self.bytes[..size_of::<Packed>() + end.unwrap_or(0)]
    }

    fn copy(&mut self) -> &mut [u8] {
        &mut self.bytes[size_of::<Packed>()..]
    }

    /// Returns the offsets in the copy of `len` bytes at `address`, if it holds all of them.
    fn place_of(&mut self, address: u64, len: usize) -> Option<Range<usize>> {
        let start = usize::try_from(address.checked_sub(self.head.address)?).ok()?;
        Some(
            start
                ..start
                    .checked_add(len)
                    .filter(|end| *end <= self.copy().len())?,
        )
    }
}

/// Access to a caller that has sent a copy of some of its memory. Reads and writes within the copy use it, and the
/// preload copies the writes back. All else goes to `outer`.
pub struct PackedAccess<'a> {
    outer: &'a dyn CallerAccess,
    packed: RefCell<&'a mut PackedCall>,
}

impl<'a> PackedAccess<'a> {
    /// Wraps `outer`. Each write within the copy takes the next empty place in the list of changes.
    pub fn new(outer: &'a dyn CallerAccess, packed: &'a mut PackedCall) -> PackedAccess<'a> {
        PackedAccess {
            outer,
            packed: RefCell::new(packed),
        }
    }
}

impl CallerAccess for PackedAccess<'_> {
    fn caller(&self) -> Caller {
        self.outer.caller()
    }

    fn read(&self, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure> {
        let mut packed = self.packed.borrow_mut();
        let mut elsewhere = Vec::new();
        for (address, buffer) in parts {
            match packed.place_of(*address, buffer.len()) {
                Some(place) => buffer.copy_from_slice(&packed.copy()[place]),
                None => elsewhere.push((*address, &mut **buffer)),
            }
        }
        if elsewhere.is_empty() {
            Ok(())
        } else {
            self.outer.read(&mut elsewhere)
        }
    }

    fn write(&self, parts: &[(u64, &[u8])]) -> Result<(), Failure> {
        let packed = &mut **self.packed.borrow_mut();
        let mut elsewhere = Vec::new();
        for &(address, bytes) in parts {
            let place = packed.place_of(address, bytes.len());
            match place.zip(
                packed
                    .head
                    .changed
                    .iter_mut()
                    .find(|[start, end]| start == end),
            ) {
                Some((place, note)) => {
                    *note = [place.start, place.end].map(|offset| low_u16(offset as u64));
                    packed.copy()[place].copy_from_slice(bytes);
                }
                None => elsewhere.push((address, bytes)),
            }
        }
        if elsewhere.is_empty() {
            Ok(())
        } else {
            self.outer.write(&elsewhere)
        }
    }

    fn descriptor(&self, number: i32) -> Result<Option<OwnedFd>, Failure> {
        self.outer.descriptor(number)
    }

    fn has_fd_socket(&self) -> bool {
        self.outer.has_fd_socket()
    }

    fn is_anonymous(&self) -> bool {
        self.outer.is_anonymous()
    }
}
