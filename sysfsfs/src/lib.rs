//! Finds the RDMA devices in a sysfs tree, and serves that tree to a sandbox without the devices that it was
//! not granted.
//!
//! [`Sysfs`] is a tree: the host's `/sys`, or a capture (a copy of some machine's, as a directory or an
//! archive). It lists [`Device`]s. A [`View`] is the filtered tree, and [`serve`] or [`mount`] makes a FUSE
//! file system of it. A [`Connection`] lets that outlive the process that serves it.
//! [`topology`] reports where the NICs and GPUs are.

mod capture;
mod device;
mod error;
mod fuse;
mod lru;
mod names;
mod pci;
mod snapshot;
mod stable_names;
mod sysfs;
pub mod topology;
mod tree;
mod view;

pub use device::{Device, PortState, Uverbs};
pub use error::Error;
pub use fuse::{Connection, Endpoint, Mounted, mount, serve};
pub use pci::{PciAddress, PciFunction, PciLink};
pub use stable_names::with_stable_names;
pub use sysfs::Sysfs;
pub use tree::FileKind;
pub use view::{FileStat, Reader, ReaderNetwork, View, ViewOptions};
