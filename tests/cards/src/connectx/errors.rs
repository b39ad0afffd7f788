//! How commands and WQEs fail.

pub use crate::errors::require;
use crate::memory::Fault;

/// Why a command failed: `MLX5_CMD_STAT_*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The card lacks the command.
    UnknownCommand = 0x02,
    /// A value is out of range, or asks for something that the card lacks.
    BadParameter = 0x03,
    /// The command names an object that does not exist.
    NoSuchObject = 0x05,
    /// The card has no room for another object.
    Limit = 0x08,
    /// Another object still uses this one.
    InUse = 0x09,
    /// The QP's state does not allow the transition.
    BadQpState = 0x10,
    /// The CQ has more completions than its new size holds.
    TooManyCompletions = 0x40,
}

/// Why a WQE failed: `MLX5_CQE_SYNDROME_*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// The message is too long for the QP, or for the receive WQE.
    LocalLength = 0x01,
    /// The WQE is malformed, or asks for something that its QP cannot do.
    LocalOperation = 0x02,
    /// A local key does not allow the access.
    LocalProtection = 0x04,
    /// The QP had already failed.
    Flushed = 0x05,
    /// The memory key cannot be changed in this way.
    Bind = 0x06,
    /// The peer's QP does not allow the operation, or its receive WQE is too short.
    RemoteInvalidRequest = 0x12,
    /// The remote key does not allow the access.
    RemoteAccess = 0x13,
    /// The peer's receive WQE is at fault.
    RemoteOperation = 0x14,
    /// The peer did not answer.
    RetryExceeded = 0x15,
    /// The peer posted no receive WQE in time.
    RnrRetryExceeded = 0x16,
}

impl From<Fault> for Status {
    fn from(_: Fault) -> Self {
        Self::BadParameter
    }
}

impl From<Fault> for Syndrome {
    fn from(_: Fault) -> Self {
        Self::LocalProtection
    }
}
