//! Completes a capture, a copy of some machine's sysfs, that another tool made. Those often keep a device's
//! directory and drop its link under `class/`, by which libraries find it.

use std::path::Path;
use std::sync::Arc;

use crate::names::{file_name, is_rdma_class};
use crate::tree::{Content, Tree};

/// The path and content of the uverbs ABI version. Every kernel since 2006 reports this version, and
/// libibverbs lists no device without the file.
const VERBS_ABI: (&str, &[u8]) = ("class/infiniband_verbs/abi_version", b"6\n");

/// Adds the missing links in `class/infiniband*` and `class/pci_bus`, and the ABI version file. They are added
/// in memory, so the capture itself does not change.
pub(super) fn add_class_links(tree: &mut Tree) {
    let mut missing = Vec::new();
    tree.walk_directories(Path::new("devices"), |directory| {
        let class = file_name(directory);
        if !is_rdma_class(class) && class != "pci_bus" {
            // Descend, except where no RDMA or PCI bus directory can be.
            return class != "net" && directory != Path::new("devices/system");
        }
        for name in tree.names(directory) {
            let link = Path::new("class").join(class).join(&name);
            if !tree.exists(&link) {
                let text = Path::new("../..").join(directory).join(name);
                missing.push((link, Content::Link(text)));
            }
        }
        false
    });
    for (path, content) in missing {
        Arc::make_mut(&mut tree.memory).add(&path, content);
    }
    let (path, version) = VERBS_ABI;
    if tree.exists("class/infiniband_verbs") && !tree.exists(path) {
        Arc::make_mut(&mut tree.memory).add(Path::new(path), Content::File(version.to_vec()));
    }
}
