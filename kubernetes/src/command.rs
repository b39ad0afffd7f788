//! What `rdmaproxy device-plugin` does: [`serve`] runs the plugin, and [`check`] shows what it would offer.

use std::path::Path;
use std::time::Duration;

use common::RUN_DIRECTORY;

use crate::daemon::{POLL_INTERVAL, run_until_stopped};
use crate::node::NodeResources;
use crate::plugin::{Plugin, PluginSettings};
use crate::seccomp_profile;
use crate::standing_backend::{self, StandingGrants};

/// Where the kubelet looks for device plugins, whatever its `--root-dir`.
const DEVICE_PLUGINS_DIRECTORY: &str = "/var/lib/kubelet/device-plugins";

/// Runs the plugin on this machine until SIGTERM or SIGINT. Running pods keep their RDMA devices when it returns, since
/// other processes serve those.
///
/// `kubelet_directory` is the kubelet's `--root-dir`. With `cdi`, the responses to the kubelet also name a device of
/// the Container Device Interface.
pub fn serve(config_path: &Path, kubelet_directory: &Path, cdi: bool) -> anyhow::Result<()> {
    let node = NodeResources::read(config_path, None)?;
    worker::conditions::require_privileges()?;
    if let Err(error) = seccomp_profile::install(kubelet_directory) {
        tracing::warn!("pods cannot use rdmaproxy's seccomp profile: {error:#}");
    }
    // Some distributions patch the kubelet, or link the directory, so that it does follow `--root-dir`.
    let under_root = Some(kubelet_directory.join("device-plugins")).filter(|path| path.is_dir());
    let settings = PluginSettings {
        device_plugins_directory: under_root.unwrap_or(DEVICE_PLUGINS_DIRECTORY.into()),
        kubelet_directory: kubelet_directory.to_owned(),
        state_directory: Path::new(RUN_DIRECTORY).join("kubelet"),
        poll_interval: POLL_INTERVAL,
        grace_period: Duration::from_secs(120),
    };
    let plugin = Plugin::new(settings, node, Box::new(StandingGrants::new(cdi)))?;
    run_until_stopped(async {
        plugin.run().await;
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
        None => standing_backend::check_node(policy),
        // A copy does not show whether its machine's kernel can serve the policy.
        Some(_) => Ok(()),
    });
    let lines = (listings.iter()).map(|listing| format!("{}\n", listing.summary.escape_debug()));
    Ok(CheckOutput {
        summary: lines.collect(),
        warnings: node.warnings(),
    })
}
