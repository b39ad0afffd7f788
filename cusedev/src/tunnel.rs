//! The worker's end of [`messages::tunnel`].

use std::cell::RefCell;
use std::os::fd::OwnedFd;

use messages::tunnel::{CALL, DONE, Frame, IDENTIFY, MAGIC, MAX_LEN, MAX_REGIONS, Region, WANTS};
use proxycore::{Caller, Errno, Failure, Need, Session, Tenant};
use zerocopy::{FromBytes, IntoBytes};

use crate::greeting::errno_of;

pub fn is_frame(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC.as_bytes())
}

/// Serves a written frame, and returns the one for the next `read`.
pub fn answer(
    session: &Session,
    caller: Caller,
    host_device: u64,
    bytes: &[u8],
) -> Result<Vec<u8>, Errno> {
    let (frame, regions) = parse(bytes).ok_or(Errno::EINVAL)?;
    let done = Frame {
        magic: MAGIC,
        kind: DONE,
        ..Frame::default()
    };
    match frame.kind {
        IDENTIFY => {
            return Ok(Frame {
                argument: host_device,
                ..done
            }
            .as_bytes()
            .to_vec());
        }
        CALL => {}
        _ => return Err(Errno::EINVAL),
    }
    let tenant = Tunnelled {
        caller,
        regions,
        answer: RefCell::default(),
    };
    let result = session.ioctl_at(&tenant, frame.argument);
    let (regions, body) = tenant.answer.into_inner();
    let frame = match result {
        Ok(None) => done,
        Ok(Some(handover)) => Frame {
            argument: handover.address,
            width: handover.width as u32,
            ..done
        },
        Err(Failure::Needs(Need::Memory)) => Frame {
            kind: WANTS,
            ..done
        },
        Err(failure) => Frame {
            errno: errno_of(&failure).0,
            ..done
        },
    };
    let answer = [Frame { regions, ..frame }.as_bytes(), &body].concat();
    if answer.len() > MAX_LEN {
        Err(Errno::EINVAL)
    } else {
        Ok(answer)
    }
}

/// Copies of the application's memory, by address.
type Regions<'a> = Vec<(u64, &'a [u8])>;

fn parse(bytes: &[u8]) -> Option<(Frame, Regions<'_>)> {
    let (frame, mut rest) = Frame::read_from_prefix(bytes).ok()?;
    if frame.regions as usize > MAX_REGIONS {
        return None;
    }
    let mut regions = Vec::new();
    for _ in 0..frame.regions {
        let (region, after) = Region::read_from_prefix(rest).ok()?;
        let (bytes, after) = after.split_at_checked(usize::try_from(region.length).ok()?)?;
        regions.push((region.address, bytes));
        rest = after;
    }
    rest.is_empty().then_some((frame, regions))
}

/// An application whose memory is what the frame holds. No address is ever followed on the host.
struct Tunnelled<'a> {
    caller: Caller,
    regions: Regions<'a>,
    /// The count and the bytes of the answer's regions.
    answer: RefCell<(u32, Vec<u8>)>,
}

impl Tunnelled<'_> {
    fn push(&self, address: u64, length: usize, bytes: &[u8]) {
        let (count, body) = &mut *self.answer.borrow_mut();
        *count += 1;
        body.extend(
            Region {
                address,
                length: length as u64,
            }
            .as_bytes(),
        );
        body.extend(bytes);
    }
}

impl Tenant for Tunnelled<'_> {
    fn caller(&self) -> Caller {
        self.caller
    }

    fn read(&self, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure> {
        let mut result = Ok(());
        for (address, buffer) in parts {
            match self
                .regions
                .iter()
                .find(|(start, bytes)| start == address && bytes.len() == buffer.len())
            {
                Some((_, bytes)) => buffer.copy_from_slice(bytes),
                None => {
                    self.push(*address, buffer.len(), &[]);
                    result = Err(Failure::Needs(Need::Memory));
                }
            }
        }
        result
    }

    fn write(&self, parts: &[(u64, &[u8])]) -> Result<(), Failure> {
        parts
            .iter()
            .for_each(|(address, bytes)| self.push(*address, bytes.len(), bytes));
        Ok(())
    }

    fn descriptor(&self, _: i32) -> Result<Option<OwnedFd>, Failure> {
        Ok(None)
    }

    fn has_mailbox(&self) -> bool {
        true
    }

    fn can_delegate(&self) -> bool {
        false
    }
}
