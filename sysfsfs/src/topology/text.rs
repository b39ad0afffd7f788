//! Prints the topology as the text report of `rdmaproxy topology`.

use std::fmt::{self, Formatter};

use common::log::OneLine;

use super::outline::Branch;
use super::{Distance, Topology};

/// Prints the tree of devices, then the table of distances.
impl fmt::Display for Topology {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let outline = self.outline();
        for root in &outline {
            write_branch(f, root, "", "")?;
        }
        if !outline.is_empty() {
            writeln!(f)?;
        }
        match (self.nics.is_empty(), self.gpus.is_empty()) {
            (true, true) => writeln!(f, "No RDMA devices and no GPUs."),
            (true, false) => writeln!(f, "No RDMA devices."),
            (false, true) => writeln!(f, "No GPUs."),
            (false, false) => self.write_distances(f),
        }
    }
}

impl Topology {
    /// Prints a table with a row for each NIC and a column for each GPU, then its legend.
    fn write_distances(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self
            .nics
            .iter()
            .map(|nic| OneLine(&nic.name).to_string())
            .collect();
        let margin = names
            .iter()
            .map(|name| name.chars().count())
            .max()
            .unwrap_or(0);
        write!(f, "{:margin$}", "")?;
        for gpu in &self.gpus {
            write!(f, "  {}", gpu.name)?;
        }
        for (name, nic) in names.iter().zip(&self.nics) {
            write!(f, "\n{name:margin$}")?;
            for (index, gpu) in self.gpus.iter().enumerate() {
                let distance = nic.gpu_distances.get(index);
                let distance = distance.map_or_else(|| "-".into(), Distance::to_string);
                write!(f, "  {distance:>0$}", gpu.name.len())?;
            }
        }
        writeln!(f, "\n")?;
        Distance::ALL
            .iter()
            .try_for_each(|distance| writeln!(f, "{distance}  {}", distance.meaning()))
    }
}

/// Prints `branch` and its descendants. `lead` starts its own line, and `indent` the lines below it.
fn write_branch(f: &mut Formatter<'_>, branch: &Branch, lead: &str, indent: &str) -> fmt::Result {
    write!(f, "{lead}{}", branch.title)?;
    for detail in &branch.details {
        write!(f, "  {detail}")?;
    }
    writeln!(f)?;
    for (index, child) in branch.children.iter().enumerate() {
        let (fork, trunk) = if index + 1 < branch.children.len() {
            ("├─ ", "│  ")
        } else {
            ("└─ ", "   ")
        };
        let (lead, indent) = (format!("{indent}{fork}"), format!("{indent}{trunk}"));
        write_branch(f, child, &lead, &indent)?;
    }
    Ok(())
}
