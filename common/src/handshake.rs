//! The one protocol between a process and a helper that it starts: JSON messages, with descriptors, over a
//! sequenced-packet socket that is the helper's standard input. The helper answers once, with a value or an error.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, anyhow};
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The size of the longest message that can be received, in bytes.
const MAX_LEN: usize = 128 << 10;
/// The size of the ancillary data buffer, which has room for four descriptors.
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(4));

/// Creates the socket pair, and returns the starter's end and the helper's.
pub fn pair() -> std::io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

/// Sends a helper's one answer to its starter, on standard input. An error is sent as its text.
pub fn answer<T: Serialize>(
    outcome: anyhow::Result<T>,
    descriptors: &[BorrowedFd<'_>],
) -> anyhow::Result<()> {
    let outcome = outcome.map_err(|error| format!("{error:#}"));
    send(std::io::stdin(), &outcome, descriptors)
}

/// Waits for a helper's [`answer`], and fails with the helper's error if it sent one. `role` names the helper in
/// errors. The wait has no timeout, but ends if the helper exits.
pub fn await_answer<T: DeserializeOwned>(
    socket: impl AsFd,
    role: &str,
) -> anyhow::Result<(T, Vec<OwnedFd>)> {
    let (outcome, descriptors): (Result<T, String>, _) =
        receive(socket).with_context(|| format!("the {role} did not start"))?;
    Ok((outcome.map_err(|message| anyhow!(message))?, descriptors))
}

/// Sends one message, with copies of `descriptors`. A closed peer is an error, and raises no `SIGPIPE`.
pub fn send(
    socket: impl AsFd,
    message: &impl Serialize,
    descriptors: &[BorrowedFd<'_>],
) -> anyhow::Result<()> {
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = SendAncillaryBuffer::new(&mut space);
    anyhow::ensure!(
        control.push(SendAncillaryMessage::ScmRights(descriptors)),
        "too many descriptors"
    );
    let text = serde_json::to_vec(message)?;
    retry_on_intr(|| {
        sendmsg(
            &socket,
            &[IoSlice::new(&text)],
            &mut control,
            SendFlags::NOSIGNAL,
        )
    })?;
    Ok(())
}

/// Waits for one message, and returns it with its descriptors. Fails if the peer closes the socket first.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> anyhow::Result<(T, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut text = vec![0; MAX_LEN];
    let received = retry_on_intr(|| {
        recvmsg(
            &socket,
            &mut [IoSliceMut::new(&mut text)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    anyhow::ensure!(received.bytes > 0, "the other end has gone");
    let rights = |message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => descriptors.collect(),
        _ => Vec::new(),
    };
    let descriptors = control.drain().flat_map(rights).collect();
    Ok((
        serde_json::from_slice(&text[..received.bytes]).context("a garbled message")?,
        descriptors,
    ))
}
