//! The allowed legacy commands, from the kernel's `ib_user_verbs.h` and `uverbs_cmd.c`.
//!
//! A command arrives by `write` on the device, or inside the ioctl method `INVOKE_WRITE`.

mod data_path;
mod extended;
mod plain;

pub use data_path::POST_SEND;
pub(crate) use data_path::{POLL_CQ, REQ_NOTIFY_CQ};
pub(crate) use extended::QP_CREATE_MASK;

use super::WriteCommand;

/// The commands that every driver has.
pub(super) fn core() -> impl Iterator<Item = &'static WriteCommand> {
    plain::ALL.iter().chain(extended::ALL)
}
