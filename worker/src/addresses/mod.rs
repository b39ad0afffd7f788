//! Keeps a sandbox to its own source addresses.
//!
//! A RoCE or iWARP device has one table of GIDs (its addresses) for the netdevs of all network namespaces. A GID
//! is a caller's own if its netdev is in the caller's network namespace, or if it has no netdev, as on InfiniBand.
//! [`Addresses`] decides that. The sandbox's sysfs, the verbs calls ([`GidFilter`]) and the status all ask it.

mod filter;
mod gid_table;
mod lookup;
mod netlink;
mod openers;
mod ownership;
mod view;

pub use filter::GidFilter;
pub use lookup::Addresses;
pub use netlink::NetlinkClient;
pub use openers::track_openers;
pub use view::ViewNetwork;
