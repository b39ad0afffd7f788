//! Keeps a gVisor sandbox from opening host devices other than our nodes, the character devices that the proxy serves.
//!
//! A runsc that has `--character-device-policy` opens our nodes only with a value of that flag that also lets it open
//! every other node in an image or a volume. So a `createContainer` hook makes all of the container's other mounts
//! `nodev`. The hook runs in the mount namespace of the gofer, the process that opens files for the sandbox.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use common::mount::set_nodev;
use ocispec::admission::Breach;
use ocispec::config;
use proxycore::policy::Condition;
use rustix::fs::{FileType, StatVfsMountFlags, fstat, fstatvfs, statvfs};

use super::flags::{ContainerFlags, DEVICE_POLICY};
use crate::rootfs::open_in;

/// The annotation that selects the type of a container's root file system, such as `erofs`.
const ROOTFS_TYPE: &str = "dev.gvisor.spec.rootfs.type";

/// Paths in the container, besides our nodes, at which a mounted device node stays usable.
pub(crate) type Exceptions = Vec<PathBuf>;

/// Returns the paths that the hook must leave usable, or `None` if this runsc opens our nodes without the flag and
/// needs no hook. Fails if the user's flags or annotations keep runsc from opening our nodes safely.
pub(crate) fn exceptions(flags: &ContainerFlags<'_>) -> anyhow::Result<Option<Exceptions>> {
    if !flags.known.has(DEVICE_POLICY) {
        return Ok(None);
    }
    let (config, given) = (flags.config, flags.given(DEVICE_POLICY));
    ensure!(
        given != Some("emulated-only"),
        "--{DEVICE_POLICY}=emulated-only keeps runsc from opening rdmaproxy's nodes; remove that flag"
    );
    ensure!(
        config
            .annotation(ROOTFS_TYPE)
            .is_none_or(|kind| kind == "bind"),
        "runsc runs no createContainer hook on a root of this type, and the hook keeps the host's devices closed; \
         remove the annotation {ROOTFS_TYPE}"
    );
    // runsc itself mounts the nodes in `linux.devices`, for its GPU and TPU proxies.
    let devices = config.devices()?;
    let mut paths: Vec<_> = devices.iter().map(|node| node.path().clone()).collect();
    if given.is_some() {
        // The user gave the flag, so a node that the spec mounts is meant to open.
        paths.extend(config.mounts()?.iter().map(config::destination));
    }
    Ok(Some(paths))
}

/// Returns the breach of isolation, if a device node in the container's image would open the
/// host's device. A runsc without the flag runs no hook in the gofer, and makes the root `nodev` only if it is
/// read-only or under an overlay.
pub(crate) fn root_breach(flags: &ContainerFlags<'_>) -> anyhow::Result<Option<Breach>> {
    let config = flags.config;
    let bundle = flags.line.bundle();
    let is_nodev = statvfs(config.root(&bundle)?)
        .is_ok_and(|root| root.f_flag.contains(StatVfsMountFlags::NODEV));
    let is_open = !flags.known.has(DEVICE_POLICY)
        && flags.value("overlay2") == Some("none")
        && !config.get::<bool>("/root/readonly")?
        && !is_nodev;
    Ok(is_open.then(|| {
        Breach::new(Condition::HostNodes, "with --overlay2=none, runsc would open a device node in its image on the host: drop that flag, \
         make the root read-only, or mount it nodev")
    }))
}

/// Runs the hook: makes `root` and every mount below it `nodev`, except the device nodes that are mounted at
/// `exceptions` and are usable now, so that the hook never opens up a node that was closed. Those paths are resolved
/// within `root`.
pub fn apply(root: &Path, exceptions: &[PathBuf]) -> anyhow::Result<()> {
    let is_usable_node = |file: &OwnedFd| {
        let kind = fstat(file).map(|stat| FileType::from_raw_mode(stat.st_mode));
        kind == Ok(FileType::CharacterDevice)
            && fstatvfs(file).is_ok_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::NODEV))
    };
    let nodes = exceptions
        .iter()
        .filter_map(|path| open_in(root, path).ok());
    let nodes: Vec<_> = nodes.filter(is_usable_node).collect();
    open_in(root, Path::new(""))
        .map_err(io::Error::from)
        .and_then(|root| set_nodev(&root, true))
        .with_context(|| format!("cannot make {} nodev", root.display()))?;
    for node in nodes {
        match set_nodev(&node, false) {
            // EINVAL means that the node is not a mount point. It belongs to the image or a volume, and stays
            // closed.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
            outcome => outcome.context("cannot keep a device node usable")?,
        }
    }
    Ok(())
}
