//! The kubelet's gRPC APIs: the messages, clients and servers that `build.rs` generates from `proto/`, and the
//! string constants that go with them.

// The packages of the device plugin API, and of the pod-resources API.
tonic::include_proto!("v1beta1");
tonic::include_proto!("v1");

/// The API of drivers for Dynamic Resource Allocation.
pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

/// The API by which the kubelet finds such a driver.
pub mod registration {
    tonic::include_proto!("pluginregistration");
}

/// The version of the device plugin API, for [`RegisterRequest::version`].
pub(crate) const VERSION: &str = "v1beta1";
/// The [`Device::health`] of a unit (one of the items of a resource such as `rdma/hca`, which the API calls devices)
/// that the kubelet may give to a new pod.
pub(crate) const HEALTHY: &str = "Healthy";
/// The [`Device::health`] of a unit that counts towards the node's capacity, but is given to no new pod.
pub(crate) const UNHEALTHY: &str = "Unhealthy";
