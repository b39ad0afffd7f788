//! Lets a gVisor container use a standing grant: a named set of devices with a policy, such as the Kubernetes drivers
//! make.
//!
//! That grant's worker cannot serve runsc, since a worker is told its sandbox when it starts. So the grant is taken out
//! of the spec, and the container gets a worker of its own, with the same devices and the same policy.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use common::NODES;
use grants::Grant;
use itertools::Itertools;
use oci_spec::runtime::{Hook, LinuxDevice, LinuxDeviceCgroup, Mount};
use ocispec::config::{self, Config, DEVICE_RULES, DEVICES, MOUNTS};
use ocispec::host::{HostRoot, INFINIBAND_MAJOR, KERNEL_MINOR_LIMIT};
use serde_json::json;
use worker::status::origin::Origin;

use crate::requested;
use crate::runtime::RuntimeKind;

/// If the spec has a standing grant, puts the host's nodes of its devices in its place, and returns the grant's record,
/// which has its policy.
pub fn replace_by_devices(config: &mut Config, host: &HostRoot) -> anyhow::Result<Option<Origin>> {
    let Some(grant) = find(config)? else {
        return Ok(None);
    };
    let name = &grant.name;
    let origin = Origin::read(&grant.manifest.instance)?.filter(|_| grant.is_alive());
    let origin = origin.with_context(|| {
        format!("the grant {name} has ended, or an older rdmaproxy made it; create it again")
    })?;
    ensure!(
        requested::uverbs_nodes(config, &host.nodes(), RuntimeKind::Runsc)?.is_empty(),
        "the spec has a standing grant and also the host's own nodes; drop /dev/infiniband from its devices"
    );

    let is_served = |major, minor| major == INFINIBAND_MAJOR && minor >= KERNEL_MINOR_LIMIT;
    config.remove_from(MOUNTS, |mount: &Mount| {
        grant_of(mount).as_ref() == Some(name)
    })?;
    config.remove_from(DEVICES, |node: &LinuxDevice| {
        is_served(node.major(), node.minor())
    })?;
    config.remove_from(DEVICE_RULES, |rule: &LinuxDeviceCgroup| {
        is_served(rule.major().unwrap_or(0), rule.minor().unwrap_or(0))
    })?;
    config.remove_from("/hooks/createRuntime", |hook: &Hook| {
        (hook.args().iter().flatten()).eq(["rdmaproxy", "oci", "admit", name])
    })?;

    for device in host.sysfs(None)?.select(&grant.manifest.devices)? {
        let uverbs = device.uverbs();
        let uverbs = uverbs.with_context(|| format!("{} has no uverbs node", device.name()))?;
        config.list_mut(DEVICES)?.push(json!({
            "path": Path::new(NODES).join(&uverbs.name),
            "type": "c",
            "major": uverbs.major,
            "minor": uverbs.minor,
        }));
    }
    Ok(Some(origin))
}

/// Returns the standing grant whose nodes the spec mounts, if there is one.
fn find(config: &Config) -> anyhow::Result<Option<Grant>> {
    let mut mounts = config.mounts()?;
    mounts.retain(|mount| config::destination(mount) == Path::new(NODES));
    let names: Vec<_> = mounts.iter().filter_map(grant_of).unique().collect();
    match names.as_slice() {
        [] => Ok(None),
        [name] => grants::find(name).map(Some),
        _ => bail!("the spec has several grants; put all of a container's devices in one grant"),
    }
}

/// Returns the name of the grant from whose directory `mount` is bound, if it is.
fn grant_of(mount: &Mount) -> Option<String> {
    // The device plugin's paths lead through a symbolic link.
    let source = config::bind_source(mount)?.canonicalize().ok()?;
    let all_grants: PathBuf = grants::served("").directory;
    let name = source.strip_prefix(all_grants).ok()?.iter().next()?;
    name.to_str().map(str::to_owned)
}
