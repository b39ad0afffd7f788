//! An rdma_cm event, in the layout of `struct rdma_ucm_event_resp`. Each field is its C name,
//! offset and size in bytes.

use std::fmt;

use crate::schema::Field;

/// The value that the owner gave the id or the multicast membership.
pub(super) const UID: Field = Field::new("uid", 0, 8);
/// The id that the event is about. For a connection request it is the new id, and for a multicast
/// event the membership.
pub(super) const ID: Field = Field::new("id", 8, 4);
/// The type of the event, an `enum rdma_cm_event_type`.
pub(super) const KIND: Field = Field::new("event", 12, 4);
/// Zero, a negated error number, or a reason code of the transport.
pub(super) const STATUS: Field = Field::new("status", 16, 4);

// The types of event that the proxy acts on.
pub(super) const ADDR_RESOLVED: u64 = 0;
pub(super) const ADDR_ERROR: u64 = 1;
pub(super) const CONNECT_REQUEST: u64 = 4;
pub(super) const MULTICAST_JOIN: u64 = 12;
pub(super) const MULTICAST_ERROR: u64 = 13;

/// The names of `enum rdma_cm_event_type`, by value, less `RDMA_CM_EVENT_`.
const NAMES: [&str; 16] = [
    "ADDR_RESOLVED",
    "ADDR_ERROR",
    "ROUTE_RESOLVED",
    "ROUTE_ERROR",
    "CONNECT_REQUEST",
    "CONNECT_RESPONSE",
    "CONNECT_ERROR",
    "UNREACHABLE",
    "REJECTED",
    "ESTABLISHED",
    "DISCONNECTED",
    "DEVICE_REMOVAL",
    "MULTICAST_JOIN",
    "MULTICAST_ERROR",
    "ADDR_CHANGE",
    "TIMEWAIT_EXIT",
];

/// The bytes of one event.
pub(super) struct CmEvent(pub Vec<u8>);

impl CmEvent {
    pub fn get(&self, field: Field) -> u64 {
        field.read(&self.0)
    }

    pub fn set(&mut self, field: Field, value: u64) {
        field.write(&mut self.0, value);
    }

    pub fn name(&self) -> &'static str {
        NAMES.get(KIND.read_usize(&self.0)).unwrap_or(&"UNKNOWN")
    }
}

impl fmt::Display for CmEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (id, status) = (self.get(ID), STATUS.read_i32(&self.0));
        write!(f, "event={} id={id} status={status}", self.name())
    }
}
