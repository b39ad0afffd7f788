//! The annotations in a spec that the runtime wrapper reads: its own, with which a container asks for RDMA devices and
//! network interfaces (netdevs), and those with which a container engine describes a pod.

use anyhow::bail;
use itertools::Itertools;
use ocispec::config::Config;

use crate::settings::Patterns;

/// The annotation that names the RDMA devices of a pod which uses the RDMA proxy built into gVisor's runsc, instead of
/// ours.
pub const DEVICES_ANNOTATION: &str = "rdmaproxy.io/devices";
/// The annotation that names the netdevs to move into the container.
pub const NETDEVS_ANNOTATION: &str = "rdmaproxy.io/netdevs";

/// The annotations that hold a pod's id: containerd's, and that of CRI-O and podman.
const POD_IDS: [&str; 2] = [
    "io.kubernetes.cri.sandbox-id",
    "io.kubernetes.cri-o.SandboxID",
];
/// The annotations that hold a container's role in its pod, in the same order.
const ROLES: [&str; 2] = [
    "io.kubernetes.cri.container-type",
    "io.kubernetes.cri-o.ContainerType",
];

/// A container's place in a pod.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PodRole {
    /// The container is in no pod.
    Alone,
    /// The pod's pause container, which is created first.
    Root,
    /// Any other container of a pod.
    Member,
}

impl PodRole {
    /// Reads the role from the engine's annotations.
    pub fn of(config: &Config) -> PodRole {
        match ROLES.iter().find_map(|key| config.annotation(key)) {
            Some("sandbox") => PodRole::Root,
            Some("container") => PodRole::Member,
            _ => PodRole::Alone,
        }
    }
}

/// Returns the id of the container's pod, if the engine has given one.
pub fn pod_id(config: &Config) -> Option<&str> {
    POD_IDS.iter().find_map(|key| config.annotation(key))
}

/// Splits the annotation `key` at commas and white space, and returns the names sorted, each once.
pub fn names_in(config: &Config, key: &str) -> Vec<String> {
    let text = config.annotation(key).unwrap_or_default();
    let names = text.split([',', ' ', '\t', '\r', '\n']);
    let names = names.filter(|name| !name.is_empty());
    names.sorted().dedup().map(str::to_owned).collect()
}

/// Fails unless `allowed` matches all of `names`. The error cites the `annotation` that they came from, and the
/// `key` under `[allow]` in `runtime.toml` that would permit them.
pub fn check_allowed(
    names: &[String],
    allowed: &Patterns,
    annotation: &str,
    key: &str,
) -> anyhow::Result<()> {
    match names.iter().find(|name| !allowed.matches(name)) {
        None => Ok(()),
        Some(name) => bail!(
            "the annotation {annotation} asks for {name:?}, which this node does not allow; \
             add it to `{key}` under [allow] in runtime.toml"
        ),
    }
}
