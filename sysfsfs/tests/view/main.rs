//! Tests of discovery and of the view (the filtered sysfs), on made-up machines in temporary directories. This
//! file holds the shared helpers.
//!
//! No test needs RDMA or root. Those that mount the view need FUSE, and are skipped without it.

mod captures;
mod devices;
mod files;
mod filtering;
mod machine;
mod model;
mod requirements;
mod snapshot;
mod stable_names;
mod topology;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use machine::Machine;
use sysfsfs::{Mounted, Sysfs, View, ViewOptions};
use tempfile::TempDir;

/// The PCI function of `mlx5_0` in [`Machine::with_two_nics`].
const FIRST: &str = "devices/pci0000:00/0000:00:00.0/0000:01:00.0/0000:02:00.0/0000:03:00.0";
/// The PCI function of `mlx5_1`.
const SECOND: &str = "devices/pci0000:00/0000:00:00.0/0000:01:00.0/0000:02:01.0/0000:04:00.0";

impl Machine {
    /// Makes a machine with one switch, which holds `mlx5_0`, `mlx5_1` and a GPU.
    fn with_two_nics() -> Self {
        let machine = Self::new();
        machine.switch(0, 0, 2);
        machine
    }

    fn sysfs(&self) -> Sysfs {
        Sysfs::at(self.root.path()).unwrap()
    }

    /// Mounts a view of the machine with the named devices granted.
    fn mount(&self, granted: &[&str]) -> MountedView {
        MountedView::new(view(self.sysfs(), granted, ViewOptions::default()))
    }

    /// Removes what [`Machine::device`] added, as the kernel does when a device is unplugged.
    fn remove_device(&self, parent: &str, name: &str, number: u32) {
        let mut members = vec![("infiniband", name.to_owned())];
        for (class, node, minor) in Self::nodes(number) {
            fs::remove_file(self.path(format!("dev/char/231:{minor}"))).unwrap();
            members.push((class, node));
        }
        for (class, member) in members {
            fs::remove_file(self.path(format!("class/{class}/{member}"))).unwrap();
            let group = self.path(format!("{parent}/{class}"));
            fs::remove_dir_all(group.join(member)).unwrap();
            if names(&group).is_empty() {
                fs::remove_dir(group).unwrap();
            }
        }
    }

    /// Renames a device as the kernel does, keeping its directory's inode.
    fn rename_device(&self, parent: &str, old: &str, new: &str, number: u32) {
        let directory = |name| format!("{parent}/infiniband/{name}");
        fs::rename(self.path(directory(old)), self.path(directory(new))).unwrap();
        fs::remove_file(self.path(format!("class/infiniband/{old}"))).unwrap();
        self.link(&format!("class/infiniband/{new}"), &directory(new));
        for (class, node, _) in Self::nodes(number) {
            self.file(&format!("{parent}/{class}/{node}/ibdev"), new);
        }
    }
}

/// Makes a view with the named devices granted, which must exist.
fn view(sysfs: Sysfs, granted: &[&str], options: ViewOptions) -> View {
    let mut devices = sysfs.devices().unwrap();
    devices.retain(|device| granted.contains(&device.name()));
    assert_eq!(devices.len(), granted.len());
    View::new(sysfs, devices, options).unwrap()
}

/// A view that is mounted on a temporary directory. Its methods take paths relative to that.
struct MountedView {
    _mounted: Mounted,
    directory: TempDir,
}

impl MountedView {
    fn new(view: View) -> Self {
        let directory = TempDir::new().unwrap();
        Self {
            _mounted: sysfsfs::mount(view, directory.path()).unwrap(),
            directory,
        }
    }

    fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join(path)
    }

    /// Returns the sorted names in a directory.
    fn names(&self, path: impl AsRef<Path>) -> Vec<String> {
        names(&self.path(path))
    }

    fn read(&self, path: impl AsRef<Path>) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    fn has(&self, path: impl AsRef<Path>) -> bool {
        self.path(path).symlink_metadata().is_ok()
    }

    fn assert_no_link_dangles(&self) {
        for path in walk(&self.path("")).keys() {
            assert!(self.path(path).exists(), "{path:?} dangles");
        }
    }
}

fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

/// Returns every path below `top`, with the type that `readdir` gives it.
fn walk(top: &Path) -> BTreeMap<PathBuf, fs::FileType> {
    let mut found = BTreeMap::new();
    let mut pending = vec![PathBuf::new()];
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(top.join(&directory))
            .unwrap()
            .map(Result::unwrap)
        {
            let (path, kind) = (
                directory.join(entry.file_name()),
                entry.file_type().unwrap(),
            );
            pending.extend(kind.is_dir().then(|| path.clone()));
            found.insert(path, kind);
        }
    }
    found
}

/// Returns the error number of a call that must have failed.
fn errno<T: std::fmt::Debug>(result: std::io::Result<T>) -> i32 {
    result.unwrap_err().raw_os_error().unwrap()
}
