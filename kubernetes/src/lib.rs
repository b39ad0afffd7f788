//! The Kubernetes device plugin, which gives each container that asks for RDMA devices a grant of its own.
//!
//! A *grant* is a set of the node's RDMA devices and a policy of limits and features. One process on the node, its
//! *worker*, checks and serves the container's RDMA calls. "Node" and "host" both mean the machine that runs the pods.
//! Pods ask for an extended *resource*, such as `rdma/hca`, and the kubelet hands out that resource's *units*, which
//! its API calls devices. A unit is a countable share: it stands for all of the resource's RDMA devices, or for one of
//! them. An *allocation* is the units of one resource that one container was given.
//!
//! | Modules | Job |
//! |---|---|
//! | `command` | The entry points of `rdmaproxy device-plugin` |
//! | `plugin` | The loops that poll the node's devices and its pods |
//! | `endpoint`, `service` | Each resource's socket, and the kubelet's calls on it |
//! | `allocator` | The state that the loops and the calls share; granting and releasing an allocation |
//! | `node`, `config`, `json`, `selectors` | Reading the configuration, and applying it to the node's devices |
//! | `inventory`, `schemas` | The node's devices, their health, and whether the proxy supports their drivers |
//! | `offer`, `preference` | Each resource's units, and the best ones for a container |
//! | `allocation`, `allocation_links` | Naming an allocation, and the symbolic link from it to its current grant |
//! | `backend`, `standing_backend` | Starting and ending grants: the trait, and its real implementation |
//! | `api`, `grpc`, `pods` | The kubelet's gRPC APIs, and asking it which container has which units |
//! | `host` | Executing the plugin again outside its container, so that workers outlive that container |
//! | `dedup_log` | Logging a lasting problem only once |

mod allocation;
mod allocation_links;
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
mod node;
mod offer;
mod plugin;
mod pods;
mod preference;
mod schemas;
mod selectors;
mod service;
mod standing_backend;

pub use command::{CheckOutput, check, serve};
pub use host::move_to_host;

// The tests in `tests/kubelet` use these to run a plugin on fake grants.
pub use allocation::ContainerName;
pub use backend::{Entitlement, GrantBackend, GrantInfo};
pub use node::NodeResources;
pub use plugin::{Plugin, PluginSettings};
