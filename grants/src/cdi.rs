//! Publishes a standing grant as a Container Device Interface (CDI) spec: a JSON file that tells container runtimes
//! which mounts, device nodes and hooks to add to a container that asks for the device by name.

use std::path::{Path, PathBuf};

use common::files;
use serde_json::{Value, json};

use crate::grant::{CDI_KIND, Grant};
use crate::hook_binary;

/// The CDI version that specs declare: the oldest that has `hostPath`, since a runtime refuses a version newer than
/// it knows.
const VERSION: &str = "0.5.0";
/// The standard directory for generated specs. A reboot empties it, as it ends the grants.
pub const DIRECTORY: &str = "/var/run/cdi";

/// Returns the absolute path for the spec of the grant `name`, in `directory` or else in [`DIRECTORY`].
pub(crate) fn path(directory: Option<&Path>, name: &str) -> PathBuf {
    let directory = directory.unwrap_or(Path::new(DIRECTORY));
    std::path::absolute(directory)
        .unwrap_or_else(|_| directory.to_owned())
        .join(format!("rdmaproxy.io-grant_{name}.json"))
}

/// Installs the program for a grant's hook and writes its spec. Does nothing for a grant that has no `cdi_spec`.
pub(crate) fn publish(grant: &Grant) -> anyhow::Result<()> {
    let Some(path) = &grant.cdi_spec else {
        return Ok(());
    };
    hook_binary::install(&grant.name)?;
    write(grant, CDI_KIND, &grant.name, path)
}

/// Writes a spec to `path` that offers a published grant as the CDI device `KIND=NAME`.
pub fn write(grant: &Grant, kind: &str, name: &str, path: &Path) -> anyhow::Result<()> {
    let device = json!({"name": name, "containerEdits": container_edits(grant)});
    let spec = json!({"cdiVersion": VERSION, "kind": kind, "devices": [device]});
    files::replace(path, &serde_json::to_vec_pretty(&spec)?, 0o644)
}

/// Removes the spec at `path`, and the hook program of the grant `name`.
pub(crate) fn withdraw(path: &Path, name: &str) -> anyhow::Result<()> {
    files::remove(path)?;
    hook_binary::uninstall(name)
}

/// Converts a grant's edits to CDI's form, and adds the hook that checks each container before it starts.
fn container_edits(grant: &Grant) -> Value {
    let edits = grant.edits();
    // The nodes are listed for their cgroup rules. In a user namespace a runtime binds the host's file of the
    // same path, so each has the path that the kernel gave the CUSE device, not one under /dev/infiniband.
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
    let variable = |(name, value): &(String, String)| format!("{name}={value}");
    json!({
        "env": Value::from_iter(edits.env.iter().map(variable)),
        "deviceNodes": Value::from_iter(nodes),
        "mounts": Value::from_iter(mounts),
        "hooks": [{
            "hookName": "createRuntime",
            "path": hook_binary::path(&grant.name),
            "args": ["rdmaproxy", "oci", "admit", grant.name],
        }],
    })
}
