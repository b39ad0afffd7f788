//! The host's end of [`Packed`]: a verbs ioctl or a `write` that the preload, our library in the sandbox, sent with a copy of the
//! memory around it.

use std::cell::RefCell;
use std::ops::Range;
use std::os::fd::OwnedFd;

use abi::Packed;
use abi::cast::low_u16;
use proxycore::{Caller, CallerAccess, Failure};

/// Access to a caller that has sent a copy of some of its memory. Reads and writes within the copy use it, and the
/// preload copies the writes back. All else goes to `outer`.
pub struct PackedAccess<'a> {
    outer: &'a dyn CallerAccess,
    packed: RefCell<&'a mut Packed>,
}

impl<'a> PackedAccess<'a> {
    /// Wraps `outer`. Each write within the copy takes the next empty place in the list of changes.
    pub fn new(outer: &'a dyn CallerAccess, packed: &'a mut Packed) -> PackedAccess<'a> {
        PackedAccess {
            outer,
            packed: RefCell::new(packed),
        }
    }
}

/// Returns the offsets in the copy of `len` bytes at `address`, if it holds all of them.
fn place_of(packed: &Packed, address: u64, len: usize) -> Option<Range<usize>> {
    let start = usize::try_from(address.checked_sub(packed.address)?).ok()?;
    let sent = size_of_val(&packed.bytes).min(packed.length as usize);
    Some(start..start.checked_add(len).filter(|end| *end <= sent)?)
}

impl CallerAccess for PackedAccess<'_> {
    fn caller(&self) -> Caller {
        self.outer.caller()
    }

    fn read(&self, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure> {
        let packed = self.packed.borrow();
        let mut elsewhere = Vec::new();
        for (address, buffer) in parts {
            match place_of(&packed, *address, buffer.len()) {
                Some(place) => buffer.copy_from_slice(&packed.bytes.as_flattened()[place]),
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
            let place = place_of(packed, address, bytes.len());
            match place.zip(packed.changed.iter_mut().find(|[start, end]| start == end)) {
                Some((place, note)) => {
                    *note = [place.start, place.end].map(|offset| low_u16(offset as u64));
                    packed.bytes.as_flattened_mut()[place].copy_from_slice(bytes);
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
}
