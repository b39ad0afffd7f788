//! Applies a spec's `linux.resources.rdma` to the container's cgroup, for runtimes that ignore it, as crun does.
//!
//! Rewriting the limits as `linux.resources.unified` would not work: crun does not enable the rdma controller, and
//! the kernel takes only one device in each write to `rdma.max`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use oci_spec::runtime::LinuxRdma;
use ocispec::config::Config;
use procfs::{FromRead, ProcessCGroups};

const CGROUP_ROOT: &str = "/sys/fs/cgroup";

/// The rdma cgroup limits of a container, by device name.
pub type RdmaLimits = BTreeMap<String, LinuxRdma>;

/// Reads the limits from a spec.
pub fn of(config: &Config) -> anyhow::Result<RdmaLimits> {
    config.get("/linux/resources/rdma")
}

/// Writes the limits to the cgroup of `pid`, the container's first process. Fails if that is also this process's
/// cgroup, since the limits would then bind more than the container.
pub fn apply(limits: &RdmaLimits, pid: u32) -> anyhow::Result<()> {
    if limits.is_empty() {
        return Ok(());
    }
    let cgroup = cgroup_of(&pid.to_string())?;
    ensure!(
        cgroup != cgroup_of("self")?,
        "linux.resources.rdma needs a cgroup of the container's own; do not disable cgroups"
    );
    let file = cgroup.join("rdma.max");
    if !file.exists() {
        // Enable the controller in each ancestor, from the top down.
        let above = Vec::from_iter(cgroup.ancestors().skip(1));
        for parent in above.iter().rev().filter(|up| up.starts_with(CGROUP_ROOT)) {
            fs::write(parent.join("cgroup.subtree_control"), "+rdma").with_context(|| {
                format!("cannot enable the rdma controller in {}", parent.display())
            })?;
        }
    }
    for (device, limit) in limits {
        let value = |count: Option<u32>| count.map_or("max".to_owned(), |count| count.to_string());
        let (handles, objects) = (value(limit.hca_handles()), value(limit.hca_objects()));
        let line = format!("{device} hca_handle={handles} hca_object={objects}");
        fs::write(&file, line)
            .with_context(|| format!("cannot apply linux.resources.rdma to {device:?}"))?;
    }
    Ok(())
}

/// Returns the cgroup directory of `process`, which is a pid or `self`: in cgroup v1's rdma hierarchy if there is
/// one, and otherwise in the unified hierarchy.
fn cgroup_of(process: &str) -> anyhow::Result<PathBuf> {
    let ProcessCGroups(cgroups) = ProcessCGroups::from_file(format!("/proc/{process}/cgroup"))?;
    let under = |controller: &str| {
        let cgroup = (cgroups.iter()).find(|cgroup| cgroup.controllers.join(",") == controller)?;
        let path = cgroup.pathname.strip_prefix('/')?;
        Some(Path::new(CGROUP_ROOT).join(controller).join(path))
    };
    // In `/proc/PID/cgroup`, the unified hierarchy is the line that names no controller.
    under("rdma")
        .or_else(|| under(""))
        .context("linux.resources.rdma needs the rdma cgroup controller; mount it")
}
