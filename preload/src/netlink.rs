//! Stands in for RDMA netlink where the sandbox is denied it, with the answers of [`abi::netlink`].
//!
//! The program gets a netlink socket of the kind that is for user space. What it asks there, we answer by
//! sending to that same socket.

use core::ffi::c_int;
use core::slice;

use abi::netlink::{PATH, Record};

use crate::descriptors;
use crate::node::Status;
use crate::sys::{self, Outcome, number};

const AF_NETLINK: c_int = 16;
const NETLINK_USERSOCK: c_int = 2;
const NETLINK_RDMA: c_int = 20;
/// The high bits of the type of a message about devices.
const NLDEV: u16 = 5;

const ERROR: u16 = 2;
const DONE: u16 = 3;
const MULTI: u16 = 2;
const ACK: u16 = 4;
const DUMP: u16 = 0x300;
const EOPNOTSUPP: i32 = 95;

/// libibverbs reads no more at once.
const DATAGRAM_LEN: usize = 4096;

mod libc {
    use core::ffi::c_int;

    unsafe extern "C" {
        pub safe fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
        pub fn sendmsg(socket: c_int, message: usize, flags: c_int) -> isize;
        pub fn sendto(
            socket: c_int,
            bytes: usize,
            len: usize,
            flags: c_int,
            to: usize,
            to_len: u32,
        ) -> isize;
    }
}

/// `struct nlmsghdr`
#[derive(Clone, Copy)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

/// The hook for a symbol that a netlink library imports.
pub fn replacement(symbol: &[u8]) -> Option<usize> {
    match symbol {
        b"socket" => Some(socket as *const () as usize),
        b"sendmsg" => Some(sendmsg as *const () as usize),
        b"sendto" => Some(sendto as *const () as usize),
        _ => None,
    }
}

extern "C" fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    let made = libc::socket(family, kind, protocol);
    let is_denied = made < 0 && (family, protocol) == (AF_NETLINK, NETLINK_RDMA);
    if !is_denied || descriptors::open_briefly(PATH).map(sys::close).is_err() {
        return made;
    }
    // SAFETY: takes no pointer.
    let stand_in = unsafe {
        sys::call(
            number::SOCKET,
            [family, kind, NETLINK_USERSOCK].map(|it| it as usize),
        )
    };
    stand_in.map_or(made, |socket| socket as c_int)
}

unsafe extern "C" fn sendmsg(socket: c_int, message: usize, flags: c_int) -> isize {
    // SAFETY: the library's own `msghdr`, whose third and fourth words are its pieces and their count.
    unsafe {
        let [_, _, pieces, count] = *(message as *const [usize; 4]);
        let answered = (count == 1).then(|| *(pieces as *const [usize; 2]));
        let answered = answered.and_then(|[bytes, len]| answer(socket, bytes, len));
        answered.map_or_else(|| libc::sendmsg(socket, message, flags), sys::to_c)
    }
}

unsafe extern "C" fn sendto(
    socket: c_int,
    bytes: usize,
    len: usize,
    flags: c_int,
    to: usize,
    to_len: u32,
) -> isize {
    // SAFETY: the library's own call.
    unsafe {
        answer(socket, bytes, len).map_or_else(
            || libc::sendto(socket, bytes, len, flags, to, to_len),
            sys::to_c,
        )
    }
}

/// `None` unless this is a question about devices, on a stand-in.
///
/// # Safety
/// `bytes` must be readable for `len` bytes.
unsafe fn answer(socket: c_int, bytes: usize, len: usize) -> Option<Outcome> {
    let question_len = len.checked_sub(size_of::<Header>())?;
    // SAFETY: the caller's promise.
    let (asked, question) = unsafe {
        let header = bytes as *const Header;
        (
            header.read_unaligned(),
            slice::from_raw_parts(header.add(1).cast::<u8>(), question_len),
        )
    };
    if asked.kind >> 10 != NLDEV || !is_stand_in(socket) {
        return None;
    }
    let is_dump = asked.flags & DUMP == DUMP;
    let (mut reply, mut is_known) = (Reply::new(socket, asked), false);
    for_each_record(|kind, known, answer| {
        if kind == asked.kind && (is_dump || known == question) {
            is_known = true;
            reply.add(kind, if is_dump { MULTI } else { 0 }, answer);
        }
    });
    // An error, or 0 for an acknowledgement, and room for the header that it is about.
    let mut status = [0; 4 + size_of::<Header>()];
    if !is_known {
        status[..4].copy_from_slice(&(-EOPNOTSUPP).to_ne_bytes());
    }
    match (is_known, is_dump) {
        (true, true) => reply.add(DONE, MULTI, &status[..4]),
        (true, false) if asked.flags & ACK == 0 => {}
        _ => reply.add(ERROR, 0, &status),
    }
    Some(reply.send().map(|_| len))
}

fn is_stand_in(socket: c_int) -> bool {
    const SOL_SOCKET: usize = 1;
    const SO_PROTOCOL: usize = 38;
    let (mut protocol, mut len) = (0, 4u32);
    let arguments = [
        socket as usize,
        SOL_SOCKET,
        SO_PROTOCOL,
        &raw mut protocol as usize,
        &raw mut len as usize,
    ];
    // SAFETY: the kernel writes an int, and its length.
    let known = unsafe { sys::call(number::GETSOCKOPT, arguments) };
    known.is_ok() && protocol == NETLINK_USERSOCK
}

/// Gives `visit` the type, the question and the answer of each.
fn for_each_record(mut visit: impl FnMut(u16, &[u8], &[u8])) -> Option<()> {
    let file = descriptors::open_briefly(PATH).ok()?;
    let len = Status::of(file).map_or(0, |status| status.length());
    let mapped = sys::map_file(file, len);
    sys::close(file);
    let address = mapped.ok()?;
    // SAFETY: the file has this length, and never changes.
    let mut rest = unsafe { slice::from_raw_parts(address as *const u8, len) };
    let mut next = || {
        let record = rest.split_off(..size_of::<Record>())?;
        // SAFETY: any bytes are a record.
        let record = unsafe { record.as_ptr().cast::<Record>().read_unaligned() };
        let question = rest.split_off(..record.question_len.into())?;
        visit(
            record.kind,
            question,
            rest.split_off(..record.answer_len.into())?,
        );
        Some(())
    };
    while next().is_some() {}
    // SAFETY: it was mapped above, and is no longer used.
    unsafe { sys::unmap(address, len) };
    Some(())
}

/// Messages on their way to the socket that asked for them.
struct Reply {
    socket: c_int,
    /// The socket's own `sockaddr_nl`.
    address: [u32; 3],
    sequence: u32,
    datagram: [u8; DATAGRAM_LEN],
    len: usize,
}

impl Reply {
    fn new(socket: c_int, asked: Header) -> Reply {
        let (mut address, mut len) = ([0; 3], 12u32);
        // SAFETY: the kernel writes no more than that length.
        let _ = unsafe {
            sys::call(
                number::GETSOCKNAME,
                [
                    socket as usize,
                    &raw mut address as usize,
                    &raw mut len as usize,
                ],
            )
        };
        Reply {
            socket,
            address,
            sequence: asked.sequence,
            datagram: [0; DATAGRAM_LEN],
            len: 0,
        }
    }

    fn add(&mut self, kind: u16, flags: u16, payload: &[u8]) {
        let len = size_of::<Header>() + payload.len();
        if self.len + len > DATAGRAM_LEN {
            let _ = self.send();
        }
        if let Some(place) = self.datagram.get_mut(self.len..self.len + len) {
            let header = Header {
                len: len as u32,
                kind,
                flags,
                sequence: self.sequence,
                port: self.address[1],
            };
            // SAFETY: the place has room for the header and the payload.
            unsafe {
                let start = place.as_mut_ptr().cast::<Header>();
                start.write_unaligned(header);
                start
                    .add(1)
                    .cast::<u8>()
                    .copy_from(payload.as_ptr(), payload.len());
            }
            self.len += len;
        }
    }

    fn send(&mut self) -> Outcome {
        const MSG_DONTWAIT: usize = 0x40;
        let (bytes, len) = (
            self.datagram.as_ptr() as usize,
            core::mem::take(&mut self.len),
        );
        let arguments = [
            self.socket as usize,
            bytes,
            len,
            MSG_DONTWAIT,
            &raw const self.address as usize,
            12,
        ];
        // SAFETY: the call only reads the datagram and the address.
        unsafe { sys::call(number::SENDTO, arguments) }
    }
}
