//! How admin commands and WQEs fail.

use crate::memory::Fault;
use crate::table::TableError;

/// Why an admin command failed: `enum efa_admin_aq_completion_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The card has no room for another object.
    Limit = 1,
    /// The card lacks the command.
    Unsupported = 3,
    /// A value is out of range, or names an object that does not exist.
    BadParameter = 5,
}

/// Why a WQE failed: `enum efa_io_comp_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// The QP is in the error state.
    Flushed = 1,
    /// The WQE is malformed, or asks for something that its QP cannot do.
    Unsupported = 3,
    /// The QP's PD has no such address handle.
    AddressHandle = 4,
    /// A local key does not allow the access.
    LocalKey = 5,
    /// The message is too long for the card, or for the receive WQE.
    LocalLength = 6,
    /// The remote key does not allow the access.
    RemoteAccess = 7,
    /// The peer has no such QP that can receive, or that QP has another Q_Key.
    RemoteQp = 9,
    /// The peer has no receive WQE.
    ReceiverNotReady = 10,
    /// The peer's receive WQE is too short.
    RemoteLength = 11,
    /// The peer's receive WQE is at fault in another way.
    RemoteReceive = 12,
    /// No card has the address.
    Unresponsive = 13,
}

impl TableError for Status {
    const FULL: Self = Self::Limit;
    const MISSING: Self = Self::BadParameter;
}

impl From<Fault> for Status {
    fn from(_: Fault) -> Self {
        Self::BadParameter
    }
}

impl From<Fault> for Syndrome {
    fn from(_: Fault) -> Self {
        Self::LocalKey
    }
}
