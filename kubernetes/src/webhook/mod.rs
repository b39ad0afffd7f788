//! The mutating admission webhook, which gives a seccomp profile to each container that asks for RDMA devices and names
//! none, and to each debug container that joins one.
//!
//! Strict isolation needs a profile, Kubernetes applies none by default, and neither driver's API can add one. A
//! MutatingAdmissionPolicy could, but Kubernetes 1.34 has those turned off, and one cannot look up a pod's claims.
//! The node checks each container that has a device, whatever was done here.

mod candidates;
mod command;
mod review;
mod server;
mod users;

pub use command::{WebhookOptions, serve};
