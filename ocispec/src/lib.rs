//! Reads and edits a container's OCI runtime spec (`config.json`), and finds the settings in it that would let the
//! container past the proxy.
//!
//! The runtime wrapper, the CDI hook and the worker all use these checks. Start reading at [`admission`].

pub mod admission;
pub mod config;
pub mod device_rules;
pub mod host;
pub mod seccomp;
pub mod view_mounts;
