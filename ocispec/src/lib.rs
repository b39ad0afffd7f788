//! Reads a container's OCI spec, and checks what it would give the container.
//!
//! The runtime wrapper, its hooks and the worker all use these checks.

pub mod admission;
pub mod config;
pub mod device_rules;
pub mod host;
pub mod seccomp;
pub mod view_mounts;
