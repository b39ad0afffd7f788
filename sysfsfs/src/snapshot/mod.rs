//! Writes a snapshot: an archive of the parts of sysfs that a bug report needs. It holds only the files that are
//! listed here, and by default no real GUID, GID or MAC address.

mod pseudonyms;

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use flate2::Compression;
use flate2::write::GzEncoder;
use tar::{Builder, EntryType, Header};

use crate::capture::marker::{MARKER, marker_text};
use crate::names::{file_name, link_target, parent};
use crate::pci::{PUBLIC_CONFIG_BYTES, is_pci_config};
use crate::tree::{ATTRIBUTE_SIZE, Content, FileKind, Tree};
use crate::{Device, Error, Sysfs};
use pseudonyms::Pseudonyms;

/// What a snapshot holds: a pattern for directories, and the patterns of the files to take from each. A `*`
/// matches the rest of a name. Links are both stored and followed.
const CAPTURED: &[(&str, &str)] = &[
    (
        "bus/pci/devices/*",
        "class vendor device subsystem_vendor subsystem_device revision modalias config irq resource \
         numa_node local_cpu* max_link_* current_link_* sriov_numvfs sriov_totalvfs \
         subsystem driver physfn virtfn*",
    ),
    ("bus/pci/slots/*", "address"),
    ("class/pci_bus/*", "device cpuaffinity cpulistaffinity"),
    (
        "class/infiniband/*",
        "node_type node_guid sys_image_guid fw_ver hw_rev hca_type board_id parent device subsystem \
         hw_counters/*",
    ),
    (
        "class/infiniband/*/ports/*",
        "state phys_state rate link_layer lid lid_mask_count sm_lid sm_sl cap_mask has_smi \
         gids/* gid_attrs/*/* pkeys/* counters/* hw_counters/*",
    ),
    ("class/infiniband_verbs", "abi_version"),
    (
        "class/infiniband_verbs/uverbs*",
        "abi_version dev ibdev device subsystem",
    ),
    ("class/infiniband_mad", "abi_version"),
    ("class/infiniband_mad/*", "dev ibdev port device subsystem"),
    ("class/misc/rdma_cm", "abi_version dev"),
    ("devices/system/node", "online possible has_*"),
    (
        "devices/system/node/node*",
        "cpu* distance meminfo hugepages/*/nr_hugepages",
    ),
    ("devices/system/cpu", "online possible present"),
    (
        "devices/system/cpu/cpu*",
        "online node* topology/* cache/index*/*",
    ),
    (
        "devices/virtual/dmi/id",
        "product_name sys_vendor board_vendor",
    ),
    (
        "kernel/mm",
        "hugepages/*/nr_hugepages transparent_hugepage/enabled memory_peers/*/version",
    ),
    ("kernel/pci_switch_link", "virtual_switch_links/*/*"),
    (
        "module",
        "ib_core/parameters/netns_mode nvidia/version nvidia_peermem/version mlx5_core/version efa/version",
    ),
];
/// The files to take from each of the [`relevant_netdevs`].
const CAPTURED_FROM_NETDEVS: &str = "address type mtu speed operstate dev_id dev_port ifindex device lower_* bonding/mode bonding/ad_num_ports";

impl Sysfs {
    /// Writes a snapshot as a `.tar.gz`, which [`Sysfs::at`] reads back packed or unpacked. Its GUIDs, GIDs and
    /// MAC addresses are made up, unless `keep_addresses` is set.
    pub fn write_snapshot(&self, output: impl Write, keep_addresses: bool) -> Result<(), Error> {
        let pseudonyms = (!keep_addresses).then(Pseudonyms::default);
        let mut collector = Collector {
            tree: &self.tree,
            files: BTreeMap::new(),
            pseudonyms,
        };
        for (directories, patterns) in CAPTURED {
            collector.collect_in(Path::new(directories), patterns);
        }
        for netdev in relevant_netdevs(&self.tree, &self.devices()?) {
            collector.collect_in(&netdev, CAPTURED_FROM_NETDEVS);
        }
        write_archive(output, &collector.files, keep_addresses).map_err(Error::WriteSnapshot)
    }
}

/// Returns the `class/net` links of the netdevs to capture: those of PCI functions and RDMA devices, and bonds.
/// Other netdevs would reveal which containers the host runs, and a USB netdev's name contains its MAC address.
fn relevant_netdevs(tree: &Tree, devices: &[Device]) -> Vec<PathBuf> {
    let of_devices: HashSet<_> = devices.iter().flat_map(Device::netdevs).collect();
    let is_relevant = |link: &PathBuf| {
        let Some((directory, _)) = tree.resolve(link) else {
            return false;
        };
        let has = |prefix| {
            directory
                .iter()
                .any(|part| part.to_string_lossy().starts_with(prefix))
        };
        of_devices.contains(file_name(link))
            || tree.exists(directory.join("bonding"))
            || (has("pci") && !has("usb"))
    };
    tree.paths("class/net").filter(is_relevant).collect()
}

/// Gathers a snapshot's files in memory.
struct Collector<'a> {
    tree: &'a Tree,
    /// The files so far. In the map's order, a directory precedes its contents.
    files: BTreeMap<PathBuf, Content>,
    /// The replacements for addresses, unless the real ones are kept.
    pseudonyms: Option<Pseudonyms>,
}

impl Collector<'_> {
    /// Collects the files that match the space-separated `patterns` in each directory that matches
    /// `directories`.
    fn collect_in(&mut self, directories: &Path, patterns: &str) {
        for directory in self.collect_matches(Path::new(""), directories) {
            for pattern in patterns.split_whitespace() {
                self.collect_matches(&directory, Path::new(pattern));
            }
        }
    }

    /// Collects what matches `pattern` below `top`. Returns the matching directories, with links resolved.
    fn collect_matches(&mut self, top: &Path, pattern: &Path) -> Vec<PathBuf> {
        let mut directories = vec![top.to_owned()];
        for part in pattern {
            let prefix = part.to_str().and_then(|part| part.strip_suffix('*'));
            let mut paths = Vec::new();
            for directory in directories {
                let Some(prefix) = prefix else {
                    paths.push(directory.join(part));
                    continue;
                };
                let entries = self.tree.paths(directory);
                paths.extend(entries.filter(|path| file_name(path).starts_with(prefix)));
            }
            directories = paths
                .iter()
                .filter_map(|path| self.collect_path(path))
                .collect();
        }
        directories
    }

    /// Collects one file, link or directory. Returns the directory that `path` is or links to, if any.
    fn collect_path(&mut self, path: &Path) -> Option<PathBuf> {
        let metadata = self.tree.metadata(path).ok()?;
        let directory = match metadata.kind {
            FileKind::Directory => path.to_owned(),
            FileKind::Link => {
                let text = self.tree.read_link(path).ok()?;
                let target = link_target(path, &text)?;
                self.files.insert(path.to_owned(), Content::Link(text));
                let kind = self.tree.metadata(&target).ok()?.kind;
                (kind == FileKind::Directory).then_some(target)?
            }
            FileKind::File => {
                // Skip root-only files: that is how the kernel protects serial numbers. Only a live sysfs is
                // trusted to have the true modes.
                if metadata.permissions & 0o004 != 0 || !self.tree.is_live() {
                    let value = self.value(path);
                    self.files.insert(path.to_owned(), Content::File(value));
                }
                return None;
            }
        };
        for ancestor in directory.ancestors() {
            self.files
                .entry(ancestor.to_owned())
                .or_insert_with(Content::directory);
        }
        Some(directory)
    }

    /// Returns a file's content for the snapshot, with any address replaced. It is empty if the read fails, as
    /// it does for an unused GID slot or a down link's speed.
    fn value(&mut self, path: &Path) -> Vec<u8> {
        let size = if is_pci_config(path) {
            PUBLIC_CONFIG_BYTES
        } else {
            ATTRIBUTE_SIZE
        };
        let (value, _) = self.tree.read(path, 0, size).unwrap_or_default();
        let Some(pseudonyms) = &mut self.pseudonyms else {
            return value;
        };
        let text = String::from_utf8_lossy(&value);
        let replaced = match (file_name(parent(path)), file_name(path)) {
            ("gids", _) => pseudonyms.gid(text.trim()),
            (_, "node_guid" | "sys_image_guid") => pseudonyms.guid(text.trim()),
            // A slot's `address` is a PCI address, which identifies nobody.
            (_, "address") if !path.starts_with("bus/pci/slots") => {
                pseudonyms.link_address(text.trim())
            }
            _ => return value,
        };
        replaced
            .map(|text| (text + "\n").into_bytes())
            .unwrap_or_default()
    }
}

/// Writes the marker file, which gives the format's version, and then `files` below `sys/`, as a gzipped tar
/// archive.
fn write_archive(
    output: impl Write,
    files: &BTreeMap<PathBuf, Content>,
    keep_addresses: bool,
) -> io::Result<()> {
    let mut archive = Builder::new(GzEncoder::new(output, Compression::default()));
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let mut append = |path: &Path, content: &Content| {
        let (kind, mode, data) = match content {
            Content::Directory(_) => (EntryType::Directory, 0o755, &[][..]),
            Content::File(value) => (EntryType::Regular, 0o644, &value[..]),
            Content::Link(_) => (EntryType::Symlink, 0o777, &[][..]),
        };
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(now);
        header.set_size(data.len() as u64);
        match content {
            Content::Link(text) => archive.append_link(&mut header, path, text),
            _ => archive.append_data(&mut header, path, data),
        }
    };
    let marker = marker_text(keep_addresses);
    append(Path::new(MARKER), &Content::File(marker.into_bytes()))?;
    for (path, content) in files {
        append(&Path::new("sys").join(path), content)?;
    }
    archive.into_inner()?.finish()?.flush()
}
