//! The legacy commands, from `ib_user_verbs.h` and `uverbs_cmd.c`.

mod data_path;
mod extended;
mod plain;

pub use data_path::{POLL_CQ, POST_RECV, POST_SEND, POST_SRQ_RECV, REQ_NOTIFY_CQ};
pub use extended::QP_CREATE_MASK;
pub use plain::QUERY_QP;

use super::Command;

/// Those that every driver has.
pub fn core() -> impl Iterator<Item = &'static Command> {
    plain::ALL.iter().chain(extended::ALL)
}
