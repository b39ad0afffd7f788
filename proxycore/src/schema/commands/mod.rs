//! The legacy commands, from `ib_user_verbs.h` and `uverbs_cmd.c`.

mod data_path;
mod extended;
mod plain;

pub use data_path::POST_SEND;
pub(crate) use data_path::{POLL_CQ, REQ_NOTIFY_CQ};
pub(crate) use extended::QP_CREATE_MASK;

use super::WriteCommand;

/// Those that every driver has.
pub(super) fn core() -> impl Iterator<Item = &'static WriteCommand> {
    plain::ALL.iter().chain(extended::ALL)
}
