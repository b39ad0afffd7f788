//! Writes a capture for a bug report. Only what is listed here is taken.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use flate2::Compression;
use flate2::write::GzEncoder;
use tar::{Builder, EntryType, Header};

use super::pseudonyms::Pseudonyms;
use super::{FORMAT_VERSION, MARKER};
use crate::names::{file_name, link_target, parent};
use crate::tree::{ATTRIBUTE_SIZE, Content, Kind, Tree};
use crate::view::{PUBLIC_CONFIG_BYTES, is_pci_config};
use crate::{Device, Error, Sysfs};

/// Directories, and what to take from each. A `*` ends a name; links are kept and followed.
const TAKEN: &[(&str, &str)] = &[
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
const TAKEN_FROM_NETDEVS: &str = "address type mtu speed operstate dev_id dev_port ifindex device lower_* bonding/mode bonding/ad_num_ports";

#[derive(Clone, Copy, Default)]
pub struct SnapshotOptions {
    /// Keeps the true GUIDs, GIDs and MAC addresses, instead of made-up ones.
    pub keep_addresses: bool,
}

impl Sysfs {
    /// Writes a `.tar.gz` capture, which [`Sysfs::at`] reads back packed or unpacked.
    pub fn write_snapshot(
        &self,
        output: impl Write,
        options: SnapshotOptions,
    ) -> Result<(), Error> {
        let pseudonyms = (!options.keep_addresses).then(Pseudonyms::default);
        let mut taker = Taker {
            tree: &self.tree,
            taken: BTreeMap::new(),
            pseudonyms,
        };
        for (directories, patterns) in TAKEN {
            taker.take_each(Path::new(directories), patterns);
        }
        for netdev in relevant_netdevs(&self.tree, &self.devices()?) {
            taker.take_each(&netdev, TAKEN_FROM_NETDEVS);
        }
        write_archive(output, &taker.taken, options).map_err(Error::WriteSnapshot)
    }
}

/// Those of PCI functions and RDMA devices, and bonds. The rest tell of the host's tenants, and
/// a USB netdev has its MAC address for a name.
fn relevant_netdevs(tree: &Tree, devices: &[Device]) -> Vec<PathBuf> {
    let class = Path::new("class/net");
    let of_devices: HashSet<_> = devices.iter().flat_map(Device::netdevs).collect();
    let is_relevant = |name: &String| {
        let Some((directory, _)) = tree.resolve(class.join(name)) else {
            return false;
        };
        let has = |prefix| {
            directory
                .iter()
                .any(|part| part.to_string_lossy().starts_with(prefix))
        };
        of_devices.contains(name)
            || tree.exists(directory.join("bonding"))
            || (has("pci") && !has("usb"))
    };
    tree.names(class)
        .into_iter()
        .filter(is_relevant)
        .map(|name| class.join(name))
        .collect()
}

struct Taker<'a> {
    tree: &'a Tree,
    /// In this order, a directory precedes what it holds.
    taken: BTreeMap<PathBuf, Content>,
    pseudonyms: Option<Pseudonyms>,
}

impl Taker<'_> {
    fn take_each(&mut self, directories: &Path, patterns: &str) {
        for directory in self.take_matches(Path::new(""), directories) {
            for pattern in patterns.split_whitespace() {
                self.take_matches(&directory, Path::new(pattern));
            }
        }
    }

    /// Returns the directories that match, with links resolved.
    fn take_matches(&mut self, top: &Path, pattern: &Path) -> Vec<PathBuf> {
        let mut directories = vec![top.to_owned()];
        for part in pattern {
            let prefix = part.to_str().and_then(|part| part.strip_suffix('*'));
            let mut paths = Vec::new();
            for directory in directories {
                let Some(prefix) = prefix else {
                    paths.push(directory.join(part));
                    continue;
                };
                let names = self
                    .tree
                    .names(&directory)
                    .into_iter()
                    .filter(|name| name.starts_with(prefix));
                paths.extend(names.map(|name| directory.join(name)));
            }
            directories = paths.iter().filter_map(|path| self.take(path)).collect();
        }
        directories
    }

    /// Returns the directory that `path` is or leads to.
    fn take(&mut self, path: &Path) -> Option<PathBuf> {
        let metadata = self.tree.metadata(path).ok()?;
        let directory = match metadata.kind {
            Kind::Directory => path.to_owned(),
            Kind::Link => {
                let text = self.tree.read_link(path).ok()?;
                let target = link_target(path, &text)?;
                self.taken.insert(path.to_owned(), Content::Link(text));
                Some(target).filter(|target| {
                    self.tree
                        .metadata(target)
                        .is_ok_and(|found| found.kind == Kind::Directory)
                })?
            }
            Kind::File => {
                // The kernel keeps serial numbers from ordinary users.
                if metadata.permissions & 0o004 != 0 || !self.tree.is_live() {
                    let value = self.value(path);
                    self.taken.insert(path.to_owned(), Content::File(value));
                }
                return None;
            }
        };
        for ancestor in directory.ancestors() {
            self.taken
                .entry(ancestor.to_owned())
                .or_insert_with(Content::directory);
        }
        Some(directory)
    }

    /// Empty where reading fails, as it does for an unused GID slot or a down link's speed.
    fn value(&mut self, path: &Path) -> Vec<u8> {
        let size = if is_pci_config(path) {
            PUBLIC_CONFIG_BYTES
        } else {
            ATTRIBUTE_SIZE
        };
        let value = self
            .tree
            .read(path, 0, size)
            .map(|(value, _)| value)
            .unwrap_or_default();
        let Some(pseudonyms) = &mut self.pseudonyms else {
            return value;
        };
        let text = String::from_utf8_lossy(&value);
        let replaced = match (file_name(parent(path)), file_name(path)) {
            ("gids", _) => pseudonyms.gid(text.trim()),
            (_, "node_guid" | "sys_image_guid") => pseudonyms.guid(text.trim()),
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

fn write_archive(
    output: impl Write,
    taken: &BTreeMap<PathBuf, Content>,
    options: SnapshotOptions,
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
    let addresses = if options.keep_addresses {
        "kept"
    } else {
        "replaced"
    };
    let marker = format!(
        "format {FORMAT_VERSION}\nrdmaproxy {}\naddresses {addresses}\n",
        env!("CARGO_PKG_VERSION")
    );
    append(Path::new(MARKER), &Content::File(marker.into_bytes()))?;
    for (path, content) in taken {
        append(&Path::new("sys").join(path), content)?;
    }
    archive.into_inner()?.finish()?.flush()
}
