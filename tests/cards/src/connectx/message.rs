//! What one QP sends another, and the answer. The fabric carries whole messages: it has no packets, and loses none.

use std::time::Duration;

use super::errors::Syndrome;
use super::formats::GRH_SIZE;
use super::key::Keyed;
use super::qp::Service;
use super::roce::RoceAddress;

/// The number by which peers know the GSI QP.
pub const GSI_QP: u64 = 1;

/// A port on the fabric.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PortAddress {
    /// An InfiniBand port's only address.
    Lid(u64),
    /// One of an Ethernet port's addresses.
    Roce(RoceAddress),
}

/// A QP on the fabric.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Address {
    /// Its port.
    pub port: PortAddress,
    /// Its number.
    pub qpn: u64,
}

/// What a message asks for.
#[derive(Clone, Copy)]
pub enum Operation {
    /// The payload goes into a receive WQE.
    Send,
    /// The payload goes into this memory.
    Write(Keyed),
    /// The answer holds this memory.
    Read(Keyed),
    /// This memory is set to the second value if it holds the first. The answer holds what it was.
    CompareSwap(Keyed, u64, u64),
    /// The value is added to this memory. The answer holds what it was.
    FetchAdd(Keyed, u64),
}

/// The headers that a message gets from its QP's path or its address vector.
pub struct Route {
    /// The sender.
    pub from: Address,
    /// The receiver.
    pub to: Address,
    /// The service level.
    pub level: u64,
    /// A datagram's Q_Key, or a DC request's access key.
    pub key: u64,
    /// A datagram's GRH, or the IP header in its place.
    pub grh: Option<[u8; GRH_SIZE]>,
}

/// A request on the fabric.
pub struct Message {
    /// The sender's transport service.
    pub service: Service,
    /// Where it comes from and goes to.
    pub route: Route,
    /// What it asks for.
    pub operation: Operation,
    /// The data of a send or a write.
    pub payload: Vec<u8>,
    /// Its immediate data.
    pub immediate: Option<u64>,
    /// Whether the sender asks for an event at the receiver.
    pub solicited: bool,
}

/// Why a message had no effect.
#[derive(Clone, Copy)]
pub enum Refusal {
    /// No QP was there to take it.
    Silence,
    /// The receiver has no receive WQE, and asks the sender to wait this long.
    NotReady(Duration),
    /// The receiver has rejected it, and the sender is to fail in this way.
    Rejected(Syndrome),
}
