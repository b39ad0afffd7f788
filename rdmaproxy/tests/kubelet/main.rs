//! The device plugin between a model of the kubelet, a made-up sysfs and a model of grants.
//! tests/guest/test_kubernetes.py has the real ones.

mod configuration;
mod grants;
mod machine;
mod model;
mod resources;
mod selection;
