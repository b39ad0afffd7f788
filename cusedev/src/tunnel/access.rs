//! A program whose memory is what one frame holds. No address is ever followed on the host.

use std::cell::RefCell;
use std::ops::Range;
use std::os::fd::OwnedFd;

use abi::need;
use abi::tunnel::{
    Answer, BYTES, Frame, Key, MAGIC, MAX_FRAME_LEN, MAX_REGIONS, PINNED, Region, SEND, TOUCH,
    UNPINNED,
};
use proxycore::{
    Caller, CallerAccess, Errno, Failure, Handover, Need, OnLoss, Program, Programs, Token, Watch,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Handed;

/// How many unpinned ranges one answer reports. No call pins as many, so they do not pile up.
const UNPINNED_AT_ONCE: usize = 16;

/// The errors that the sentry acts on itself when a `write` gives them.
const NOT_FOR_THE_SENTRY: [i32; 4] = [libc::EAGAIN, libc::EINTR, libc::EFBIG, libc::EPIPE];

/// A frame, taken apart.
pub(super) struct Request<'a> {
    pub token: Token,
    pub frame: Frame,
    /// Copies of the program's memory, by address.
    copies: Vec<(u64, &'a [u8])>,
}

pub(super) fn parse(bytes: &[u8]) -> Result<Request<'_>, Errno> {
    let key = Key::read_from_prefix(bytes)
        .ok()
        .filter(|(key, _)| key.magic == MAGIC);
    let (Key { token, .. }, rest) = key.ok_or(Errno(need::FRAME))?;
    let (frame, mut regions) = Frame::read_from_prefix(rest).map_err(|_| Errno::EINVAL)?;
    if frame.regions as usize > MAX_REGIONS || bytes.len() > MAX_FRAME_LEN {
        return Err(Errno::EINVAL);
    }
    let mut rest = regions
        .get(frame.regions as usize * size_of::<Region>()..)
        .ok_or(Errno::EINVAL)?;
    let mut copies = Vec::new();
    for _ in 0..frame.regions {
        let (region, copy);
        (region, regions) = Region::read_from_prefix(regions).map_err(|_| Errno::EINVAL)?;
        // The sentry cuts a write short at the first address that it cannot read.
        (copy, rest) = rest
            .split_at_checked(region.length as usize)
            .ok_or(Errno::EFAULT)?;
        copies.push((region.address, copy));
    }
    match rest.is_empty() {
        true => Ok(Request {
            token,
            frame,
            copies,
        }),
        false => Err(Errno::EINVAL),
    }
}

/// The caller of one frame.
pub struct Tunnelled<'a> {
    request: Request<'a>,
    caller: Caller,
    /// Unless it has not been attached.
    program: Option<Box<dyn Program>>,
    can_attach: bool,
    handed: &'a Handed,
    has_fd_socket: bool,
    /// The count and the bytes of the answer's regions.
    answer: RefCell<(u32, Vec<u8>)>,
}

impl<'a> Tunnelled<'a> {
    pub(super) fn new(
        request: Request<'a>,
        caller: Caller,
        programs: &dyn Programs,
        handed: &'a Handed,
        has_fd_socket: bool,
    ) -> Tunnelled<'a> {
        let program = programs.enter(request.token);
        Tunnelled {
            request,
            caller: Caller {
                program: program.as_ref().map(|program| program.id()),
                ..caller
            },
            program,
            can_attach: programs.can_attach(),
            handed,
            has_fd_socket,
            answer: RefCell::default(),
        }
    }

    pub(super) fn frame(&self) -> Frame {
        self.request.frame
    }

    pub(crate) fn token(&self) -> Token {
        self.request.token
    }

    /// Serves an ioctl whose argument is a message, which the answer overwrites.
    pub(super) fn exchange<M: FromBytes + IntoBytes + Immutable>(
        &self,
        answer: impl FnOnce(M) -> Result<M, Failure>,
    ) -> Result<Option<Handover>, Failure> {
        let (mut message, address) = (M::new_zeroed(), self.request.frame.argument);
        self.read(&mut [(address, message.as_mut_bytes())])?;
        self.write(&[(address, answer(message)?.as_bytes())])?;
        Ok(None)
    }

    /// `None` if the result of the `write` can say all there is to say.
    pub(super) fn into_answer(self, errno: Option<Errno>) -> Option<Vec<u8>> {
        let unpinned = self
            .program
            .iter()
            .flat_map(|program| program.take_unpinned(UNPINNED_AT_ONCE));
        unpinned.for_each(|pages| self.push_pages(UNPINNED, &pages));
        let (errno, (regions, body)) = (errno.map_or(0, |errno| errno.0), self.answer.into_inner());
        (regions > 0 || NOT_FOR_THE_SENTRY.contains(&errno))
            .then(|| [Answer { errno, regions }.as_bytes(), &body].concat())
    }

    fn push(&self, kind: u64, address: u64, length: u64, bytes: &[u8]) {
        let (count, body) = &mut *self.answer.borrow_mut();
        *count += 1;
        body.extend(
            Region {
                address,
                length,
                kind,
            }
            .as_bytes(),
        );
        body.extend(bytes);
    }

    fn push_pages(&self, kind: u64, pages: &Range<u64>) {
        self.push(kind, pages.start, pages.end - pages.start, &[]);
    }

    fn copy_of(&self, address: u64, len: usize) -> Option<&[u8]> {
        self.request.copies.iter().find_map(|(start, bytes)| {
            bytes
                .get(usize::try_from(address.checked_sub(*start)?).ok()?..)?
                .get(..len)
        })
    }
}

impl CallerAccess for Tunnelled<'_> {
    fn caller(&self) -> Caller {
        self.caller
    }

    fn read(&self, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure> {
        let mut result = Ok(());
        for (address, buffer) in parts {
            match self.copy_of(*address, buffer.len()) {
                Some(bytes) => buffer.copy_from_slice(bytes),
                None => {
                    self.push(SEND, *address, buffer.len() as u64, &[]);
                    result = Err(Failure::Needs(Need::Memory));
                }
            }
        }
        result
    }

    fn write(&self, parts: &[(u64, &[u8])]) -> Result<(), Failure> {
        for (address, bytes) in parts {
            self.push(BYTES, *address, bytes.len() as u64, bytes);
        }
        Ok(())
    }

    fn descriptor(&self, number: i32) -> Result<Option<OwnedFd>, Failure> {
        self.handed.copy_of(self.request.token, number).map(Some)
    }

    fn has_fd_socket(&self) -> bool {
        self.has_fd_socket
    }

    fn watch(&self, pages: Range<u64>, on_loss: OnLoss) -> Result<Option<Watch>, Failure> {
        let Some(program) = &self.program else {
            // Where none can be attached, the call is refused with the reason before it pins anything.
            return if self.can_attach {
                Err(Failure::Needs(Need::Delegate))
            } else {
                Ok(None)
            };
        };
        let watch = program.watch(pages.clone(), self.request.frame.is_touched != 0, on_loss);
        match &watch {
            Ok(_) => self.push_pages(PINNED, &pages),
            Err(Failure::Needs(Need::Memory)) => self.push_pages(TOUCH, &pages),
            Err(_) => {}
        }
        watch.map(Some)
    }
}
