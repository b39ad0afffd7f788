//! The RDMA devices of a sysfs tree, and a faithful, filtered view of that tree.
//!
//! [`Sysfs`] is a tree, the host's or a capture. A [`View`] subtracts from it the devices
//! that were not granted, and [`serve`] answers the kernel's FUSE requests from a view.

mod capture;
mod device;
mod error;
mod fuse;
mod names;
mod pci;
mod recent;
mod sysfs;
pub mod topology;
mod tree;
mod view;

pub use capture::SnapshotOptions;
pub use device::{Device, PortState, Uverbs};
pub use error::Error;
pub use fuse::{Mounted, mount, serve};
pub use pci::{PciAddress, PciFunction, PciLink};
pub use sysfs::Sysfs;
pub use tree::Kind;
pub use view::{Node, Reader, ReaderNetwork, View, ViewOptions};
