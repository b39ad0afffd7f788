//! Opens a sysfs tree, and finds the RDMA devices and PCI functions in it.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use common::log::OneLine;
use itertools::Itertools;
use rustix::io::Errno;

use crate::device::{Device, VerbsDirectory};
use crate::tree::{ATTRIBUTE_SIZE, DiskTree, Tree};
use crate::{Error, PciFunction, capture};

/// A sysfs tree: a kernel's, or a capture (a copy of one). It is opened once and read on demand.
#[derive(Clone)]
pub struct Sysfs {
    /// The tree's files.
    pub(crate) tree: Tree,
    /// The values of the files in [`DMI`] that only root may read, once the tree is [detached](Sysfs::detached).
    pub(crate) root_only: Arc<HashMap<PathBuf, Vec<u8>>>,
}

/// The firmware's description of the machine, which never changes. An ordinary container's root can read all of it.
const DMI: &str = "devices/virtual/dmi/id";

impl From<Tree> for Sysfs {
    fn from(tree: Tree) -> Sysfs {
        Sysfs {
            tree,
            root_only: Arc::default(),
        }
    }
}

impl Sysfs {
    /// Opens this process's `/sys`.
    pub fn host() -> Result<Self, Error> {
        let path = Path::new("/sys");
        let disk = DiskTree::open(path).map_err(|cause| Error::read(path, cause))?;
        Ok(Tree::from(disk).into())
    }

    /// Opens the capture at `root`: a directory or a `.tar[.gz]` archive that holds `sys/`.
    pub fn at(root: &Path) -> Result<Self, Error> {
        Ok(capture::load(root)?.into())
    }

    /// Opens the capture at `root` if one is given, and else the host's tree, as `--sysfs-root` does.
    pub fn at_or_host(root: Option<&Path>) -> Result<Self, Error> {
        root.map_or_else(Self::host, Self::at)
    }

    /// Mounts and opens the sysfs of the network namespace that `namespace` refers to. In exclusive RDMA
    /// namespace mode, a device that was moved into a namespace shows only there.
    pub fn of_network(namespace: BorrowedFd<'_>) -> Result<Self, Error> {
        let disk = common::mount::sysfs(namespace).and_then(DiskTree::of_mount);
        Ok(Tree::from(disk.map_err(Error::Namespace)?).into())
    }

    /// Returns the same tree in a form that a process can read with no privilege and an empty root, and that leads
    /// nowhere else. A kernel's sysfs becomes a detached, read-only mount, which needs `CAP_SYS_ADMIN`. A capture
    /// is copied into memory, and so no longer follows its directory.
    ///
    /// Find the devices afterwards: a [`Device`] belongs to the tree in which it was found.
    pub fn detached(self) -> Result<Self, Error> {
        let tree = match &self.tree.disk {
            Some(disk) if !disk.is_sysfs() => {
                let disk = disk
                    .without_mounts()
                    .map_err(|cause| Error::read(Path::new("sys"), cause))?;
                capture::into_memory(&Tree {
                    disk: Some(disk.into()),
                    ..self.tree
                })?
            }
            Some(disk) if !disk.is_detached() => disk.detached().map_err(Error::Detach)?.into(),
            _ => self.tree,
        };
        let value = |path: PathBuf| {
            let is_root_only =
                tree.is_live() && tree.metadata(&path).ok()?.permissions & 0o004 == 0;
            let (value, _) = is_root_only
                .then(|| tree.read(&path, 0, ATTRIBUTE_SIZE))?
                .ok()?;
            Some((path, value))
        };
        let root_only = Arc::new(tree.paths(DMI).filter_map(value).collect());
        Ok(Self { tree, root_only })
    }

    /// The descriptors that this tree and its devices hold. A capture in memory has none.
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.tree.disk.iter().map(|disk| disk.root()).collect()
    }

    /// Lists the devices that are present now, in natural order (`mlx5_2` before `mlx5_10`). There are none if
    /// `ib_core` is not loaded.
    pub fn devices(&self) -> Result<Vec<Device>, Error> {
        let class = Path::new("class/infiniband");
        match self.tree.list(class) {
            Ok(_) | Err(Errno::NOENT) => {}
            Err(errno) => return Err(Error::read(&Path::new("/sys").join(class), errno)),
        }
        // Read the devices' directories before their uverbs nodes. A device that is replaced in between is
        // then left out, instead of being paired with the new device's node.
        let names = self.tree.names(class).into_iter();
        let found: Vec<_> = names
            .filter_map(|name| Some((self.tree.resolve(class.join(&name))?, name)))
            .collect();
        let mut verbs: HashMap<_, _> = VerbsDirectory::all(&self.tree).collect();
        let devices = found
            .into_iter()
            .filter_map(|((directory, metadata), name)| {
                let verbs = verbs.remove(&name);
                Device::new(&self.tree, name, directory, &metadata, verbs)
            });
        Ok(devices.collect())
    }

    /// Lists every PCI function, in the order of their addresses.
    pub(crate) fn pci_functions(&self) -> Vec<PciFunction> {
        let function = |link| PciFunction::enclosing(&self.tree, &self.tree.resolve(link)?.0);
        let functions = self.tree.paths("bus/pci/devices").filter_map(function);
        functions.sorted_by_key(PciFunction::address).collect()
    }

    /// Returns the named devices, each once and in natural order, or every device if `names` is empty.
    ///
    /// No program can open a management-only device, so naming one is an error, and "every device" omits it.
    pub fn select(&self, names: &[String]) -> Result<Vec<Device>, Error> {
        let mut devices = self.devices()?;
        let exists = |name: &str| devices.iter().any(|device| device.name() == name);
        if let Some(name) = names.iter().find(|name| !exists(name)).cloned() {
            let known: Vec<_> = devices
                .iter()
                .map(|device| OneLine(device.name()).to_string())
                .collect();
            return Err(if known.is_empty() {
                Error::NoDevices(name)
            } else {
                Error::UnknownDevice { name, known }
            });
        }
        devices.retain(|device| match names {
            [] => !device.is_management_only(),
            _ => names.iter().any(|name| name == device.name()),
        });
        if let Some(device) = devices.iter().find(|device| device.is_management_only()) {
            return Err(Error::ManagementOnly(device.name().to_owned()));
        }
        Ok(devices)
    }
}
