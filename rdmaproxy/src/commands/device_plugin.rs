use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::RUN_DIRECTORY;
use kubernetes::{Grants, Node, Plugin, Settings, StandingGrants, move_to_host};
use tokio::signal::unix::{SignalKind, signal};
use worker::conditions;

/// Offer RDMA devices to Kubernetes pods
///
/// Reads the configuration of k8s-rdma-shared-dev-plugin, and again whenever it changes. Each container that asks
/// for a resource gets a grant of its own. Stopping the plugin leaves running pods alone.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  rdmaproxy device-plugin --config config.json --check
  sudo rdmaproxy device-plugin --config config.json")]
pub struct Args {
    /// The resources, in JSON
    #[arg(long, alias = "config-file", value_name = "FILE")]
    config: PathBuf,
    /// Print what would be offered, and exit
    #[arg(long)]
    check: bool,
    /// With --check, read a capture (a directory or .tar.gz that holds sys/) instead of this machine
    #[arg(long, value_name = "ROOT", requires = "check")]
    sysfs_root: Option<PathBuf>,
    /// The directory that holds the kubelet's device-plugins/ and pod-resources/
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// The kubelet's podLogsDir. The reasons for refusals are added to the containers' logs there
    #[arg(long, value_name = "DIR", default_value = "/var/log/pods")]
    pod_logs_dir: PathBuf,
    /// Answer without CDI devices, for a runtime that has CDI but does not read /var/run/cdi
    #[arg(long)]
    no_cdi: bool,
    /// From a pod with hostPID: copy this program to DIR on the node, and run it in the node's namespaces
    #[arg(long, value_name = "DIR", conflicts_with = "check")]
    install_on_host: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    if let Some(directory) = &args.install_on_host {
        return Err(args.run_on_host(directory));
    }
    let node = Node::read(&args.config, args.sysfs_root.as_deref())?;
    if args.check {
        return check(&node, args.sysfs_root.is_none());
    }
    conditions::require_privileges()?;
    let settings = Settings {
        kubelet_directory: args.kubelet_dir,
        pod_logs_directory: args.pod_logs_dir,
        state_directory: Path::new(RUN_DIRECTORY).join("kubelet"),
        period: Duration::from_secs(2),
        grace: Duration::from_secs(120),
    };
    let plugin = Plugin::new(
        settings,
        node,
        Box::new(StandingGrants { cdi: !args.no_cdi }),
    )?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        // Operators send it to have a file read again, which happens anyway.
        let _hangup = signal(SignalKind::hangup())?;
        tokio::select! {
            () = plugin.run() => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        Ok(())
    })
}

fn check(node: &Node, is_this_machine: bool) -> anyhow::Result<()> {
    node.warnings()
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));
    // A capture says nothing about its machine's kernel.
    let check_node = |policy: &_| match is_this_machine {
        true => StandingGrants { cdi: false }.check_node(policy),
        false => Ok(()),
    };
    for listing in node.listings(check_node) {
        super::print(&format!("{}\n", listing.summary.escape_debug()))?;
    }
    Ok(())
}

impl Args {
    fn run_on_host(&self, install_directory: &Path) -> anyhow::Error {
        let config = std::path::absolute(&self.config).unwrap_or_default();
        let Some((directory, file)) = config.parent().zip(config.file_name()) else {
            return anyhow::anyhow!("--config must name a file");
        };
        let mut arguments: Vec<OsString> = vec![
            "device-plugin".into(),
            "--config".into(),
            Path::new(".").join(file).into(),
            "--kubelet-dir".into(),
            self.kubelet_dir.clone().into(),
            "--pod-logs-dir".into(),
            self.pod_logs_dir.clone().into(),
        ];
        arguments.extend(self.no_cdi.then(|| "--no-cdi".into()));
        move_to_host(
            &Path::new("/").join(install_directory),
            directory,
            &arguments,
        )
    }
}
