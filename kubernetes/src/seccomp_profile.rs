//! The seccomp profile that the drivers put on each node, and that the admission webhook names in pods.
//!
//! The profile has one name everywhere, and each node's copy has the rules that its kernel needs. So a pod's manifest
//! does not depend on the node that it lands on.

use std::path::Path;

use ocispec::seccomp::{self, Denials};

/// The profile's path in the kubelet's `seccomp` directory, which is a pod's `localhostProfile`.
pub const NAME: &str = "rdmaproxy/default.json";
/// The profile before it is fitted to a kernel.
const BASE: &str = include_str!("../../packaging/seccomp/rdmaproxy.json");

/// Writes this node's profile under `kubelet_directory`, the kubelet's `--root-dir`.
pub fn install(kubelet_directory: &Path) -> anyhow::Result<()> {
    let mut profile = serde_json::from_str(BASE)?;
    let denials = Denials {
        // The base denies that already.
        netlink: false,
        low_addresses: worker::conditions::kernel_gaps().lacks_mseal,
    };
    seccomp::confine(&mut profile, denials)?;
    let path = kubelet_directory.join("seccomp").join(NAME);
    common::files::replace(&path, &serde_json::to_vec(&profile)?, 0o644)
}
