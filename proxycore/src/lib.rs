//! The verbs ABI, its allow-list, and the routing of checked calls to a host.
//!
//! A request is copied out of the tenant and checked against the [`schema`] (`decode`), which gives a
//! [`Call`]. A [`Session`] charges it to the grant's [`Budget`] and hands it to a [`HostFile`], which lays
//! it out as a [`Frame`] for the kernel. This crate does no I/O: all of that is behind the traits in `host`.

#![forbid(unsafe_code)]

mod account;
mod call;
pub mod cm;
mod context;
pub mod decode;
pub mod doorbells;
mod failure;
mod frame;
mod gids;
mod host;
pub mod policy;
pub mod schema;
mod session;
mod trace;

pub use account::{Budget, Charge};
pub use call::{Arg, Call};
pub use failure::{Errno, Failure, Need, Refusal};
pub use frame::Frame;
pub use host::{
    CallFilter, Caller, CallerAccess, Charges, Host, HostFile, Image, Loss, Mapping, OnLoss,
    OnReady, ProcessAccess, Program, Programs, Reporter, Token, Watch,
};
pub use session::{Device, Grant, Handover, Session};
pub use trace::{Subject, Traced, short_name};
