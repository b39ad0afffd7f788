//! Sends and receives messages that carry descriptors, on a Unix socket of sequenced packets.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg,
    sendmsg, socketpair,
};

/// The size of the ancillary data of a message, which has room for four descriptors.
pub const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(4));

/// Creates a pair of connected sockets.
pub fn pair() -> Result<(OwnedFd, OwnedFd)> {
    let kind = SocketType::SEQPACKET;
    socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)
}

/// Returns the id of the process that made or connected a Unix socket's other end, if that has one in our namespace.
/// rustix's call would not do: its type cannot hold the 0 that the kernel reports otherwise.
pub fn peer(socket: impl AsFd) -> Option<u32> {
    let peer = getsockopt(&socket, PeerCredentials).ok()?;
    peer.pid().try_into().ok().filter(|pid| *pid != 0)
}

/// Sends one message, with copies of `descriptors`. A closed peer is an error, and raises no `SIGPIPE`.
pub fn send(
    socket: impl AsFd,
    parts: &[IoSlice<'_>],
    descriptors: &[BorrowedFd<'_>],
    flags: SendFlags,
) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(Errno::TOOMANYREFS);
    }
    retry_on_intr(|| sendmsg(&socket, parts, &mut control, flags | SendFlags::NOSIGNAL)).map(drop)
}

/// Receives one message, and returns its length and its descriptors. A length of 0 means that the peer has closed its
/// end. A message whose bytes or descriptors do not fit is dropped, with `EMSGSIZE`.
pub fn receive(
    socket: impl AsFd,
    parts: &mut [IoSliceMut<'_>],
    flags: RecvFlags,
) -> Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = flags | RecvFlags::CMSG_CLOEXEC;
    let received = retry_on_intr(|| recvmsg(&socket, parts, &mut control, flags))?;
    let rights = |message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => descriptors.collect(),
        _ => Vec::new(),
    };
    let descriptors = control.drain().flat_map(rights).collect();
    match (received.flags).intersects(ReturnFlags::TRUNC | ReturnFlags::CTRUNC) {
        true => Err(Errno::MSGSIZE),
        false => Ok((received.bytes, descriptors)),
    }
}
