//! The kubelet device plugin.
//!
//! The [`Node`] turns the configuration and sysfs into each resource's units, which an endpoint keeps registered.
//! The kubelet's calls reach the [`Plugin`], whose ledger starts a grant for each container, and ends it once the
//! kubelet no longer lists the container.

pub mod api;
mod config;
mod endpoint;
mod fields;
pub mod grpc;
mod host;
mod inventory;
mod ledger;
mod node;
mod notices;
mod offer;
mod plugin;
mod pods;
mod preference;
mod relay;
mod schemas;
mod selectors;
mod standing;

pub use host::move_to_host;
pub use ledger::{Grants, Running};
pub use node::{Entitlement, Listing, Node};
pub use plugin::{Plugin, Settings};
pub use pods::Container;
pub use standing::StandingGrants;
