//! The Kubernetes device plugin, which gives each container that asks for RDMA devices a grant of its own.
//!
//! A *grant* is a set of the node's RDMA devices and a policy, served by one worker process. Pods ask for an extended
//! *resource*, such as `rdma/hca`, and the kubelet hands out that resource's *units*, which its API calls devices.
//! An *allocation* is the units of one resource that one container was given.
//!
//! | Modules | Job |
//! |---|---|
//! | `command` | The entry points of `rdmaproxy device-plugin` |
//! | `plugin` | The loops that follow the node and its pods |
//! | `endpoint`, `service` | Each resource's socket, and the kubelet's calls on it |
//! | `allocator` | What those calls and loops do |
//! | `node`, `config`, `inventory`, `selectors`, `offer` | From the configuration and sysfs to each resource's units |
//! | `links`, `backend`, `standing` | Starting a grant for each allocation, and ending it |
//! | `host` | Moving from the plugin's container to the node |

mod allocation;
mod allocator;
pub mod api;
mod backend;
mod command;
mod config;
mod dedup_log;
mod endpoint;
mod grpc;
mod host;
mod inventory;
mod json;
mod links;
mod node;
mod offer;
mod plugin;
mod pods;
mod preference;
mod schemas;
mod selectors;
mod service;
mod standing;

pub use command::{CheckOutput, check, serve};
pub use host::move_to_host;

// The tests in `tests/kubelet` use these to run a plugin on fake grants.
pub use allocation::ContainerName;
pub use backend::{Entitlement, GrantBackend, GrantInfo};
pub use node::NodeResources;
pub use plugin::{Plugin, PluginSettings};
