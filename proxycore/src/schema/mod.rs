//! The allow-list of verbs operations. Whatever is not in these tables does not reach the kernel.
//!
//! An operation is an ioctl [`Method`] or a legacy [`WriteCommand`]. The tables in [`methods`] and
//! [`commands`] describe the RDMA core, and each of [`drivers`] adds its own. Names are the
//! kernel's, so that a test can check every number against the uapi headers.

mod args;
mod attr;
pub mod commands;
mod driver;
pub mod drivers;
mod firmware;
mod listing;
pub mod methods;
mod needs;
pub mod objects;
mod operation;
mod payload;
pub mod probes;
pub mod rules;

pub use args::{Arg, CallArgs};
pub use attr::{Attr, AttrKind, CORE_IN, CORE_OUT, UHW_IN, UHW_OUT, WRITE_CMD};
pub use driver::{Driver, DriverData, Extension, MapCheck};
pub use firmware::{Allowed, BitField, FirmwareRule};
pub use listing::Operation;
pub use needs::CallerNeeds;
pub use operation::{Check, Effect, Method, ObjectType, Routing, Verb, WriteCommand};
pub use payload::{Field, MAX_LEN, Payload, Role, Rule, Then, When};
