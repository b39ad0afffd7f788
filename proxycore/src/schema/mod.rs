//! The allow-list. Whatever is not in these tables does not reach the kernel.
//!
//! Names are the kernel's own, so that a test can hold every number against the uapi headers.

mod attr;
pub mod commands;
mod driver;
pub mod drivers;
mod firmware;
mod listing;
pub mod methods;
pub mod objects;
mod operation;
mod payload;
pub mod rules;

pub use attr::{Attr, CORE_IN, CORE_OUT, Kind, UHW_IN, UHW_OUT, WRITE_CMD};
pub use driver::{Driver, DriverData, Extension, MapCheck};
pub use firmware::{Allowed, BitField, FirmwareRule};
pub use listing::Operation;
pub use operation::{Check, Command, Effect, Method, Object, Place, Routing, Verb};
pub use payload::{Field, MAX_LEN, Payload, Role, Rule, Then, When};
