//! The verbs ABI, its allow-list, and the routing of checked calls to a host.
//!
//! A request is copied out of the tenant and checked against the [`schema`] (`decode`), which gives a
//! [`Call`]. A [`UverbsSession`] charges it to the grant's [`Budget`] and hands it to a [`HostFile`], which lays
//! it out as a [`IoctlFrame`] for the kernel. This crate does no I/O: all of that is behind the traits in `host`.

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
mod trace;

pub use account::{Budget, Charge};
pub use call::Call;
pub use caller::{Caller, CallerAccess, Image, Loss, OnLoss, ProcessAccess, Watch};
pub use device::ProxiedDevice;
pub use failure::{Errno, Failure, Need, Refusal};
pub use frame::IoctlFrame;
pub use grant::{GrantState, Reporter};
pub use gvisor::{OnReady, Program, Programs, Token};
pub use host::{CallFilter, Charges, HostDevice, HostFile};
pub use mmap::MmapArgs;
pub use schema::Arg;
pub use session::{Handover, UverbsSession};
pub use trace::{TraceLine, TraceSubject, short_name};
