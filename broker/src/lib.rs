//! The broker: the only process of a grant that both has privileges and takes input once a sandbox runs.
//!
//! A grant is the RDMA devices that one sandbox was given. Its *parser* reads and checks the sandbox's requests, with
//! no privilege. For what needs one, the parser asks the broker, which takes it that the parser may be hostile:
//!
//! - A request is a fixed number of integers ([`message`]). None is a path or a system call's number.
//! - The broker acts only on the granted devices, and on tasks that belong to the grant (`tasks`).
//!
//! Start reading at [`message`], then `server` and `delegate`. All `unsafe` code is under `sys`.

mod channel;
pub mod command;
mod config;
mod delegate;
mod error;
mod host;
mod inject;
pub mod message;
mod node;
mod remote_memory;
mod server;
mod stderr;
mod stubs;
mod sys;
mod tasks;

pub use channel::{Channel, Received};
pub use config::{Config, HostNode};
pub use error::Error;
pub use node::open_privately;
pub use server::run;
pub use sys::calls::has_mseal;
