//! The parts of `rdmaproxy status`: [`collect`] asks every worker (the process that serves a sandbox's RDMA calls) for
//! its status, [`text`] and [`metrics`] format the resulting report, and [`server`] serves the metrics over HTTP.

mod client;
pub mod metrics;
mod policy;
pub mod server;
pub mod text;

pub use client::collect;
