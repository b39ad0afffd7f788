//! The view: a sysfs tree, less what was not granted. It holds no copy of the tree, so every
//! answer is live, and it can be used without being mounted.

mod covers;
mod filter;
mod networks;
mod open_files;
mod rules;

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::{Errno, Result};

use crate::names::{file_name, link_target, parent};
use crate::pci::PciAddress;
use crate::tree::{ATTRIBUTE_SIZE, Identity, Kind, Metadata, Tree, slice};
use crate::{Device, Error, Sysfs};
use networks::Networks;
use open_files::OpenFiles;
use rules::{GidSlot, gates, member_gate};

/// What Linux gives a reader without `CAP_SYS_ADMIN` of a PCI function's `config`.
pub(crate) const PUBLIC_CONFIG_BYTES: usize = 64;
const EMPTY_GID: &[u8] = b"0000:0000:0000:0000:0000:0000:0000:0000\n";
/// The one place where root-only files are served, to root: a container can read its own.
const DMI: &str = "devices/virtual/dmi";
const ROOT_NUMBER: u64 = 1;

#[derive(Clone, Default)]
pub struct ViewOptions {
    /// Hides the counters of granted devices: a shared port's count other tenants' traffic too.
    pub hide_counters: bool,
    /// Without one, every reader sees every GID of a granted device.
    pub reader: Option<Arc<dyn ReaderNetwork>>,
}

/// Decides which addresses are a reader's own.
pub trait ReaderNetwork: Send + Sync {
    /// If false, the slot reads as empty in `gids`, `gid_attrs/types` and `gid_attrs/ndevs`.
    /// `pid` is the reading thread's, or 0 if unknown. This is asked only about filled slots.
    fn sees_gid(&self, pid: u32, device: &Device, port: u32, index: u32) -> bool;
}

/// Who makes one request.
pub struct Reader {
    pid: u32,
    uid: u32,
    /// Found out only if the request touches a netdev.
    network: OnceCell<Option<Tree>>,
}

impl Reader {
    /// `pid` is a thread's, or 0 if unknown.
    pub fn new(pid: u32, uid: u32) -> Self {
        Self {
            pid,
            uid,
            network: OnceCell::new(),
        }
    }
}

/// What `lstat` tells of a path in the view.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// The inode number: the same at every lookup, and another for a successor of the same name.
    pub number: u64,
    pub kind: Kind,
    pub permissions: u16,
    pub owner: (u32, u32),
    pub size: u64,
    pub links: u32,
    pub link_text: Option<PathBuf>,
    /// Whether the name must not be cached, since it depends on hot-plug or on the reader.
    pub is_volatile: bool,
}

pub struct View {
    tree: Tree,
    granted: HashMap<Identity, Device>,
    options: ViewOptions,
    /// A capture has none.
    networks: Option<Networks>,
    open_files: OpenFiles,
}

/// Paths are relative to `/sys` and pass through no link.
impl View {
    /// Opens all that the view needs. `granted` must come from `sysfs`.
    pub fn new(
        sysfs: Sysfs,
        granted: Vec<Device>,
        options: ViewOptions,
    ) -> std::result::Result<Self, Error> {
        let mut tree = sysfs.tree;
        if let Some(disk) = &mut tree.disk {
            *disk = Arc::new(
                disk.without_mounts()
                    .map_err(|cause| Error::read(Path::new("/sys"), cause))?,
            );
        }
        let networks = tree
            .is_live()
            .then(|| Networks::new(tree.clone()))
            .transpose();
        let networks =
            networks.map_err(|cause| Error::read(Path::new("/proc/thread-self/ns/net"), cause))?;
        let granted = granted
            .into_iter()
            .map(|device| (device.identity(), device))
            .collect();
        Ok(Self {
            tree,
            granted,
            options,
            networks,
            open_files: OpenFiles::default(),
        })
    }

    pub(crate) fn is_live(&self) -> bool {
        self.tree.is_live()
    }

    pub fn lookup(&self, reader: &Reader, path: &Path) -> Result<Node> {
        let on_the_way = gates(path);
        let tree = self.tree_for(reader, &on_the_way);
        let metadata = tree.metadata(path);
        if !self.passes_all(reader, &on_the_way) {
            return Err(Errno::NOENT);
        }
        let Metadata {
            kind,
            identity,
            permissions,
            owner,
            size,
            links,
        } = metadata?;
        let mut node = Node {
            number: self.number(path, kind, identity.inode),
            kind,
            permissions,
            owner,
            size,
            links,
            link_text: None,
            is_volatile: on_the_way
                .last()
                .is_some_and(|(gate, guarded)| gate.is_volatile() && *guarded == path),
        };
        match kind {
            // Some readers take a size of 0 at its word.
            Kind::File if !is_pci_config(path) => node.size = size.max(ATTRIBUTE_SIZE as u64),
            // The true count would tell how many members are hidden; 1 means "not counted".
            Kind::Directory if member_gate(file_name(path)).is_some() => node.links = 1,
            Kind::Link => {
                let (text, target) = self.follow(reader, tree, path).ok_or(Errno::NOENT)?;
                node.is_volatile |= gates(&target).iter().any(|(gate, _)| gate.is_volatile());
                node.size = text.as_os_str().len() as u64;
                node.link_text = Some(text);
            }
            _ => {}
        }
        Ok(node)
    }

    /// The name, kind and inode number of each entry, in the host's order.
    pub fn list(&self, reader: &Reader, directory: &Path) -> Result<Vec<(OsString, Kind, u64)>> {
        let tree = self.tree_for(reader, &gates(&directory.join("any-entry")));
        let entries = tree.list(directory);
        if !self.shows(reader, directory) {
            return Err(Errno::NOENT);
        }
        let shown = entries?.into_iter().filter_map(|entry| {
            let path = directory.join(&entry.name);
            // The gates above are the directory's, and have been passed.
            let is_gated = gates(&path)
                .last()
                .is_some_and(|(_, guarded)| *guarded == path);
            let is_shown = (!is_gated || self.shows(reader, &path))
                && (entry.kind != Kind::Link || self.follow(reader, tree, &path).is_some());
            is_shown.then(|| {
                (
                    entry.name,
                    entry.kind,
                    self.number(&path, entry.kind, entry.inode),
                )
            })
        });
        Ok(shown.collect())
    }

    /// Looks a file up, and fails as opening it for reading must. The caller checks its mode
    /// against the reader; this adds that our own privilege is not lent.
    pub fn open(&self, reader: &Reader, path: &Path) -> Result<Node> {
        let node = self.lookup(reader, path)?;
        let is_public = node.permissions & 0o004 != 0;
        let is_own =
            node.permissions & 0o400 != 0 && reader.uid == node.owner.0 && path.starts_with(DMI);
        if self.is_live() && !is_public && !is_own {
            return Err(Errno::ACCESS);
        }
        Ok(node)
    }

    /// Reads afresh from the file that [`Self::open`] gave `number` for. As in sysfs, that
    /// fails with ENODEV once the file is removed.
    pub fn read(
        &self,
        reader: &Reader,
        path: &Path,
        number: u64,
        offset: u64,
        mut size: usize,
    ) -> Result<Vec<u8>> {
        if is_pci_config(path) {
            size = size.min((PUBLIC_CONFIG_BYTES as u64).saturating_sub(offset) as usize);
        }
        let slot = GidSlot::at(path);
        let (start, length) = if slot.is_some() {
            (0, ATTRIBUTE_SIZE)
        } else {
            (offset, size)
        };
        let on_the_way = gates(path);
        let tree = self.tree_for(reader, &on_the_way);
        // A netdev's file is another for each network namespace.
        let is_common = std::ptr::eq(tree, &self.tree) && self.is_live();
        let result = match tree.disk.as_ref().filter(|_| is_common && start == 0) {
            Some(disk) => self.open_files.read(disk, path, number, length),
            None => tree.read(path, start, length),
        };
        let is_gone = match &result {
            Ok((_, inode)) => self.number(path, Kind::File, *inode) != number,
            Err(errno) => *errno == Errno::NOENT,
        };
        if is_gone || !self.passes_all(reader, &on_the_way) {
            return Err(Errno::NODEV);
        }
        let (value, _) = result?;
        match slot {
            Some(slot) => Ok(slice(self.gid_value(reader, &slot, &value)?, offset, size).to_vec()),
            None => Ok(value),
        }
    }

    fn gid_value<'a>(
        &self,
        reader: &Reader,
        slot: &GidSlot<'_>,
        value: &'a [u8],
    ) -> Result<&'a [u8]> {
        let is_foreign = |network: &Arc<dyn ReaderNetwork>| {
            let device = self.granted_at(slot.device);
            !device
                .is_some_and(|device| network.sees_gid(reader.pid, device, slot.port, slot.index))
        };
        // A capture holds an empty file where the kernel failed the read.
        let is_empty = value.is_empty() || value == EMPTY_GID;
        match is_empty || self.options.reader.as_ref().is_some_and(is_foreign) {
            false => Ok(value),
            true if slot.is_address => Ok(EMPTY_GID),
            true => Err(Errno::INVAL),
        }
    }

    /// A link's text and target, unless it leaves the tree or would dangle because of us.
    fn follow(&self, reader: &Reader, tree: &Tree, link: &Path) -> Option<(PathBuf, PathBuf)> {
        let text = tree.read_link(link).ok()?;
        let target = link_target(link, &text)?;
        self.shows_target(reader, &target).then_some((text, target))
    }

    /// A hash, so that no table must outlive the kernel's own cache to keep numbers stable.
    fn number(&self, path: &Path, kind: Kind, inode: u64) -> u64 {
        if path.as_os_str().is_empty() {
            return ROOT_NUMBER;
        }
        // An editor replaces a capture's file with a new one, which is still the same attribute.
        let incarnation = if self.is_live() { inode } else { 0 };
        let mut hasher = DefaultHasher::new();
        (path.as_os_str().as_bytes(), kind, incarnation).hash(&mut hasher);
        (hasher.finish() >> 1).max(ROOT_NUMBER + 1)
    }
}

/// Also in a capture that holds a function's directory in place of the `device` link to it.
pub(crate) fn is_pci_config(path: &Path) -> bool {
    let directory = file_name(parent(path));
    file_name(path) == "config" && (directory == "device" || PciAddress::parse(directory).is_some())
}
