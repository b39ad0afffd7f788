//! The two ways in which Kubernetes pods get RDMA devices: the device plugin, which gives each container a grant of its
//! own, and the [`dra`] driver, which makes each claim a grant. The admission [`webhook`] serves both.
//!
//! A *grant* is a set of the node's RDMA devices and a policy of limits and features. One process on the node, its
//! *worker*, checks and serves the container's RDMA calls. "Node" and "host" both mean the machine that runs the pods.
//!
//! With the device plugin, pods ask for an extended *resource*, such as `rdma/hca`. The kubelet hands out its *units*,
//! which its API calls devices. A unit is a countable share: it stands for all of the resource's RDMA devices, or for one of
//! them. An *allocation* is the units of one resource that one container was given.
//!
//! | Modules | Job |
//! |---|---|
//! | `command` | The entry points of `rdmaproxy device-plugin` |
//! | `plugin` | The loops that poll the node's devices and its pods |
//! | `endpoint`, `service` | Each resource's socket, and the kubelet's calls on it |
//! | `allocator` | The state that the loops and the calls share; granting and releasing an allocation |
//! | `node`, `config` | Reading the plugin's configuration, and applying it to the node's devices |
//! | `offer`, `preference` | Each resource's units, and the best ones for a container |
//! | `allocation`, `allocation_links` | Naming an allocation, and the symbolic link from it to its current grant |
//! | `backend`, `standing_backend` | Starting and ending grants: the trait, and its real implementation |
//! | `grpc`, `pods` | Calling the kubelet, and asking it which container has which units |
//!
//! The DRA driver or the webhook use these too:
//!
//! | Modules | Job |
//! |---|---|
//! | `inventory`, `schemas` | The node's devices, their health, and whether the proxy supports their drivers |
//! | `config_file`, `json`, `selectors` | Reloading a configuration, reading its JSON, and choosing devices by it |
//! | `api`, `socket` | The kubelet's gRPC APIs, and serving one |
//! | `client` | The connection to the API server |
//! | `seccomp_profile` | The profile that is put on each node |
//! | `host` | Executing a driver again outside its container, so that workers outlive that container |
//! | `daemon`, `dedup_log` | The async runtime and signals; logging a lasting problem only once |

mod allocation;
mod allocation_links;
mod allocator;
pub mod api;
mod backend;
mod client;
mod command;
mod config;
mod config_file;
mod daemon;
mod dedup_log;
pub mod dra;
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
mod seccomp_profile;
mod selectors;
mod service;
mod socket;
mod standing_backend;
pub mod webhook;

pub use client::{Credentials, SERVICE_ACCOUNT_DIRECTORY};
pub use command::{CheckOutput, check, serve};
pub use host::{move_to_host, path_after_move};

// The tests in `tests/kubelet` use these to run a plugin on fake grants.
pub use allocation::ContainerName;
pub use backend::{Entitlement, GrantBackend, GrantInfo};
pub use node::NodeResources;
pub use plugin::{Plugin, PluginSettings};
