//! The rules for which paths of sysfs a sandbox may see. This module only parses a path to find the rules that
//! apply to it; `filter` evaluates them against the tree.

use std::path::Path;

use itertools::Itertools;

use crate::names::is_rdma_class;

/// The GPU peer-memory modules, which are always hidden. They look memory up by the calling process's id, and
/// behind the proxy that is a delegate (a helper task) rather than the program. Without their files, NCCL and
/// UCX register GPU memory by dma-buf.
pub(super) const PEER_MEMORY_MODULES: [&str; 3] =
    ["nvidia_peermem", "nv_peer_mem", "efa_nv_peermem"];
/// The directory that lists peer-memory clients, whose members are hidden for the same reason.
pub(super) const PEER_MEMORY_CLIENTS: &str = "kernel/mm/memory_peers";
/// The device classes, other than RDMA's, whose members sysfs shows by network namespace.
const NETWORK_CLASSES: [&str; 4] = ["net", "macvtap", "ipvtap", "ieee80211"];
/// The middle parts of the names of RDMA auxiliary devices, as in `mlx5_core.rdma.0`.
const RDMA_AUXILIARIES: [&str; 4] = ["rdma", "rdma-rep", "roce", "iwarp"];

/// A condition for showing a directory and all that is below it.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum VisibilityRule {
    /// Always hidden.
    Never,
    /// A function's `infiniband*` directory. Shown if one of its members is, since the kernel has the
    /// directory only while it has a member.
    RdmaGroup,
    /// An RDMA device. Shown if it is granted, that is, given to the sandbox.
    RdmaDevice,
    /// `uverbsN`, `umadN` and the like. Shown if its device is granted.
    RdmaNode,
    /// An RDMA auxiliary device. Shown if it, or its function, has a granted device.
    RdmaAuxiliary,
    /// A directory of an RDMA device's counters. Shown unless [`ViewOptions`](super::ViewOptions) say to hide
    /// counters.
    Counters,
    /// A netdev, or the like. Shown if it is in the reader's network namespace.
    Netdev,
}

impl VisibilityRule {
    /// Whether the kernel must not cache the guarded name, since it depends on hot-plug or on the reader.
    pub fn is_volatile(&self) -> bool {
        matches!(self, Self::RdmaDevice | Self::RdmaNode | Self::Netdev)
    }
}

/// Returns the rules that apply to `path`, from the top down, each with the directory that it guards.
pub(super) fn rules_on(path: &Path) -> Vec<(VisibilityRule, &Path)> {
    let mut names = Vec::with_capacity(16);
    names.extend(path.iter().map(|name| name.to_str().unwrap_or("")));
    let mut rules = Vec::new();
    let guarded = |index: usize| path.ancestors().nth(names.len() - 1 - index);
    // Adds a rule that guards the path up to and including the component at `index`.
    let mut add = |rule, index| rules.push((rule, guarded(index).unwrap_or(path)));
    match names[..] {
        ["module", module, ..] if PEER_MEMORY_MODULES.contains(&module) => {
            add(VisibilityRule::Never, 1)
        }
        ["kernel", "mm", "memory_peers", _, ..] => add(VisibilityRule::Never, 3),
        [top @ ("class" | "devices"), ..] => {
            let mut in_device = false;
            let mut index = 1;
            while let Some(&name) = names.get(index) {
                let has_member = index + 1 < names.len();
                match member_rule(name) {
                    Some(rule) if has_member => {
                        in_device |= rule == VisibilityRule::RdmaDevice;
                        // Skip over the member's name: its owner chose it, and it may equal a class's.
                        index += 1;
                        add(rule, index);
                    }
                    Some(_) if top == "devices" && is_rdma_class(name) => {
                        add(VisibilityRule::RdmaGroup, index)
                    }
                    _ if in_device && is_counter_group(name) => {
                        add(VisibilityRule::Counters, index)
                    }
                    _ if is_rdma_auxiliary(name) => add(VisibilityRule::RdmaAuxiliary, index),
                    _ => {}
                }
                index += 1;
            }
        }
        _ => {}
    }
    rules
}

/// Returns the rule for each member of a directory named `class`, if that is a filtered device class.
pub(super) fn member_rule(class: &str) -> Option<VisibilityRule> {
    match class {
        "infiniband" => Some(VisibilityRule::RdmaDevice),
        // This class lists the device nodes of every sandbox on the host.
        "cuse" => Some(VisibilityRule::Never),
        _ if is_rdma_class(class) => Some(VisibilityRule::RdmaNode),
        _ if NETWORK_CLASSES.contains(&class) => Some(VisibilityRule::Netdev),
        _ => None,
    }
}

fn is_counter_group(name: &str) -> bool {
    name.ends_with("counters")
        || name == "counters_ext"
        || name.starts_with("cm_rx_")
        || name.starts_with("cm_tx_")
}

/// Whether `name` is `DRIVER.KIND.NUMBER`, with a kind from [`RDMA_AUXILIARIES`].
fn is_rdma_auxiliary(name: &str) -> bool {
    let parts = name.split('.').skip(1).next_tuple();
    parts.is_some_and(|(kind, id)| RDMA_AUXILIARIES.contains(&kind) && id.parse::<u32>().is_ok())
}

/// The parsed path of a file in a port's GID table: `DEVICE/ports/PORT/gids/INDEX`, or `gid_attrs/*/INDEX`
/// there.
pub(super) struct GidSlot<'a> {
    /// The device's directory.
    pub device: &'a Path,
    /// The port's number.
    pub port: u32,
    /// The slot's index in the table.
    pub index: u32,
    /// Whether the file is the GID itself, rather than one of its attributes.
    pub is_address: bool,
}

impl<'a> GidSlot<'a> {
    /// Parses `path`, if it is such a file.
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
