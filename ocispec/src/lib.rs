//! Reads and edits a container's OCI runtime spec (`config.json`), and finds the settings in it that would let the
//! container past the proxy.
//!
//! These checks are used by the wrapper around the container runtime, by the hook of a Container Device Interface (CDI)
//! spec, and by the worker, the host process that serves a container's RDMA calls. Start reading at [`admission`].

pub mod admission;
pub mod config;
pub mod device_rules;
pub mod host;
pub mod nvidia;
pub mod seccomp;
pub mod view_mounts;
