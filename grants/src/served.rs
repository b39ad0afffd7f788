//! A directory that holds a worker's mounts: `sys`, `dev/infiniband` and `lib`.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use common::files::make_directories;
use rustix::fs::CWD;
use rustix::mount::{
    MountFlags, MoveMountFlags, UnmountFlags, mount_bind, mount_remount, move_mount, unmount,
};
use worker::{Manifest, Mounts};

/// The granted devices' names, separated by commas.
pub const DEVICES_VARIABLE: &str = "RDMAPROXY_DEVICES";

pub struct Served {
    pub directory: PathBuf,
}

impl Served {
    pub fn at(directory: impl Into<PathBuf>) -> Served {
        Served {
            directory: directory.into(),
        }
    }

    pub fn view(&self) -> PathBuf {
        self.directory.join("sys")
    }

    pub fn nodes(&self) -> PathBuf {
        self.directory.join("dev/infiniband")
    }

    pub fn library(&self) -> PathBuf {
        self.directory.join("lib")
    }

    pub fn preload(&self) -> PathBuf {
        self.library().join(worker::PRELOAD_FILE)
    }

    fn mount_points(&self) -> [PathBuf; 3] {
        [self.view(), self.nodes(), self.library()]
    }

    /// Clears what a dead worker left, and fails if a mount would hide anything.
    pub fn make_room(&self) -> anyhow::Result<()> {
        // `statfs` is never answered from a cache.
        if rustix::fs::statfs(self.view()).is_err_and(|errno| errno == rustix::io::Errno::NOTCONN) {
            self.unmount();
        }
        for point in self.mount_points() {
            let is_taken = fs::read_dir(&point).is_ok_and(|mut entries| entries.next().is_some());
            ensure!(
                !is_taken,
                "{} is not empty; choose another directory",
                point.display()
            );
        }
        Ok(())
    }

    pub fn attach(&self, mounts: Mounts) -> anyhow::Result<()> {
        for (mount, point) in [mounts.view, mounts.nodes, mounts.library]
            .into_iter()
            .zip(self.mount_points())
        {
            make_directories(&point)?;
            move_mount(
                &mount,
                "",
                CWD,
                &point,
                MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
            )
            .with_context(|| format!("cannot mount on {}", point.display()))?;
        }
        Ok(())
    }

    /// Sandboxes that have bound the mounts keep them, and with them the worker.
    pub fn unmount(&self) {
        for point in self.mount_points() {
            let _ = unmount(&point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        }
    }

    /// Removes the mount points, as far as they are empty.
    pub fn remove_mount_points(&self) {
        for point in self
            .mount_points()
            .into_iter()
            .chain([self.directory.join("dev")])
        {
            let _ = fs::remove_dir(point);
        }
    }

    pub fn manifest(&self) -> anyhow::Result<Manifest> {
        let Ok(text) = fs::read(self.library().join(worker::MANIFEST_FILE)) else {
            bail!(
                "nothing is served at {0}; run `rdmaproxy mount {0}` first",
                self.directory.display()
            );
        };
        let manifest: Manifest =
            serde_json::from_slice(&text).context("its manifest is damaged")?;
        ensure!(
            manifest.version <= Manifest::VERSION,
            "{} is served by a newer rdmaproxy; use that",
            self.directory.display()
        );
        Ok(manifest)
    }

    /// Puts the nodes at `/dev/infiniband` and the view over `/sys`, in this mount namespace.
    pub fn bind_over_host(&self, manifest: &Manifest) -> anyhow::Result<()> {
        let nodes = Path::new("/dev/infiniband");
        bind(&self.nodes(), nodes)?;
        mount_remount(
            nodes,
            MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NOEXEC,
            "",
        )?;
        manifest
            .covers
            .iter()
            .try_for_each(|cover| bind(&self.view().join(cover), &Path::new("/sys").join(cover)))
    }
}

fn bind(source: &Path, target: &Path) -> anyhow::Result<()> {
    mount_bind(source, target).with_context(|| format!("cannot mount on {}", target.display()))
}

/// Detaches every mount of one worker from this mount namespace. They are found by their source, since a
/// path may by now belong to a successor.
pub fn unmount_all(instance: &str) -> anyhow::Result<()> {
    let table = fs::read("/proc/self/mounts")?;
    for line in table.split(|byte| *byte == b'\n').rev() {
        let mut fields = line.split(|byte| *byte == b' ');
        if let (Some(source), Some(point)) = (fields.next(), fields.next())
            && source == instance.as_bytes()
        {
            // It fails for one that went with its parent.
            let _ = unmount(
                unescape(point),
                UnmountFlags::DETACH | UnmountFlags::NOFOLLOW,
            );
        }
    }
    Ok(())
}

/// The mount table writes spaces, tabs, newlines and backslashes in octal.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|byte| *byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at(piece.len().min(3));
        path.push(digits.iter().fold(0u8, |byte, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mount_points_are_unescaped() {
        assert_eq!(unescape(br"/a\040b\134040\012"), Path::new("/a b\\040\n"));
    }
}
