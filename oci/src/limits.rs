//! `linux.resources.rdma`, which crun ignores. `unified` cannot stand in for it: crun does not enable the
//! controller, and the kernel takes one device to a write.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use oci_spec::runtime::LinuxRdma;
use ocispec::config::Config;

const MOUNT: &str = "/sys/fs/cgroup";

pub type Limits = BTreeMap<String, LinuxRdma>;

pub fn of(config: &Config) -> anyhow::Result<Limits> {
    config.get("/linux/resources/rdma")
}

/// Sets them on the cgroup of a container's first process.
pub fn apply(limits: &Limits, pid: u32) -> anyhow::Result<()> {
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
        let above = cgroup
            .ancestors()
            .skip(1)
            .take_while(|path| path.starts_with(MOUNT));
        for parent in Vec::from_iter(above).into_iter().rev() {
            fs::write(parent.join("cgroup.subtree_control"), "+rdma").with_context(|| {
                format!("cannot enable the rdma controller in {}", parent.display())
            })?;
        }
    }
    for (device, limit) in limits {
        let most = |count: Option<u32>| count.map_or("max".to_owned(), |count| count.to_string());
        let (handles, objects) = (most(limit.hca_handles()), most(limit.hca_objects()));
        fs::write(
            &file,
            format!("{device} hca_handle={handles} hca_object={objects}"),
        )
        .with_context(|| format!("cannot apply linux.resources.rdma to {device:?}"))?;
    }
    Ok(())
}

/// In v1's rdma hierarchy if there is one, else in the unified one.
fn cgroup_of(process: &str) -> anyhow::Result<PathBuf> {
    let table = fs::read_to_string(format!("/proc/{process}/cgroup"))?;
    let under = |controller: &str| {
        let path = table.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            (controllers == controller).then_some(path)
        })?;
        Some(Path::new(MOUNT).join(controller).join(path))
    };
    under("rdma")
        .or_else(|| under(""))
        .context("linux.resources.rdma needs the rdma cgroup controller; mount it")
}
