//! The view: a sysfs tree without the RDMA devices that a sandbox was not granted, and without other network
//! namespaces' netdevs.
//!
//! It holds no copy of the tree, so every answer is current, and it can be used without being mounted. `rules`
//! says which conditions apply to a path, and `filter` evaluates them. `renaming` puts stable names in place of the host's.

mod covers;
mod filter;
mod netns;
mod network;
mod open_files;
mod renaming;
mod rules;

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use abi::cast::to_usize;
use rustix::io::{Errno, Result};

use crate::names::{file_name, link_target};
use crate::pci::{PUBLIC_CONFIG_BYTES, is_pci_config};
use crate::tree::{ATTRIBUTE_SIZE, FileIdentity, FileKind, Tree, slice};
use crate::{Device, Error, Sysfs};
use netns::NetnsTrees;
pub use network::ReaderNetwork;
use open_files::OpenFiles;
use rules::{GidSlot, member_rule, rules_on};

/// What `gids/N` holds for an empty slot.
const EMPTY_GID: &[u8] = b"0000:0000:0000:0000:0000:0000:0000:0000\n";
/// The root directory's inode number, which FUSE fixes.
const ROOT_INODE: u64 = 1;

/// What a view hides within the granted devices.
#[derive(Clone, Default)]
pub struct ViewOptions {
    /// Whether to hide the devices' counters, which on a shared port count other sandboxes' traffic too.
    pub hide_counters: bool,
    /// What tells the readers' networks apart. Without one, every reader sees every GID of a granted device. It
    /// sees the netdevs of granted functions only, unless it is in this process's network namespace and the tree
    /// is not [detached](Sysfs::detached).
    pub reader: Option<Arc<dyn ReaderNetwork>>,
}

/// The thread that makes one request of the view.
pub struct Reader {
    pid: u32,
    /// The sysfs of the thread's network namespace. It is looked up only if the request involves a netdev.
    network: OnceCell<Option<Tree>>,
}

impl Reader {
    /// Describes a reader by its thread id (0 if unknown).
    pub fn new(pid: u32) -> Self {
        Self {
            pid,
            network: OnceCell::new(),
        }
    }
}

/// What `lstat` and `readlink` report of a path in the view.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileStat {
    /// The view's inode number. It is the same at every lookup, and in a live sysfs it differs for a later
    /// file of the same name.
    pub inode: u64,
    /// The file's type.
    pub kind: FileKind,
    /// The nine permission bits of the mode.
    pub permissions: u16,
    /// The user and group ids.
    pub owner: (u32, u32),
    /// The size in bytes. For a text attribute it is 4096, as in sysfs.
    pub size: u64,
    /// The number of hard links.
    pub links: u32,
    /// The text of a symbolic link.
    pub link_text: Option<PathBuf>,
    /// Whether the name must not be cached, since it depends on hot-plug or on the reader.
    pub is_volatile: bool,
}

/// A sysfs tree, filtered for one grant (the devices that one sandbox may use).
///
/// The paths that its methods take are relative to `/sys`, and must not pass through a link. A hidden file
/// fails with ENOENT.
pub struct View {
    tree: Tree,
    /// The granted devices, by the identity of their directories.
    granted: HashMap<FileIdentity, Device>,
    /// The granted devices in order, if they have stable names. Otherwise it is empty.
    renamed: Vec<Device>,
    options: ViewOptions,
    /// The only files that are served although not everyone may read them, with their values.
    root_only: Arc<HashMap<PathBuf, Vec<u8>>>,
    /// The sysfs trees of readers' network namespaces. A capture, a saved copy of sysfs, has none.
    netns_trees: Option<NetnsTrees>,
    open_files: OpenFiles,
}

impl View {
    /// Makes a view that shows the `granted` devices, which must come from `sysfs`. Either all or none of them
    /// must have [stable names](crate::with_stable_names). If `sysfs` is
    /// [detached](Sysfs::detached), this makes no system call, and the view needs no privilege.
    pub fn new(
        sysfs: Sysfs,
        granted: Vec<Device>,
        options: ViewOptions,
    ) -> std::result::Result<Self, Error> {
        let mut tree = sysfs.tree;
        let attached = tree.disk.as_mut().filter(|disk| !disk.is_detached());
        let may_use_proc = attached.is_some();
        if let Some(disk) = attached {
            let unreadable = |cause| Error::read(Path::new("/sys"), cause);
            *disk = Arc::new(disk.without_mounts().map_err(unreadable)?);
        }
        let netns_trees = match options.reader.clone() {
            _ if !tree.is_live() => None,
            Some(network) => Some(NetnsTrees::Mounted(network, Default::default())),
            None => may_use_proc.then(|| NetnsTrees::Own(tree.clone())),
        };
        let renamed = granted.iter().filter(|it| it.stable_name().is_some());
        let renamed = renamed.cloned().collect();
        let granted = granted
            .into_iter()
            .map(|device| (device.identity(), device))
            .collect();
        Ok(Self {
            tree,
            granted,
            renamed,
            root_only: sysfs.root_only,
            options,
            netns_trees,
            open_files: OpenFiles::default(),
        })
    }

    /// Whether the view is of a kernel's sysfs, rather than a capture.
    pub(crate) fn is_live(&self) -> bool {
        self.tree.is_live()
    }

    /// Returns the status of `shown`, without following a final link.
    pub fn lookup(&self, reader: &Reader, shown: &Path) -> Result<FileStat> {
        let path = &*self.host_path(shown)?;
        let path_rules = rules_on(path);
        let tree = self.tree_for(reader, &path_rules);
        let metadata = tree.metadata(path);
        if !self.passes_all(reader, &path_rules) {
            return Err(Errno::NOENT);
        }
        let metadata = metadata?;
        let kind = metadata.kind;
        let mut stat = FileStat {
            inode: self.view_inode(shown, kind, metadata.identity.inode),
            kind,
            permissions: metadata.permissions,
            owner: metadata.owner,
            size: metadata.size,
            links: metadata.links,
            link_text: None,
            is_volatile: path_rules
                .last()
                .is_some_and(|(rule, guarded)| rule.is_volatile() && *guarded == path),
        };
        match kind {
            // A capture's file may be smaller than sysfs reports, and some programs do not read a file of size
            // 0.
            FileKind::File if !is_pci_config(path) => {
                stat.size = stat.size.max(ATTRIBUTE_SIZE as u64)
            }
            // The true link count would reveal how many members are hidden; 1 means "not counted".
            FileKind::Directory if member_rule(file_name(path)).is_some() => stat.links = 1,
            FileKind::Link => {
                let (text, target) = self.visible_link(reader, tree, path).ok_or(Errno::NOENT)?;
                stat.is_volatile |= rules_on(&target).iter().any(|(rule, _)| rule.is_volatile());
                let text = self.shown_link_text(text, &target).ok_or(Errno::NOENT)?;
                stat.size = text.as_os_str().len() as u64;
                stat.link_text = Some(text);
            }
            _ => {}
        }
        Ok(stat)
    }

    /// Lists the visible entries of the directory `shown`: the name, kind and inode number of each.
    pub fn list(&self, reader: &Reader, shown: &Path) -> Result<Vec<(OsString, FileKind, u64)>> {
        let directory = &*self.host_path(shown)?;
        // The entries decide which tree to list, and any name has the same rules.
        let tree = self.tree_for(reader, &rules_on(&directory.join("any-entry")));
        let entries = tree.list(directory);
        if !self.shows(reader, directory) {
            return Err(Errno::NOENT);
        }
        let visible = entries?.into_iter().filter_map(|entry| {
            let path = directory.join(&entry.name);
            // The directory has passed the rules further up, so only one on the entry itself is left.
            let own_rule = rules_on(&path).pop();
            let own_rule = own_rule.and_then(|(rule, guarded)| (guarded == path).then_some(rule));
            let is_shown = (own_rule.is_none() || self.shows(reader, &path))
                && (entry.kind != FileKind::Link
                    || self.visible_link(reader, tree, &path).is_some());
            let name =
                is_shown.then(|| self.shown_name(&path, own_rule.as_ref(), entry.name))??;
            let inode = match self.renamed.is_empty() {
                true => self.view_inode(&path, entry.kind, entry.inode),
                false => self.view_inode(&shown.join(&name), entry.kind, entry.inode),
            };
            Some((name, entry.kind, inode))
        });
        let mut visible: Vec<_> = visible.collect();
        self.sort_members(directory, &mut visible);
        Ok(visible)
    }

    /// Looks up a file that is being opened for reading. In a live sysfs it fails with EACCES unless everyone may
    /// read the file or it is one of DMI's, so that a reader cannot use this process's privileges, if it has any. The
    /// caller still checks the file's mode against the reader.
    pub fn open(&self, reader: &Reader, path: &Path) -> Result<FileStat> {
        let stat = self.lookup(reader, path)?;
        let is_public = stat.permissions & 0o004 != 0;
        if self.is_live() && !is_public && !self.root_only.contains_key(path) {
            return Err(Errno::ACCESS);
        }
        Ok(stat)
    }

    /// Reads from the file for which [`Self::open`] returned `inode`. As in sysfs, that fails with ENODEV once
    /// the file is removed.
    pub fn read(
        &self,
        reader: &Reader,
        shown: &Path,
        inode: u64,
        offset: u64,
        mut size: usize,
    ) -> Result<Vec<u8>> {
        let path = &*self.host_path(shown).map_err(|_| Errno::NODEV)?;
        if let Some(value) = self.root_only.get(path) {
            return Ok(slice(value, offset, size).to_vec());
        }
        if is_pci_config(path) {
            size = size.min(PUBLIC_CONFIG_BYTES.saturating_sub(to_usize(offset)));
        }
        let path_rules = rules_on(path);
        let (slot, naming) = (GidSlot::at(path), self.naming_file(path, &path_rules));
        // Such a file is read whole, so that it can be changed before it is cut to the request.
        let (start, length) = if slot.is_some() || naming.is_some() {
            (0, ATTRIBUTE_SIZE)
        } else {
            (offset, size)
        };
        let tree = self.tree_for(reader, &path_rules);
        // Only the host's own files are kept open: a netdev's file differs between network namespaces.
        let is_host_file = std::ptr::eq(tree, &self.tree) && self.is_live();
        let result = match tree.disk.as_ref().filter(|_| is_host_file && start == 0) {
            Some(disk) => self.open_files.read(disk, path, inode, length),
            None => tree.read(path, start, length),
        };
        let is_gone = match &result {
            Ok((_, host_inode)) => self.view_inode(shown, FileKind::File, *host_inode) != inode,
            Err(errno) => *errno == Errno::NOENT,
        };
        if is_gone || !self.passes_all(reader, &path_rules) {
            return Err(Errno::NODEV);
        }
        let (value, _) = result?;
        if let Some(file) = naming {
            let value = self.shown_value(file, path, &value).ok_or(Errno::NODEV)?;
            return Ok(slice(value.as_bytes(), offset, size).to_vec());
        }
        match slot {
            Some(slot) => Ok(slice(self.filter_gid(reader, &slot, &value)?, offset, size).to_vec()),
            None => Ok(value),
        }
    }

    /// Returns a GID file's `value`, or imitates an empty slot if the GID is not the reader's: zeros for the
    /// address, and EINVAL for its attributes.
    fn filter_gid<'a>(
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

    /// Returns a link's text and target, or `None` if it leaves the tree or leads to something hidden.
    fn visible_link(
        &self,
        reader: &Reader,
        tree: &Tree,
        link: &Path,
    ) -> Option<(PathBuf, PathBuf)> {
        let text = tree.read_link(link).ok()?;
        let target = link_target(link, &text)?;
        self.shows_target(reader, &target).then_some((text, target))
    }

    /// Returns the view's inode number for its file at `path`, whose number in the tree is `inode`. It is a hash, so it
    /// stays the same after the kernel forgets the file, with no table to keep.
    fn view_inode(&self, path: &Path, kind: FileKind, inode: u64) -> u64 {
        if path.as_os_str().is_empty() {
            return ROOT_INODE;
        }
        // Ignore a capture's inode numbers: an editor replaces a file, which is still the same attribute.
        let instance = if self.is_live() { inode } else { 0 };
        let mut hasher = DefaultHasher::new();
        (path.as_os_str().as_bytes(), kind, instance).hash(&mut hasher);
        (hasher.finish() >> 1).max(ROOT_INODE + 1)
    }
}
