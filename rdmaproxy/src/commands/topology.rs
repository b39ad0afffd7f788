//! `rdmaproxy topology`: prints how a machine's RDMA devices and GPUs are connected, as read from sysfs.

use std::path::PathBuf;

use sysfsfs::Sysfs;
use sysfsfs::topology::Topology;

/// Show the NUMA nodes, PCIe switches, RDMA devices and GPUs, and the distances between them
#[derive(clap::Args)]
#[command(after_help = "Examples:
  rdmaproxy topology
  rdmaproxy topology --dot | dot -Tsvg > topology.svg")]
pub struct Args {
    /// Read a capture (a directory or .tar.gz that holds sys/) instead of this machine
    #[arg(long, value_name = "ROOT")]
    sysfs_root: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print a Graphviz picture
    #[arg(long, visible_alias = "graphviz", conflicts_with = "json")]
    dot: bool,
}

/// Reads the topology, and prints it as text, JSON or Graphviz source.
pub fn run(args: Args) -> anyhow::Result<()> {
    let topology = Topology::read(&Sysfs::at_or_host(args.sysfs_root.as_deref())?)?;
    let text = if args.json {
        serde_json::to_string_pretty(&topology)? + "\n"
    } else if args.dot {
        topology.to_graphviz()
    } else {
        topology.to_string()
    };
    super::print(&text)
}
