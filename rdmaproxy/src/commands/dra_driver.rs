//! `rdmaproxy dra-driver`: the command line of the driver for Kubernetes' Dynamic Resource Allocation, which is in the
//! `kubernetes` crate.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use kubernetes::dra::{self, DriverOptions};
use kubernetes::{Credentials, SERVICE_ACCOUNT_DIRECTORY, path_after_move};

/// Offer RDMA devices to Kubernetes pods, as the DRA driver rdmaproxy.io
///
/// Publishes the node's devices in ResourceSlices, whether or not a kubelet is up, and makes each claim a grant with
/// the policy of its DeviceClass. Stopping the driver leaves running pods alone.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  sudo rdmaproxy dra-driver --kubeconfig kubeconfig --node-name node-1"
)]
pub struct Args {
    /// How to reach the API server [default: the pod's service account, or as kubectl does]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The node's name in the cluster [default: $NODE_NAME, or the host name]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    /// The JSON file that says which devices to publish, and how many claims can share each [default: all, and 32]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Publish the devices of a capture (a directory or .tar.gz that holds sys/) instead of this machine's
    #[arg(long, value_name = "ROOT")]
    sysfs_root: Option<PathBuf>,
    /// The kubelet's --root-dir
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// From a pod with hostPID: copy this program to DIR on the node, and run it in the node's namespaces
    #[arg(long, value_name = "DIR", conflicts_with = "sysfs_root")]
    install_on_host: Option<PathBuf>,
    /// The directory with the token and ca.crt of the pod's service account
    #[arg(long, value_name = "DIR", default_value = SERVICE_ACCOUNT_DIRECTORY, hide = true)]
    service_account_dir: PathBuf,
}

/// Runs the driver until it is told to stop.
pub fn run(args: Args) -> anyhow::Result<()> {
    if let Some(directory) = &args.install_on_host {
        return exec_on_host(&args, directory);
    }
    dra::serve(DriverOptions {
        credentials: Credentials {
            kubeconfig: args.kubeconfig,
            service_account_directory: args.service_account_dir,
        },
        node_name: args.node_name,
        config: args.config,
        sysfs_root: args.sysfs_root,
        kubelet_directory: args.kubelet_dir,
    })
}

/// Replaces this process with the same command, less `--install-on-host`, in the namespaces of the Kubernetes
/// node, which is the host. Returns only if that fails.
fn exec_on_host(args: &Args, install_directory: &Path) -> anyhow::Result<()> {
    let mut arguments: Vec<OsString> = vec![
        "dra-driver".into(),
        "--kubelet-dir".into(),
        Path::new("/").join(&args.kubelet_dir).into(),
    ];
    if let Some(name) = &args.node_name {
        arguments.extend(["--node-name".into(), name.into()]);
    }
    let credentials = match &args.kubeconfig {
        Some(file) => ("--kubeconfig", file),
        None => ("--service-account-dir", &args.service_account_dir),
    };
    let config = args.config.iter().map(|file| ("--config", file));
    for (flag, path) in config.chain([credentials]) {
        arguments.extend([flag.into(), path_after_move(path)?.into()]);
    }
    Err(kubernetes::move_to_host(install_directory, &arguments))
}
