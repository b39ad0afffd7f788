//! `rdmaproxy device-plugin`: the command line of the Kubernetes device plugin, which is in the `kubernetes` crate.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// Offer RDMA devices to Kubernetes pods
///
/// Reads the configuration of k8s-rdma-shared-dev-plugin, and again whenever it changes. Each container that asks
/// for a resource gets a grant of its own. Stopping the plugin leaves running pods alone.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  rdmaproxy device-plugin --config config.json --check
  sudo rdmaproxy device-plugin --config config.json")]
pub struct Args {
    /// The JSON file that defines the resources
    #[arg(long, alias = "config-file", value_name = "FILE")]
    config: PathBuf,
    /// Print what would be offered, and exit
    #[arg(long)]
    check: bool,
    /// With --check, read a capture (a directory or .tar.gz that holds sys/) instead of this machine
    #[arg(long, value_name = "ROOT", requires = "check")]
    sysfs_root: Option<PathBuf>,
    /// The kubelet's --root-dir. If it has no device-plugins/, the one in /var/lib/kubelet is used
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// Give containers no CDI device, for a runtime that has CDI but does not read /var/run/cdi
    #[arg(long)]
    no_cdi: bool,
    /// From a pod with hostPID: copy this program to DIR on the node, and run it in the node's namespaces
    #[arg(long, value_name = "DIR", conflicts_with = "check")]
    install_on_host: Option<PathBuf>,
}

/// Runs the plugin until it is told to stop, or with `--check` prints what it would offer.
pub fn run(args: Args) -> anyhow::Result<()> {
    if let Some(directory) = &args.install_on_host {
        return exec_on_host(&args, directory);
    }
    if !args.check {
        return kubernetes::serve(&args.config, &args.kubelet_dir, !args.no_cdi);
    }
    let output = kubernetes::check(&args.config, args.sysfs_root.as_deref())?;
    for warning in &output.warnings {
        tracing::warn!("{warning}");
    }
    super::print(&output.summary)
}

/// Replaces this process with the same command, less `--install-on-host`, in the namespaces of the Kubernetes
/// node, which is the host. Returns only if that fails.
fn exec_on_host(args: &Args, install_directory: &Path) -> anyhow::Result<()> {
    let mut arguments: Vec<OsString> = vec![
        "device-plugin".into(),
        "--config".into(),
        kubernetes::path_after_move(&args.config)?.into(),
        "--kubelet-dir".into(),
        Path::new("/").join(&args.kubelet_dir).into(),
    ];
    arguments.extend(args.no_cdi.then(|| "--no-cdi".into()));
    Err(kubernetes::move_to_host(install_directory, &arguments))
}
