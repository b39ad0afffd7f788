//! `rdmaproxy doctor` and `rdmaproxy selftest`: checks that an operator runs on a host.

pub mod doctor;
mod kernel;
pub mod selftest;
