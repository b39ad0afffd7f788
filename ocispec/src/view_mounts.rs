//! Finds the mounts of an OCI spec that interfere with the view: the filtered sysfs that shows a container only the
//! RDMA devices that it was given.
//!
//! Directories of the view (`view_dirs` here) are bind-mounted over those of the container's `/sys`. A later mount
//! of the host's sysfs on, in or above one of them would show the host's other devices again.

use std::path::{Path, PathBuf};

use oci_spec::runtime::Mount;

use crate::config;
use crate::host::HostRoot;

/// The parts of `/sys` that say nothing about devices.
const WITHOUT_DEVICES: [&str; 3] = ["/sys/fs", "/sys/kernel", "/sys/devices/system"];

/// One of a spec's mounts, reduced to what matters to the view.
pub struct SpecMount {
    /// The mount point in the container, with the symbolic links of sysfs resolved.
    destination: PathBuf,
    /// Whether the mount is a sysfs, or a bind of a host directory that may hold RDMA devices.
    shows_devices: bool,
}

impl SpecMount {
    /// Describes `mount`. It follows symbolic links as the runtime will; those in a container's sysfs are the same as
    /// the host's.
    pub fn of(mount: &Mount, host: &HostRoot) -> SpecMount {
        let mut destination = config::destination(mount);
        if destination.starts_with("/sys") {
            destination = host.resolve(&destination);
        }
        let shows_devices = match config::bind_source(mount) {
            Some(source) => may_hold_devices(&host.resolve(source), host),
            None => mount.typ().as_deref() == Some("sysfs"),
        };
        SpecMount {
            destination,
            shows_devices,
        }
    }

    /// Whether this mount is on or above `view_dir`, and so would hide it if it came later.
    pub fn is_above(&self, view_dir: &Path) -> bool {
        view_dir.starts_with(&self.destination)
    }

    /// Whether this mount cannot be kept in any order: it is exactly on one of `view_dirs`, or it puts the host's
    /// devices inside one.
    pub fn conflicts(&self, view_dirs: &[PathBuf]) -> bool {
        view_dirs.contains(&self.destination) || (self.shows_devices && self.is_inside(view_dirs))
    }

    /// Whether this mount, if it came after `view_dirs`, would show the host's devices in place of a part of them.
    pub(crate) fn exposes_host_devices(&self, view_dirs: &[PathBuf]) -> bool {
        self.shows_devices
            && (self.is_inside(view_dirs)
                || view_dirs.iter().any(|view_dir| self.is_above(view_dir)))
    }

    /// Whether this mount is on or below one of `view_dirs`.
    fn is_inside(&self, view_dirs: &[PathBuf]) -> bool {
        view_dirs
            .iter()
            .any(|view_dir| self.destination.starts_with(view_dir))
    }
}

/// Whether a bind mount of the host's path `source` could show RDMA devices. A single file is taken not to, since it
/// lists nothing.
fn may_hold_devices(source: &Path, host: &HostRoot) -> bool {
    // The directory of a class that is not RDMA's holds only symbolic links, which lead into the view.
    let is_other_class = source.parent() == Some(Path::new("/sys/class"))
        && !source.to_string_lossy().contains("infiniband");
    let is_harmless = WITHOUT_DEVICES.iter().any(|part| source.starts_with(part));
    (source.starts_with("/sys") || source == Path::new("/"))
        && !(host.path(source).is_file() || is_other_class || is_harmless)
}
