//! The names by which the plugin knows what the kubelet has handed out, and to whom.

use std::collections::BTreeSet;
use std::fmt;

use itertools::Itertools;

/// The units of one resource that the kubelet gave to one container. A unit is one countable share of a resource, which
/// the kubelet's API calls a device.
///
/// This is all that the kubelet's calls tell a plugin: they name neither the pod nor the container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// The resource's full name, such as `rdma/hca`.
    pub resource: String,
    /// The ids of the units. The kubelet lists them in no fixed order.
    pub ids: BTreeSet<String>,
}

impl Allocation {
    /// Makes an allocation from the ids in one of the kubelet's requests.
    pub fn new(resource: &str, ids: Vec<String>) -> Allocation {
        Allocation {
            resource: resource.to_owned(),
            ids: ids.into_iter().collect(),
        }
    }

    /// Returns `units-HASH`, which names the symbolic link to the allocation's mounts, and its device in the Container
    /// Device Interface.
    ///
    /// The kubelet stores `Allocate` responses that contain this name, so it must be the same in every release.
    pub fn name(&self) -> String {
        let text = format!("{} {}", self.resource, self.ids.iter().join(" "));
        format!("units-{}", stable_hash(&text))
    }
}

/// Returns the 64-bit FNV-1a hash of `text` in hexadecimal. The standard library's hashers will not do for a stored
/// name, since they may change from one Rust release to the next.
pub fn stable_hash(text: &str) -> String {
    const OFFSET_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
    const PRIME: u64 = 0x100_0000_01b3;
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(PRIME);
    format!("{:016x}", text.bytes().fold(OFFSET_BASIS, step))
}

/// Returns what a grant's name can hold of a pod's or a claim's `name`.
pub fn name_part(name: &str) -> String {
    let is_plain = |c: &char| c.is_ascii_alphanumeric() || *c == '-';
    name.chars().filter(is_plain).take(40).collect()
}

/// The full name of a container, displayed as `NAMESPACE/POD/NAME`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContainerName {
    /// The pod's Kubernetes namespace.
    pub namespace: String,
    /// The pod's name. A later pod can have the same one, as in a StatefulSet.
    pub pod: String,
    /// The container's name within the pod.
    pub name: String,
}

impl fmt::Display for ContainerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.namespace, self.pod, self.name)
    }
}
