//! A standing grant as a Container Device Interface spec.

use std::path::{Path, PathBuf};

use common::files;
use serde_json::{Value, json};

use crate::{Edits, Grant, hook_binary};

pub const KIND: &str = "rdmaproxy.io/grant";
/// The oldest with `hostPath`. A runtime refuses a spec that is newer than it knows.
const VERSION: &str = "0.5.0";
/// Like the grants, it does not outlive a reboot.
const DIRECTORY: &str = "/var/run/cdi";

pub fn path(directory: Option<&Path>, name: &str) -> PathBuf {
    let directory = directory.unwrap_or(Path::new(DIRECTORY));
    std::path::absolute(directory)
        .unwrap_or_else(|_| directory.to_owned())
        .join(format!("rdmaproxy.io-grant_{name}.json"))
}

pub fn publish(grant: &Grant) -> anyhow::Result<()> {
    let Some(path) = &grant.cdi_spec else {
        return Ok(());
    };
    let hook = hook_binary::install(&grant.name)?;
    let spec = spec(&grant.name, &grant.edits(), &hook);
    files::replace(path, &serde_json::to_vec_pretty(&spec)?, 0o644)
}

pub fn withdraw(path: &Path, name: &str) -> anyhow::Result<()> {
    files::remove(path)?;
    hook_binary::uninstall(name)
}

fn spec(name: &str, edits: &Edits, hook: &Path) -> Value {
    // These are here for their cgroup rules. In a user namespace a runtime binds the host's file of the same
    // path, so each has the path that the kernel gave the CUSE device, not one under /dev/infiniband.
    let nodes = edits.devices.iter().map(|node| {
        json!({
            "path": format!("/dev/rdmaproxy-{}", node.minor),
            "hostPath": node.host_path,
            "type": "c",
            "major": node.major,
            "minor": node.minor,
            "permissions": "rw",
        })
    });
    let mounts = edits.mounts.iter().map(|bind| {
        json!({
            "hostPath": bind.host_path,
            "containerPath": bind.container_path,
            "type": "bind",
            "options": bind.options(),
        })
    });
    let env = edits
        .env
        .iter()
        .map(|(name, value)| format!("{name}={value}"));
    json!({
        "cdiVersion": VERSION,
        "kind": KIND,
        "devices": [{
            "name": name,
            "containerEdits": {
                "env": Vec::from_iter(env),
                "deviceNodes": Vec::from_iter(nodes),
                "mounts": Vec::from_iter(mounts),
                "hooks": [{
                    "hookName": "createRuntime",
                    "path": hook,
                    "args": ["rdmaproxy", "oci", "admit", name],
                }],
            },
        }],
    })
}
