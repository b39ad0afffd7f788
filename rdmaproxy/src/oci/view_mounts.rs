//! Keeps a spec's own mounts from covering the view of `/sys`, which would show the host's other cards again.

use std::path::{Path, PathBuf};

use oci_spec::runtime::Mount;

use super::config;

/// The parts of `/sys` that say nothing of devices.
const HARMLESS: [&str; 3] = ["/sys/fs", "/sys/kernel", "/sys/devices/system"];

/// Where among `mounts` the view's directory `cover` goes: after each mount that would cover it, so that those
/// below it stay on top.
pub fn place(mounts: &[Mount], cover: &Path) -> usize {
    let last = mounts.iter().rposition(|mount| is_above(mount, cover));
    last.map_or(mounts.len(), |index| index + 1)
}

/// Whether a mount cannot be kept beside the view: it is on one of the view's `covers`, or it puts the host's
/// devices inside one.
pub fn conflicts(mount: &Mount, covers: &[PathBuf]) -> bool {
    let destination = resolved(config::destination(mount));
    let is_inside = covers.iter().any(|cover| destination.starts_with(cover));
    covers.contains(&destination) || (is_inside && shows_devices(mount))
}

/// Whether a mount that comes after those of the view would show the host's devices in their place.
pub fn uncovers(mount: &Mount, covers: &[PathBuf]) -> bool {
    let is_over = conflicts(mount, covers) || covers.iter().any(|cover| is_above(mount, cover));
    is_over && shows_devices(mount)
}

fn is_above(mount: &Mount, cover: &Path) -> bool {
    cover.starts_with(resolved(config::destination(mount)))
}

/// Whether it is a sysfs, or a directory of the host's in which RDMA devices may be.
fn shows_devices(mount: &Mount) -> bool {
    let Some(source) = config::bind_source(mount) else {
        return mount.typ().as_deref() == Some("sysfs");
    };
    let source = source.canonicalize().unwrap_or_else(|_| source.into());
    // Such a class has only links, which lead into the view.
    let is_other_class = source.parent() == Some(Path::new("/sys/class"))
        && !source.to_string_lossy().contains("infiniband");
    let is_harmless = HARMLESS.iter().any(|part| source.starts_with(part));
    (source.starts_with("/sys") || source == Path::new("/"))
        && !(source.is_file() || is_other_class || is_harmless)
}

/// The runtime follows sysfs's links in a destination, and they are the same as the host's.
fn resolved(destination: PathBuf) -> PathBuf {
    match destination.starts_with("/sys") {
        true => destination.canonicalize().unwrap_or(destination),
        false => destination,
    }
}
