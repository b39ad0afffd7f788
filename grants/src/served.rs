//! Attaches the three mounts of a worker, the process that serves a sandbox's RDMA devices, in a directory, and
//! detaches them again.
//!
//! The mounts are `sys` (the view, a filtered sysfs), `dev/infiniband` (the proxy's device nodes) and `lib` (the
//! library that is preloaded into the sandbox, and the manifest, which lists what the worker serves).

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

/// The environment variable that tells a sandbox the names of its devices, separated by commas.
pub const DEVICES_VARIABLE: &str = "RDMAPROXY_DEVICES";

/// A directory in which a worker's mounts are attached, or are to be.
pub struct Served {
    /// The path of the directory.
    pub directory: PathBuf,
}

impl Served {
    /// Wraps a path, without looking at the file system.
    pub fn at(directory: impl Into<PathBuf>) -> Served {
        Served {
            directory: directory.into(),
        }
    }

    /// Returns the mount point of the filtered sysfs.
    pub fn view(&self) -> PathBuf {
        self.directory.join("sys")
    }

    /// Returns the mount point of the device nodes.
    pub fn nodes(&self) -> PathBuf {
        self.directory.join("dev/infiniband")
    }

    /// Returns the mount point of the preload library and the manifest.
    pub fn library(&self) -> PathBuf {
        self.directory.join("lib")
    }

    /// Returns the path of the preload library.
    pub fn preload(&self) -> PathBuf {
        self.library().join(worker::PRELOAD_FILE)
    }

    fn mount_points(&self) -> [PathBuf; 3] {
        [self.view(), self.nodes(), self.library()]
    }

    /// Detaches the mounts of a dead worker, and then fails if a mount point is not empty, since a mount would hide
    /// its contents.
    pub fn check_mount_points(&self) -> anyhow::Result<()> {
        // A FUSE mount whose server has died fails with ENOTCONN. Unlike `stat`, `statfs` is never answered from a cache.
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

    /// Creates the mount points, and attaches a worker's mounts to them.
    pub fn attach(&self, mounts: Mounts) -> anyhow::Result<()> {
        let mounts = [mounts.view, mounts.nodes, mounts.library];
        for (mount, point) in mounts.into_iter().zip(self.mount_points()) {
            make_directories(&point)?;
            let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
            move_mount(&mount, "", CWD, &point, flags)
                .with_context(|| format!("cannot mount on {}", point.display()))?;
        }
        Ok(())
    }

    /// Detaches the mounts, ignoring errors. Sandboxes that have bound them keep their copies, which keep the worker
    /// running.
    pub(crate) fn unmount(&self) {
        self.mount_points().into_iter().for_each(detach);
    }

    /// Removes those of the mount points, and of `dev`, that are empty.
    pub fn remove_mount_points(&self) {
        let dev = self.directory.join("dev");
        for point in self.mount_points().into_iter().chain([dev]) {
            let _ = fs::remove_dir(point);
        }
    }

    /// Reads the manifest, which says what the worker that is mounted here serves.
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

    /// Binds the nodes over `/dev/infiniband`, and the view's directories over those of `/sys`. The caller must be
    /// in a mount namespace of its own.
    pub fn bind_over_host(&self, manifest: &Manifest) -> anyhow::Result<()> {
        let nodes = Path::new(common::NODES);
        bind(&self.nodes(), nodes)?;
        let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NOEXEC;
        mount_remount(nodes, MountFlags::BIND | flags, "")?;
        for cover in &manifest.covers {
            bind(&self.view().join(cover), &Path::new("/sys").join(cover))?;
        }
        Ok(())
    }
}

/// Detaches the mount at `point`, if there is one.
fn detach(point: PathBuf) {
    let _ = unmount(point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
}

fn bind(source: &Path, target: &Path) -> anyhow::Result<()> {
    mount_bind(source, target).with_context(|| format!("cannot mount on {}", target.display()))
}

/// Detaches every mount of the worker `instance` from this mount namespace. They are found by their source, which is
/// that unique id, and not by path, since a newer worker may have taken the path.
pub(crate) fn unmount_all(instance: &str) -> anyhow::Result<()> {
    // The table is parsed here, since the `procfs` crate fails on one in which any path is not UTF-8, and does not
    // unescape spaces.
    let table = fs::read("/proc/self/mounts")?;
    for line in table.split(|byte| *byte == b'\n').rev() {
        let mut fields = line.split(|byte| *byte == b' ');
        if let (Some(source), Some(point)) = (fields.next(), fields.next())
            && source == instance.as_bytes()
        {
            // This fails, harmlessly, for a mount that was detached along with its parent.
            detach(unescape(point));
        }
    }
    Ok(())
}

/// Decodes a path from the mount table, which writes spaces, tabs, newlines and backslashes as octal escapes.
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
