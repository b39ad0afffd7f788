//! The one protocol between a process and a helper that it starts: JSON messages, with descriptors, over a
//! sequenced-packet socket that is the helper's standard input. The helper answers once, with a value or an error.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, anyhow};
use rustix::net::{RecvFlags, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::packet;

/// The size of the longest message that can be received, in bytes.
const MAX_LEN: usize = 128 << 10;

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
    let text = serde_json::to_vec(message)?;
    let parts = [IoSlice::new(&text)];
    Ok(packet::send(
        socket,
        &parts,
        descriptors,
        SendFlags::empty(),
    )?)
}

/// Waits for one message, and returns it with its descriptors. Fails if the peer closes the socket first.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> anyhow::Result<(T, Vec<OwnedFd>)> {
    let mut text = vec![0; MAX_LEN];
    let parts = &mut [IoSliceMut::new(&mut text)];
    let (len, descriptors) = packet::receive(socket, parts, RecvFlags::empty())?;
    anyhow::ensure!(len > 0, "the other end has gone");
    let message = serde_json::from_slice(&text[..len]).context("a garbled message")?;
    Ok((message, descriptors))
}
