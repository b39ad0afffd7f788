//! What `rdmaproxy device-plugin` does: [`serve`] runs the plugin, and [`check`] shows what it would offer.

use std::path::Path;
use std::time::Duration;

use common::RUN_DIRECTORY;
use tokio::signal::unix::{SignalKind, signal};

use crate::backend::GrantBackend;
use crate::node::NodeResources;
use crate::plugin::{Plugin, PluginSettings};
use crate::standing_backend::StandingGrants;

/// Runs the plugin on this machine until SIGTERM or SIGINT. Running pods keep their RDMA devices when it returns, since
/// other processes serve those.
///
/// `kubelet_directory` is the kubelet's `--root-dir`. With `cdi`, the responses to the kubelet also name a device of
/// the Container Device Interface.
pub fn serve(config_path: &Path, kubelet_directory: &Path, cdi: bool) -> anyhow::Result<()> {
    let node = NodeResources::read(config_path, None)?;
    worker::conditions::require_privileges()?;
    let settings = PluginSettings {
        kubelet_directory: kubelet_directory.to_owned(),
        state_directory: Path::new(RUN_DIRECTORY).join("kubelet"),
        poll_interval: Duration::from_secs(2),
        grace_period: Duration::from_secs(120),
    };
    let plugin = Plugin::new(settings, node, Box::new(StandingGrants { cdi }))?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        // SIGHUP is caught and ignored. Operators send it to reload a configuration, which the plugin polls anyway.
        let _hangup = signal(SignalKind::hangup())?;
        tokio::select! {
            () = plugin.run() => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        Ok(())
    })
}

/// What `--check` prints.
pub struct CheckOutput {
    /// The text for standard output: one line for each resource, with its devices and how many of its units (the shares
    /// that pods ask for) are healthy.
    pub summary: String,
    /// The problems of the configuration and the devices that would not stop the plugin.
    pub warnings: Vec<String>,
}

/// Describes what the plugin would offer, and fails if the configuration is invalid. It changes nothing.
///
/// `sysfs_root` is a saved copy of a machine's sysfs, to be read instead of this machine's.
pub fn check(config_path: &Path, sysfs_root: Option<&Path>) -> anyhow::Result<CheckOutput> {
    let node = NodeResources::read(config_path, sysfs_root)?;
    let listings = node.listings(|policy| match sysfs_root {
        None => StandingGrants { cdi: false }.check_node(policy),
        // A copy does not show whether its machine's kernel can serve the policy.
        Some(_) => Ok(()),
    });
    let lines = (listings.iter()).map(|listing| format!("{}\n", listing.summary.escape_debug()));
    Ok(CheckOutput {
        summary: lines.collect(),
        warnings: node.warnings(),
    })
}
