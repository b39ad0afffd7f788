//! Tests of the device plugin between a fake kubelet, a fake sysfs and fake grants. They need neither root nor RDMA.
//!
//! `tests/guest/test_kubernetes.py`, at the top of the repository, tests the plugin with the real ones.

// Support code.
mod cluster;
mod configs;
mod fake_grants;
mod fake_kubelet;
mod fake_sysfs;

// Tests.
mod configuration;
mod lifecycle;
mod resources;
mod selection;
