use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::path::Path;

use rustix::io::Errno;

use crate::device::{Device, VerbsDirectory};
use crate::error::printable;
use crate::tree::{Disk, Tree};
use crate::{Error, PciFunction, capture};

/// A sysfs tree: the host's, or a capture. It is opened once and read on demand.
#[derive(Clone)]
pub struct Sysfs {
    pub(crate) tree: Tree,
}

impl Sysfs {
    pub fn host() -> Result<Self, Error> {
        let path = Path::new("/sys");
        let disk = Disk::open(path).map_err(|cause| Error::read(path, cause))?;
        Ok(Self { tree: disk.into() })
    }

    /// `root` is a directory or a `.tar[.gz]` archive that holds `sys/`.
    pub fn at(root: &Path) -> Result<Self, Error> {
        Ok(Self {
            tree: capture::load(root)?,
        })
    }

    /// The tree at `root` if there is one, else the host's: what `--sysfs-root` means.
    pub fn at_or_host(root: Option<&Path>) -> Result<Self, Error> {
        root.map_or_else(Self::host, Self::at)
    }

    /// The sysfs of a network namespace. In exclusive RDMA namespace mode, a device that was
    /// moved into a namespace shows only there.
    pub fn of_network(namespace: BorrowedFd<'_>) -> Result<Self, Error> {
        Ok(Self {
            tree: Disk::of_network(namespace)
                .map_err(Error::Namespace)?
                .into(),
        })
    }

    /// The devices present now, in natural order. There are none if `ib_core` is not loaded.
    pub fn devices(&self) -> Result<Vec<Device>, Error> {
        let class = Path::new("class/infiniband");
        match self.tree.list(class) {
            Ok(_) | Err(Errno::NOENT) => {}
            Err(errno) => return Err(Error::read(&Path::new("/sys").join(class), errno)),
        }
        // Directories first: one that is replaced before its uverbs node is read is then
        // merely absent, instead of lending its name to the newcomer's node.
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

    /// Every PCI function, in the order of their addresses.
    pub fn pci_functions(&self) -> Vec<PciFunction> {
        let bus = Path::new("bus/pci/devices");
        let function =
            |name| PciFunction::enclosing(&self.tree, &self.tree.resolve(bus.join(name))?.0);
        let mut functions: Vec<_> = self
            .tree
            .names(bus)
            .into_iter()
            .filter_map(function)
            .collect();
        functions.sort_by_key(PciFunction::address);
        functions
    }

    /// The named devices, each once and in natural order. No names means all.
    /// Management-only devices cannot be selected, since no program could open them.
    pub fn select(&self, names: &[String]) -> Result<Vec<Device>, Error> {
        let mut devices = self.devices()?;
        let exists = |name: &str| devices.iter().any(|device| device.name() == name);
        if let Some(name) = names.iter().find(|name| !exists(name)).cloned() {
            let known: Vec<_> = devices
                .iter()
                .map(|device| printable(device.name()))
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
