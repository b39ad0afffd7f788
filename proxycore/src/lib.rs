//! The validator of rdmaproxy: it decides which of a tenant's RDMA requests reach the host's
//! kernel.
//!
//! The tenant is whoever controls the sandbox, and is not trusted, and a grant is the set of
//! devices and the [`policy`] that it was given. Each verbs request is copied out of the tenant's
//! memory and checked against the [`schema`], an allow-list, by [`decode`], which gives a [`Call`].
//! A [`UverbsSession`] counts the call against the limits in the grant's [`Budget`] and hands it to
//! a [`HostFile`], which lays it out as an [`IoctlFrame`] for the kernel. [`cm`] does the same job
//! for the connection manager, `rdma_cm`.
//!
//! This crate does no I/O. It reaches the tenant through [`CallerAccess`], the kernel through
//! [`HostFile`], and the log through [`Reporter`].

#![forbid(unsafe_code)]

mod account;
mod call;
mod caller;
pub mod cm;
mod context;
pub mod decode;
mod device;
pub mod doorbells;
mod failure;
mod frame;
mod gids;
mod grant;
mod gvisor;
mod host;
mod kernel_file;
mod mmap;
pub mod policy;
pub mod schema;
mod session;
mod tally;
mod trace;

pub use account::{Budget, Charge};
pub use call::Call;
pub use caller::{Caller, CallerAccess, Image, Loss, OnLoss, ProcessAccess, SharedMemory, Watch};
pub use device::ProxiedDevice;
pub use failure::{Errno, Failure, Need, Refusal};
pub use frame::IoctlFrame;
pub use grant::{GrantState, Reporter};
pub use gvisor::{OnReady, Program, Programs, Token};
pub use host::{CallFilter, Charges, HostFile, UverbsHost};
pub use mmap::MmapArgs;
pub use schema::Arg;
pub use session::{Handover, UverbsSession};
pub use tally::Tally;
pub use trace::{TraceLine, TraceSubject, short_name};
