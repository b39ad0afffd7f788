//! Emulates RDMA netlink where the sandbox is denied it or has stable names, from the answers that the worker, the host process that serves
//! the sandbox, recorded in a file (`abi::netlink`).
//!
//! These hooks replace `socket`, `sendmsg` and `sendto` in libnl and libmnl, and the first two in UCX. In place of the denied socket the library
//! gets a `NETLINK_USERSOCK` one. When it sends a request there, the hook sends the recorded answer to that same
//! socket, from which the library reads it as usual.

use core::ffi::c_int;
use core::{mem, slice};

use abi::cast::{low_u16, low_u32, to_usize};
use abi::netlink::{PATH, RecordHeader};
use abi::notices::lacks;
use linux_raw_sys::general::{__NR_getsockname, __NR_getsockopt, __NR_sendto, __NR_socket, iovec};
use linux_raw_sys::net::{AF_NETLINK, MSG_DONTWAIT, SO_PROTOCOL, SOL_SOCKET, msghdr};
use linux_raw_sys::netlink::{
    NETLINK_RDMA, NETLINK_USERSOCK, NLM_F_ACK, NLM_F_DUMP, NLM_F_MULTI, NLMSG_DONE, NLMSG_ERROR,
    nlmsgerr, nlmsghdr, sockaddr_nl,
};

use crate::errno::EOPNOTSUPP;
use crate::sys::{self, SysResult, syscall};
use crate::{descriptors, libc, notices};

/// The RDMA netlink client that answers about devices. It is in the bits of `nlmsg_type` above the low ten.
const RDMA_NL_NLDEV: u16 = 5;

/// The longest datagram to send, which is the most that libibverbs reads at once.
const DATAGRAM_LEN: usize = 4096;

/// Returns the address of the hook for a symbol that a netlink library imports.
pub fn replacement(symbol: &[u8]) -> Option<usize> {
    match symbol {
        b"socket" => Some(socket as *const () as usize),
        b"sendmsg" => Some(sendmsg as *const () as usize),
        b"sendto" => Some(sendto as *const () as usize),
        _ => None,
    }
}

/// Returns an emulated socket if RDMA netlink is denied and the worker has recorded answers. With stable names the
/// socket always counts as denied, since the kernel would answer with the host's names.
extern "C" fn socket(family: u32, kind: u32, protocol: u32) -> c_int {
    if (family, protocol) != (AF_NETLINK, NETLINK_RDMA) {
        return libc::socket(family, kind, protocol);
    }
    notices::map_file();
    let made = if notices::sandbox_lacks(lacks::HOST_NAMES) {
        libc::set_errno(EOPNOTSUPP);
        -1
    } else {
        libc::socket(family, kind, protocol)
    };
    if made >= 0 || descriptors::open_briefly(PATH).map(sys::close).is_err() {
        return made;
    }
    // SAFETY: the call takes no pointer.
    unsafe { syscall!(__NR_socket, family, kind, NETLINK_USERSOCK) }.map_or(made, sys::to_int)
}

/// Answers a request that is in one buffer, or has its header and its attributes in one each, and passes anything else to libc.
///
/// # Safety
/// The message and its buffers must be readable.
unsafe extern "C" fn sendmsg(socket: c_int, message: *const msghdr, flags: c_int) -> isize {
    // SAFETY: the caller's promise.
    unsafe {
        let buffer = |index| {
            let buffer = *(*message).msg_iov.cast::<iovec>().add(index);
            (buffer.iov_base as usize, to_usize(buffer.iov_len))
        };
        let answered = match (*message).msg_iovlen {
            1 => answer(socket, buffer(0).0, buffer(0).1),
            2 if buffer(0).1 == size_of::<nlmsghdr>() && buffer(1).1 != 0 => {
                answer_parts(socket, buffer(0).0, buffer(1))
            }
            _ => None,
        };
        answered.map_or_else(
            || libc::sendmsg(socket, message as usize, flags),
            libc::to_c,
        )
    }
}

/// Answers a request, and passes anything else to libc.
///
/// # Safety
/// `bytes` must be readable for `len` bytes.
unsafe extern "C" fn sendto(
    socket: c_int,
    bytes: usize,
    len: usize,
    flags: c_int,
    to: usize,
    to_len: u32,
) -> isize {
    // SAFETY: the caller's promise.
    unsafe {
        answer(socket, bytes, len).map_or_else(
            || libc::sendto(socket, bytes, len, flags, to, to_len),
            libc::to_c,
        )
    }
}

/// Answers a request about devices on an emulated socket, and returns the result that sending it would have had.
/// Returns `None` for any other message or socket. A request with no recorded answer gets `EOPNOTSUPP`.
///
/// # Safety
/// `bytes` must be readable for `len` bytes.
unsafe fn answer(socket: c_int, bytes: usize, len: usize) -> Option<SysResult> {
    let attrs_len = len.checked_sub(size_of::<nlmsghdr>())?;
    // SAFETY: the caller's promise.
    unsafe { answer_parts(socket, bytes, (bytes + size_of::<nlmsghdr>(), attrs_len)) }
}

/// Does what [`answer`] does, given the address of the header, and the address and length of the attributes.
///
/// # Safety
/// Both must be readable.
unsafe fn answer_parts(socket: c_int, header: usize, attrs: (usize, usize)) -> Option<SysResult> {
    let len = size_of::<nlmsghdr>() + attrs.1;
    // SAFETY: the caller's promise.
    let (request, attrs) = unsafe {
        (
            (header as *const nlmsghdr).read_unaligned(),
            slice::from_raw_parts(attrs.0 as *const u8, attrs.1),
        )
    };
    if request.nlmsg_type >> 10 != RDMA_NL_NLDEV || !is_emulated(socket) {
        return None;
    }
    let flags = u32::from(request.nlmsg_flags);
    let is_dump = flags & NLM_F_DUMP == NLM_F_DUMP;
    let (mut reply, mut is_known) = (NetlinkReply::new(socket, request.nlmsg_seq), false);
    for_each_record(|kind, question, answer| {
        if kind == request.nlmsg_type && (is_dump || question == attrs) {
            is_known = true;
            reply.add(kind.into(), if is_dump { NLM_F_MULTI } else { 0 }, answer);
        }
    });
    // An `nlmsgerr` starts with a negated errno, which is 0 in an acknowledgement. `NLMSG_DONE` has only that.
    let mut status = [0; size_of::<nlmsgerr>()];
    if !is_known {
        status[..4].copy_from_slice(&(-EOPNOTSUPP).to_ne_bytes());
    }
    match (is_known, is_dump) {
        (true, true) => reply.add(NLMSG_DONE, NLM_F_MULTI, &status[..4]),
        (true, false) if flags & NLM_F_ACK == 0 => {}
        _ => reply.add(NLMSG_ERROR, 0, &status),
    }
    Some(reply.flush().map(|_| len))
}

/// Whether the socket has the protocol that [`socket`] substitutes.
fn is_emulated(socket: c_int) -> bool {
    let (mut protocol, mut len) = (0u32, 4u32);
    // SAFETY: the kernel writes an int, and its length.
    let known = unsafe {
        syscall!(
            __NR_getsockopt,
            socket,
            SOL_SOCKET,
            SO_PROTOCOL,
            &raw mut protocol,
            &raw mut len
        )
    };
    known.is_ok() && protocol == NETLINK_USERSOCK
}

/// Calls `visit` for each record of the worker's file, with its message type and the attributes of its request and of
/// its answer. Returns `None` if the file cannot be mapped.
fn for_each_record(mut visit: impl FnMut(u16, &[u8], &[u8])) -> Option<()> {
    let file = descriptors::open_briefly(PATH).ok()?;
    let len = sys::fstat(file).map_or(0, |status| to_usize(status.st_size.cast_unsigned()));
    let mapped = sys::map_file(file, len);
    sys::close(file);
    let address = mapped.ok()?;
    // SAFETY: the file has this length, and never changes.
    let mut rest = unsafe { slice::from_raw_parts(address as *const u8, len) };
    let mut next = || {
        let header = rest.split_off(..size_of::<RecordHeader>())?;
        // SAFETY: the slice has the header's size, and any bytes are a valid header.
        let header = unsafe { header.as_ptr().cast::<RecordHeader>().read_unaligned() };
        let question = rest.split_off(..header.question_len.into())?;
        visit(
            header.kind,
            question,
            rest.split_off(..header.answer_len.into())?,
        );
        Some(())
    };
    while next().is_some() {}
    // SAFETY: the file was mapped above, and is no longer used.
    unsafe { sys::unmap(address, len) };
    Some(())
}

/// Collects the messages of one answer into datagrams, and sends those to the socket that asked.
struct NetlinkReply {
    socket: c_int,
    /// The socket's own address.
    address: sockaddr_nl,
    /// The request's sequence number, which each message repeats.
    sequence: u32,
    datagram: [u8; DATAGRAM_LEN],
    /// How many bytes of `datagram` are filled.
    len: usize,
}

impl NetlinkReply {
    fn new(socket: c_int, sequence: u32) -> NetlinkReply {
        let mut address = sockaddr_nl {
            nl_family: 0,
            nl_pad: 0,
            nl_pid: 0,
            nl_groups: 0,
        };
        let mut len = low_u32(size_of::<sockaddr_nl>() as u64);
        // SAFETY: the kernel writes no more than that length.
        let _ = unsafe { syscall!(__NR_getsockname, socket, &raw mut address, &raw mut len) };
        NetlinkReply {
            socket,
            address,
            sequence,
            datagram: [0; DATAGRAM_LEN],
            len: 0,
        }
    }

    /// Appends a message, after sending the datagram if it is too full. A message that fits no datagram is dropped.
    fn add(&mut self, kind: u32, flags: u32, payload: &[u8]) {
        let len = size_of::<nlmsghdr>() + payload.len();
        if self.len + len > DATAGRAM_LEN {
            let _ = self.flush();
        }
        if let Some(place) = self.datagram.get_mut(self.len..self.len + len) {
            let header = nlmsghdr {
                nlmsg_len: low_u32(len as u64),
                nlmsg_type: low_u16(kind.into()),
                nlmsg_flags: low_u16(flags.into()),
                nlmsg_seq: self.sequence,
                nlmsg_pid: self.address.nl_pid,
            };
            // SAFETY: the place has room for the header and the payload.
            unsafe {
                let start = place.as_mut_ptr().cast::<nlmsghdr>();
                start.write_unaligned(header);
                start
                    .add(1)
                    .cast::<u8>()
                    .copy_from(payload.as_ptr(), payload.len());
            }
            self.len += len;
        }
    }

    /// Sends the datagram, and starts an empty one.
    fn flush(&mut self) -> SysResult {
        let (bytes, len) = (self.datagram.as_ptr(), mem::take(&mut self.len));
        let (to, to_len) = (&raw const self.address, size_of::<sockaddr_nl>());
        // SAFETY: the call only reads the datagram and the address.
        unsafe {
            syscall!(
                __NR_sendto,
                self.socket,
                bytes,
                len,
                MSG_DONTWAIT,
                to,
                to_len
            )
        }
    }
}
