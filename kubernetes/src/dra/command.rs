//! What `rdmaproxy dra-driver` does.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::ensure;
use k8s_openapi::api::resource::v1::Device;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::claim_grants::ClaimGrants;
use super::node::NodeDevices;
use super::publisher::Publisher;
use super::service::ClaimService;
use super::{registration, upkeep};
use crate::client::Credentials;
use crate::daemon::{POLL_INTERVAL, blocking, run_until_stopped};
use crate::dedup_log::DedupLog;

/// The settings that the driver takes from its command line.
pub struct DriverOptions {
    /// How to reach the API server.
    pub credentials: Credentials,
    /// The node's name in the cluster. By default it is `$NODE_NAME`, or else the host name, as for the kubelet.
    pub node_name: Option<String>,
    /// The configuration file, if there is one.
    pub config: Option<PathBuf>,
    /// A saved copy of a machine's sysfs, to be read instead of this machine's.
    pub sysfs_root: Option<PathBuf>,
    /// The kubelet's `--root-dir`.
    pub kubelet_directory: PathBuf,
}

/// Runs the driver until SIGTERM or SIGINT. Running pods keep their RDMA devices when it returns, since other
/// processes serve those, and the devices stay published.
pub fn serve(options: DriverOptions) -> anyhow::Result<()> {
    let node_name = node_name(options.node_name)?;
    let kubelet_directory = std::path::absolute(options.kubelet_directory)?;
    let mut node = NodeDevices::read(options.config.as_deref(), options.sysfs_root.as_deref())?;
    let slots = watch::Sender::new(node.refresh().0);
    let node = Arc::new(Mutex::new(node));
    run_until_stopped(async {
        let client = options.credentials.client().await?;
        let publisher = Publisher::new(&client, &node_name);
        let service = ClaimService {
            client,
            node_name,
            grants: ClaimGrants {
                node: Arc::clone(&node),
            },
        };
        tokio::join!(
            poll_node(&node, &slots),
            publisher.run(slots.subscribe()),
            registration::run(&kubelet_directory, service.clone()),
            async {
                // This machine's grants are not those of a capture's node.
                if options.sysfs_root.is_none() {
                    upkeep::run(&service).await;
                }
            },
        );
        Ok(())
    })
}

/// Returns the node's name, in lower case as the kubelet registers it.
fn node_name(given: Option<String>) -> anyhow::Result<String> {
    let of_host = || rustix::system::uname().nodename().to_string_lossy().into();
    let name = given.or_else(|| std::env::var("NODE_NAME").ok());
    let name = name.unwrap_or_else(of_host).trim().to_ascii_lowercase();
    ensure!(
        !name.is_empty() && (name.chars()).all(|c| c.is_ascii_alphanumeric() || "-.".contains(c)),
        "{name:?} cannot name a node; give --node-name as `kubectl get nodes` shows it"
    );
    Ok(name)
}

/// Polls the configuration and the devices, and sends each change to `slots`. Never returns.
async fn poll_node(node: &Arc<Mutex<NodeDevices>>, slots: &watch::Sender<Vec<Device>>) {
    let mut log = DedupLog::default();
    loop {
        let node = Arc::clone(node);
        let (current, lines) = blocking(move || node.lock().refresh()).await;
        log.update(lines);
        if *slots.borrow() != current {
            slots.send_replace(current);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
