//! A blocking netlink client, and a watcher for changes to links and addresses.
//!
//! Replies are returned as bytes, from which [`attribute`] picks single values. A caller parses only what it needs, so
//! nothing else that a tenant (whoever controls a sandbox) or a newer kernel puts on a link causes a parse error.

use std::io;
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer, NlasIterator,
};
use netlink_sys::{Socket, SocketAddr};

/// The size of `struct nlmsghdr`.
const HEADER_LEN: usize = 16;
/// The size of the receive buffer. The longest message is that of a link with 64 KiB of alternative names.
const DATAGRAM_LEN: usize = 96 << 10;
/// The default limit on the bytes in one dump. A tenant decides how long a dump of its own namespace is.
const MAX_DUMP_LEN: usize = 1 << 20;

/// A netlink socket. It belongs to the network namespace of the thread that opened it, and keeps that namespace
/// alive.
pub struct Netlink {
    socket: Socket,
    max_dump_len: usize,
}

/// A request: its message type, the bytes that its payload starts with (such as a `struct ifinfomsg`), and the
/// attributes that follow, each as a type and a value.
pub struct Query<'a>(pub u16, pub &'a [u8], pub &'a [(u16, &'a [u8])]);

impl Netlink {
    /// Opens a socket of a netlink family, such as `NETLINK_ROUTE`, in this thread's network namespace.
    pub fn open(protocol: libc::c_int) -> io::Result<Netlink> {
        Netlink::new(Socket::new(protocol as isize)?)
    }

    /// Takes over a new netlink socket that another process has opened.
    pub fn over(socket: OwnedFd) -> io::Result<Netlink> {
        Netlink::new(wrap(socket))
    }

    fn new(socket: Socket) -> io::Result<Netlink> {
        // Without strict checking, the kernel ignores the filters in a dump request.
        socket.set_netlink_get_strict_chk(true)?;
        Ok(Netlink {
            socket,
            max_dump_len: MAX_DUMP_LEN,
        })
    }

    /// Lifts the limit on the length of a dump. Use this only for a namespace that no tenant controls, such as the
    /// host's, whose routing table may be large.
    #[must_use]
    pub fn without_dump_limit(mut self) -> Netlink {
        self.max_dump_len = usize::MAX;
        self
    }

    /// Asks about one object, and returns the payload of the reply.
    pub fn get(&self, query: Query<'_>) -> io::Result<Vec<u8>> {
        let answer = self.exchange(query, 0)?.pop();
        answer.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }

    /// Asks for a list of objects (`NLM_F_DUMP`), and returns the payload of each reply. If the dump is too long, the rest
    /// of it stays queued, so the socket must not be used again.
    pub fn dump(&self, query: Query<'_>) -> io::Result<Vec<Vec<u8>>> {
        self.exchange(query, NLM_F_DUMP)
    }

    /// Sends a request that changes something, and waits for the kernel's acknowledgement. `flags` are added to
    /// `NLM_F_REQUEST | NLM_F_ACK`: for example, `NLM_F_CREATE`.
    pub fn change(&self, query: Query<'_>, flags: u16) -> io::Result<()> {
        self.exchange(query, NLM_F_ACK | flags).map(drop)
    }

    /// Sends a request and collects the payloads of its replies. With no `flags` there is one reply. Otherwise the
    /// replies end with `NLMSG_DONE` or an acknowledgement.
    fn exchange(&self, query: Query<'_>, flags: u16) -> io::Result<Vec<Vec<u8>>> {
        self.socket.send(&query.encode(flags)?, 0)?;
        let (mut answers, mut received) = (Vec::new(), 0);
        while received < self.max_dump_len {
            let mut datagram = Vec::with_capacity(DATAGRAM_LEN);
            // The receive never has to wait: the kernel answers during the send, and queues the next part of a dump
            // during each receive.
            received += self.socket.recv(&mut datagram, libc::MSG_DONTWAIT)?;
            let mut rest = &datagram[..];
            while let Ok(message) = NetlinkBuffer::new_checked(rest) {
                let payload = message.payload();
                // `NLMSG_ERROR` and `NLMSG_DONE` start with 0 or a negated errno.
                let code = number(payload).unwrap_or(0).cast_signed();
                match (message.message_type(), code) {
                    (NLMSG_ERROR | NLMSG_DONE, 0) => return Ok(answers),
                    (NLMSG_ERROR | NLMSG_DONE, code) => {
                        return Err(io::Error::from_raw_os_error(code.wrapping_neg()));
                    }
                    _ if flags == 0 => return Ok(vec![payload.to_vec()]),
                    _ => answers.push(payload.to_vec()),
                }
                // Messages are aligned to 4 bytes (`NLMSG_ALIGNTO`).
                let next = (message.length() as usize).next_multiple_of(4);
                rest = rest.get(next..).unwrap_or_default();
            }
        }
        Err(io::Error::other("the netlink dump is too long"))
    }
}

/// A watch on the links and IP addresses of one network namespace. It is never late: the kernel sends its
/// notification before the call that made the change returns.
pub struct Changes(Socket);

impl Changes {
    /// Starts to watch the network namespace of a new `NETLINK_ROUTE` socket. The watch keeps that namespace alive.
    pub fn watch(socket: OwnedFd) -> io::Result<Changes> {
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        let mut socket = wrap(socket);
        // One notification is enough, so the buffer is as small as it can be, and the kernel may drop the rest.
        socket.set_rx_buf_sz(0)?;
        socket.bind(&SocketAddr::new(0, groups.cast_unsigned()))?;
        Ok(Changes(socket))
    }

    /// Whether a link or an address has changed since [`Self::watch`]. An error counts as a change.
    pub fn any(&self) -> bool {
        let peeked = self
            .0
            .recv(&mut &mut [0][..], libc::MSG_DONTWAIT | libc::MSG_PEEK);
        !peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }
}

#[allow(unsafe_code)]
fn wrap(socket: OwnedFd) -> Socket {
    // SAFETY: the descriptor is open, and the result is its only owner.
    unsafe { Socket::from_raw_fd(socket.into_raw_fd()) }
}

impl Query<'_> {
    /// Encodes the part of the message that follows its `struct nlmsghdr`.
    pub fn payload(&self) -> Vec<u8> {
        let Query(_, fixed, attributes) = *self;
        let attributes: Vec<_> = attributes
            .iter()
            .map(|(kind, value)| DefaultNla::new(*kind, value.to_vec()))
            .collect();
        [fixed, &to_bytes(&attributes.as_slice())].concat()
    }

    /// Encodes the whole message, with `NLM_F_REQUEST | flags` in its header.
    fn encode(&self, flags: u16) -> io::Result<Vec<u8>> {
        let mut bytes = [&[0; HEADER_LEN][..], &self.payload()].concat();
        let len = u32::try_from(bytes.len()).map_err(io::Error::other)?;
        let mut message = NetlinkBuffer::new(&mut bytes);
        message.set_length(len);
        message.set_message_type(self.0);
        message.set_flags(NLM_F_REQUEST | flags);
        Ok(bytes)
    }
}

/// Encodes a message or a list of attributes from one of the `netlink-packet-*` crates.
pub fn to_bytes(value: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; value.buffer_len()];
    value.emit(&mut bytes);
    bytes
}

/// Finds the first attribute of the type `kind` in a list of attributes, and returns its value.
pub fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let found = NlasIterator::new(attributes)
        .map_while(Result::ok)
        .find(|attribute| attribute.kind() == kind)?;
    let end = found.length().into();
    // The value follows a 4-byte `struct nlattr`.
    found.into_inner().get(4..end)
}

/// Reads a `u32`, in native byte order, from the start of `bytes`.
pub fn number(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk().copied().map(u32::from_ne_bytes)
}

/// Returns a string attribute's value without its terminating NUL.
pub fn text(bytes: &[u8]) -> &[u8] {
    bytes.strip_suffix(b"\0").unwrap_or(bytes)
}
