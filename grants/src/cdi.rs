//! Publishes a standing grant (a named set of RDMA devices that any number of containers may use) as a Container Device
//! Interface (CDI) spec: a JSON file that tells container runtimes which mounts, device nodes and hooks to add to a
//! container that asks for the device by name.

use std::path::{Path, PathBuf};

use common::files;
use serde::Serialize;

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

/// Returns the path that the kernel gives, on the host, to a worker's node that has this minor number.
pub fn kernel_node(minor: u32) -> String {
    format!("/dev/rdmaproxy-{minor}")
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
    let spec = CdiSpec {
        cdi_version: VERSION,
        kind,
        devices: [CdiDevice {
            name,
            container_edits: ContainerEdits::of(grant),
        }],
    };
    files::replace(path, &serde_json::to_vec_pretty(&spec)?, 0o644)
}

/// Removes the spec at `path`, and the hook program of the grant `name`.
pub(crate) fn withdraw(path: &Path, name: &str) -> anyhow::Result<()> {
    files::remove(path)?;
    hook_binary::uninstall(name)
}

/// A spec file. This and the following structs have the field names of the CDI specification.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct CdiSpec<'a> {
    cdi_version: &'static str,
    kind: &'a str,
    devices: [CdiDevice<'a>; 1],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct CdiDevice<'a> {
    name: &'a str,
    container_edits: ContainerEdits<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ContainerEdits<'a> {
    env: Vec<String>,
    device_nodes: Vec<CdiNode>,
    mounts: Vec<CdiMount>,
    hooks: [CdiHook<'a>; 1],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct CdiNode {
    path: String,
    host_path: PathBuf,
    r#type: &'static str,
    major: u32,
    minor: u32,
    permissions: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct CdiMount {
    host_path: PathBuf,
    container_path: PathBuf,
    r#type: &'static str,
    options: Vec<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct CdiHook<'a> {
    hook_name: &'static str,
    path: PathBuf,
    args: [&'a str; 4],
}

impl ContainerEdits<'_> {
    /// Converts the mounts, nodes and variables that a grant needs, and adds the hook that checks each container before
    /// it starts.
    fn of(grant: &Grant) -> ContainerEdits<'_> {
        let edits = grant.edits();
        // Programs get the nodes through a mount. They are listed here only so that the runtime allows them in the
        // device cgroup. In a user namespace a runtime cannot create a node, and binds the host's file of the same path
        // instead. So each has the path that the kernel gave it on the host, not one under /dev/infiniband.
        let nodes = edits.devices.into_iter().map(|node| CdiNode {
            path: kernel_node(node.minor),
            host_path: node.host_path,
            r#type: "c",
            major: node.major,
            minor: node.minor,
            permissions: "rw",
        });
        let mounts = edits.mounts.into_iter().map(|bind| CdiMount {
            options: bind.options(),
            host_path: bind.host_path,
            container_path: bind.container_path,
            r#type: "bind",
        });
        let env = edits
            .env
            .iter()
            .map(|(name, value)| format!("{name}={value}"));
        ContainerEdits {
            env: env.collect(),
            device_nodes: nodes.collect(),
            mounts: mounts.collect(),
            hooks: [CdiHook {
                hook_name: "createRuntime",
                path: hook_binary::path(&grant.name),
                args: ["rdmaproxy", "oci", "admit", &grant.name],
            }],
        }
    }
}
