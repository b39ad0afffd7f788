//! Keeps a spec's own mounts from covering the view of `/sys`, which would show the host's other cards again.

use std::path::{Path, PathBuf};

use oci_spec::runtime::Mount;

use crate::config;
use crate::host::HostRoot;

/// The parts of `/sys` that say nothing of devices.
const HARMLESS: [&str; 3] = ["/sys/fs", "/sys/kernel", "/sys/devices/system"];

/// One of a spec's mounts, as it bears on the view.
pub struct Footprint {
    destination: PathBuf,
    /// Whether it is a sysfs, or a directory of the host's in which RDMA devices may be.
    shows_devices: bool,
}

impl Footprint {
    /// Follows links as the runtime will. Those in a container's sysfs are the same as the host's.
    pub fn of(mount: &Mount, host: &HostRoot) -> Footprint {
        let mut destination = config::destination(mount);
        if destination.starts_with("/sys") {
            destination = host.resolve(&destination);
        }
        let shows_devices = match config::bind_source(mount) {
            Some(source) => may_hold_devices(&host.resolve(source), host),
            None => mount.typ().as_deref() == Some("sysfs"),
        };
        Footprint {
            destination,
            shows_devices,
        }
    }

    /// Whether it would cover the view's directory `cover`, if it came after that.
    pub fn is_above(&self, cover: &Path) -> bool {
        cover.starts_with(&self.destination)
    }

    /// Whether it cannot be kept beside the view: it is on one of the view's `covers`, or it puts the host's
    /// devices inside one.
    pub fn conflicts(&self, covers: &[PathBuf]) -> bool {
        covers.contains(&self.destination) || (self.shows_devices && self.is_inside(covers))
    }

    /// Whether, coming after the view's `covers`, it would show the host's devices in their place.
    pub fn uncovers(&self, covers: &[PathBuf]) -> bool {
        self.shows_devices
            && (self.is_inside(covers) || covers.iter().any(|cover| self.is_above(cover)))
    }

    fn is_inside(&self, covers: &[PathBuf]) -> bool {
        covers
            .iter()
            .any(|cover| self.destination.starts_with(cover))
    }
}

fn may_hold_devices(source: &Path, host: &HostRoot) -> bool {
    // Such a class has only links, which lead into the view.
    let is_other_class = source.parent() == Some(Path::new("/sys/class"))
        && !source.to_string_lossy().contains("infiniband");
    let is_harmless = HARMLESS.iter().any(|part| source.starts_with(part));
    (source.starts_with("/sys") || source == Path::new("/"))
        && !(host.path(source).is_file() || is_other_class || is_harmless)
}
