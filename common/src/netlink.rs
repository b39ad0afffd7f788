//! Blocking netlink queries. Only the attributes that are asked for get parsed, so nothing else that a
//! tenant or a newer kernel puts on a link can fail a query.

use std::io;

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NlasIterator,
};
use netlink_sys::{Socket, SocketAddr};

const HEADER_LEN: usize = 16;
/// The most that the kernel puts in one datagram.
const DATAGRAM_LEN: usize = 32 << 10;
/// A tenant decides how long a dump of its namespace is.
const MAX_DUMP_LEN: usize = 1 << 20;

/// A socket of the network namespace that its thread was in. It keeps that namespace alive.
pub struct Netlink(Socket);

/// A message's kind, the struct that it starts with, and its attributes.
pub struct Query<'a>(pub u16, pub &'a [u8], pub &'a [(u16, &'a [u8])]);

impl Netlink {
    pub fn open(protocol: libc::c_int) -> io::Result<Netlink> {
        let socket = Socket::new(protocol as isize)?;
        // Without it, dumps ignore their filters.
        socket.set_netlink_get_strict_chk(true)?;
        Ok(Netlink(socket))
    }

    pub fn get(&self, query: Query<'_>) -> io::Result<Vec<u8>> {
        let answer = self.exchange(query, 0)?.pop();
        answer.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }

    pub fn dump(&self, query: Query<'_>) -> io::Result<Vec<Vec<u8>>> {
        self.exchange(query, NLM_F_DUMP)
    }

    fn exchange(&self, query: Query<'_>, flags: u16) -> io::Result<Vec<Vec<u8>>> {
        self.0.send(&query.encode(flags), 0)?;
        let (mut answers, mut received) = (Vec::new(), 0);
        while received < MAX_DUMP_LEN {
            let mut datagram = Vec::with_capacity(DATAGRAM_LEN);
            // The kernel answers within the send, and continues a dump within each receive.
            received += self.0.recv(&mut datagram, libc::MSG_DONTWAIT)?;
            let mut rest = &datagram[..];
            while let Ok(message) = NetlinkBuffer::new_checked(rest) {
                let payload = message.payload();
                match (message.message_type(), number(payload).unwrap_or(0) as i32) {
                    (NLMSG_ERROR | NLMSG_DONE, 0) => return Ok(answers),
                    (NLMSG_ERROR | NLMSG_DONE, code) => {
                        return Err(io::Error::from_raw_os_error(code.wrapping_neg()));
                    }
                    _ if flags == 0 => return Ok(vec![payload.to_vec()]),
                    _ => answers.push(payload.to_vec()),
                }
                let next = (message.length() as usize).next_multiple_of(4);
                rest = rest.get(next..).unwrap_or_default();
            }
        }
        Err(io::Error::other("the netlink dump is too long"))
    }
}

/// Tells whether a link or an address has changed in the network namespace that its thread was in.
/// The kernel sends its notice before the call that made the change returns.
pub struct Changes(Socket);

impl Changes {
    /// Starts to watch this thread's namespace, and keeps that alive.
    pub fn watch() -> io::Result<Changes> {
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        let mut socket = Socket::new(libc::NETLINK_ROUTE as isize)?;
        // One notice is enough, so the kernel may drop the rest.
        socket.set_rx_buf_sz(0)?;
        socket.bind(&SocketAddr::new(0, groups as u32))?;
        Ok(Changes(socket))
    }

    /// Whether anything has changed since [`Self::watch`]. An error counts as a change.
    pub fn any(&self) -> bool {
        let peeked = self
            .0
            .recv(&mut &mut [0][..], libc::MSG_DONTWAIT | libc::MSG_PEEK);
        !peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }
}

impl Query<'_> {
    /// Its bytes after the header.
    pub fn payload(&self) -> Vec<u8> {
        self.encode(0).split_off(HEADER_LEN)
    }

    fn encode(&self, flags: u16) -> Vec<u8> {
        let Query(kind, fixed, attributes) = *self;
        let attributes: Vec<_> = attributes
            .iter()
            .map(|(kind, value)| DefaultNla::new(*kind, value.to_vec()))
            .collect();
        let len = HEADER_LEN + fixed.len() + attributes.as_slice().buffer_len();
        let mut bytes = vec![0; len];
        let mut message = NetlinkBuffer::new(&mut bytes);
        message.set_length(len as u32);
        message.set_message_type(kind);
        message.set_flags(NLM_F_REQUEST | flags);
        let (start, rest) = bytes[HEADER_LEN..].split_at_mut(fixed.len());
        start.copy_from_slice(fixed);
        attributes.as_slice().emit(rest);
        bytes
    }
}

/// The value of the first attribute of this kind.
pub fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let found = NlasIterator::new(attributes)
        .map_while(Result::ok)
        .find(|attribute| attribute.kind() == kind)?;
    let end = found.length().into();
    found.into_inner().get(4..end)
}

pub fn number(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk().copied().map(u32::from_ne_bytes)
}

pub fn text(bytes: &[u8]) -> &[u8] {
    bytes.strip_suffix(b"\0").unwrap_or(bytes)
}
