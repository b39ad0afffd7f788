//! Which parts of a path decide whether it is shown. This is text alone; `filter` asks the tree.

use std::path::Path;

use crate::names::is_rdma_class;

/// They look memory up by the caller's process id, which cannot work from a delegate. Without
/// their files, NCCL and UCX register GPU memory by dma-buf.
pub(super) const PEER_MEMORY_MODULES: [&str; 3] =
    ["nvidia_peermem", "nv_peer_mem", "efa_nv_peermem"];
pub(super) const PEER_MEMORY_CLIENTS: &str = "kernel/mm/memory_peers";
/// The classes, RDMA's apart, whose members sysfs shows by network namespace.
const NETWORK_CLASSES: [&str; 4] = ["net", "macvtap", "ipvtap", "ieee80211"];
/// The middle of an auxiliary device's name, as in `mlx5_core.rdma.0`.
const RDMA_AUXILIARIES: [&str; 4] = ["rdma", "rdma-rep", "roce", "iwarp"];

/// A condition for showing a directory and all that is below it.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Gate {
    Never,
    /// A function's `infiniband*` directory, which the kernel has only while it has a member.
    RdmaGroup,
    RdmaDevice,
    /// `uverbsN`, `umadN` and the like.
    RdmaNode,
    RdmaAuxiliary,
    Counters,
    Netdev,
}

impl Gate {
    /// Whether the kernel must ask again at each use of the name.
    pub fn is_volatile(&self) -> bool {
        matches!(self, Self::RdmaDevice | Self::RdmaNode | Self::Netdev)
    }
}

/// The gates on the way to `path`, from the top down, each with the directory it guards.
pub(super) fn gates(path: &Path) -> Vec<(Gate, &Path)> {
    let mut names = Vec::with_capacity(16);
    names.extend(path.iter().map(|name| name.to_str().unwrap_or("")));
    let mut gates = Vec::new();
    let guarded = |index: usize| path.ancestors().nth(names.len() - 1 - index);
    let mut add = |gate, index| gates.push((gate, guarded(index).unwrap_or(path)));
    match names[..] {
        ["module", module, ..] if PEER_MEMORY_MODULES.contains(&module) => add(Gate::Never, 1),
        ["kernel", "mm", "memory_peers", _, ..] => add(Gate::Never, 3),
        [top @ ("class" | "devices"), ..] => {
            let mut in_device = false;
            let mut index = 1;
            while let Some(&name) = names.get(index) {
                let has_member = index + 1 < names.len();
                match member_gate(name) {
                    Some(gate) if has_member => {
                        in_device |= gate == Gate::RdmaDevice;
                        // A member's name is its owner's choice, and means nothing.
                        index += 1;
                        add(gate, index);
                    }
                    Some(_) if top == "devices" && is_rdma_class(name) => {
                        add(Gate::RdmaGroup, index)
                    }
                    _ if in_device && is_counter_group(name) => add(Gate::Counters, index),
                    _ if is_rdma_auxiliary(name) => add(Gate::RdmaAuxiliary, index),
                    _ => {}
                }
                index += 1;
            }
        }
        _ => {}
    }
    gates
}

/// The gate on each member of a class directory.
pub(super) fn member_gate(class: &str) -> Option<Gate> {
    match class {
        "infiniband" => Some(Gate::RdmaDevice),
        // The nodes of every grant on the host are here.
        "cuse" => Some(Gate::Never),
        _ if is_rdma_class(class) => Some(Gate::RdmaNode),
        _ if NETWORK_CLASSES.contains(&class) => Some(Gate::Netdev),
        _ => None,
    }
}

fn is_counter_group(name: &str) -> bool {
    name.ends_with("counters")
        || name == "counters_ext"
        || name.starts_with("cm_rx_")
        || name.starts_with("cm_tx_")
}

fn is_rdma_auxiliary(name: &str) -> bool {
    let mut parts = name.split('.').skip(1);
    parts
        .next()
        .is_some_and(|kind| RDMA_AUXILIARIES.contains(&kind))
        && parts.next().is_some_and(|id| id.parse::<u32>().is_ok())
}

/// A file of a port's GID table.
pub(super) struct GidSlot<'a> {
    pub device: &'a Path,
    pub port: u32,
    pub index: u32,
    /// `gids/N`, as opposed to `gid_attrs/*/N`.
    pub is_address: bool,
}

impl<'a> GidSlot<'a> {
    pub fn at(path: &'a Path) -> Option<Self> {
        let mut names = path.iter().rev().map(|name| name.to_str().unwrap_or(""));
        let index = names.next()?.parse().ok()?;
        let is_address = names.next()? == "gids";
        if !is_address && names.next()? != "gid_attrs" {
            return None;
        }
        let port = names.next()?.parse().ok()?;
        let device = path.ancestors().nth(if is_address { 4 } else { 5 })?;
        (names.next()? == "ports").then_some(Self {
            device,
            port,
            index,
            is_address,
        })
    }
}
