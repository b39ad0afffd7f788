//! The running plugin: one loop keeps the kubelet's view of the resources up to date, and another ends the grants of
//! containers that have gone. A grant is a container's RDMA devices, served by a process of their own.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::allocation_links::AllocationLinks;
use crate::allocator::Allocator;
use crate::backend::GrantBackend;
use crate::dedup_log::DedupLog;
use crate::endpoint::ResourceEndpoint;
use crate::node::NodeResources;
use crate::pods;

/// The plugin's paths and intervals.
pub struct PluginSettings {
    /// The kubelet's `--root-dir`, which holds `pod-resources/`.
    pub kubelet_directory: PathBuf,
    /// The directory with the kubelet's socket for device plugins, and theirs.
    pub device_plugins_directory: PathBuf,
    /// Where the plugin keeps a symbolic link from each allocation (what the kubelet gave one container of one
    /// resource) to its grant.
    pub state_directory: PathBuf,
    /// How often the configuration, the devices and the list of pods are read.
    pub poll_interval: Duration,
    /// How long an allocation keeps its grant although the kubelet has never listed it.
    pub grace_period: Duration,
}

/// A device plugin that is ready to run. Only one can exist for a state directory.
pub struct Plugin {
    settings: PluginSettings,
    allocator: Arc<Allocator>,
}

impl Plugin {
    /// Makes a plugin that offers the resources of `node`, and takes over the grants that an earlier run left.
    pub fn new(
        settings: PluginSettings,
        node: NodeResources,
        backend: Box<dyn GrantBackend>,
    ) -> anyhow::Result<Plugin> {
        let links =
            AllocationLinks::open(&settings.state_directory, settings.grace_period, backend)?;
        Ok(Plugin {
            settings,
            allocator: Allocator::new(node, links),
        })
    }

    /// Serves the kubelet, and never returns. Dropping the future stops the plugin and leaves every grant running.
    pub async fn run(self) {
        tokio::join!(self.poll_node(), self.poll_pods());
    }

    /// Polls the configuration and the devices, and keeps an endpoint running for each configured resource.
    async fn poll_node(&self) {
        let mut log = DedupLog::default();
        // Each sender feeds a resource's units to its endpoint, which stops when the sender is dropped.
        let mut senders = BTreeMap::<String, watch::Sender<_>>::new();
        loop {
            let (resources, lines) = self.allocator.blocking(Allocator::refresh).await;
            log.update(lines);
            senders.retain(|resource, _| resources.contains_key(resource));
            for (resource, units) in resources {
                let sender = senders.entry(resource).or_insert_with_key(|resource| {
                    let endpoint = ResourceEndpoint {
                        resource: resource.clone(),
                        allocator: Arc::clone(&self.allocator),
                        kubelet_directory: self.settings.kubelet_directory.clone(),
                        device_plugins_directory: self.settings.device_plugins_directory.clone(),
                        poll_interval: self.settings.poll_interval / 4,
                    };
                    let (sender, receiver) = watch::channel(units.clone());
                    tokio::spawn(endpoint.run(receiver));
                    sender
                });
                sender.send_replace(units);
            }
            tokio::time::sleep(self.settings.poll_interval).await;
        }
    }

    /// Polls the kubelet's list of containers, and releases the allocations that have left it.
    async fn poll_pods(&self) {
        let directory = &self.settings.kubelet_directory;
        let mut log = DedupLog::default();
        let mut last_start = pods::kubelet_start_time(directory);
        loop {
            tokio::time::sleep(self.settings.poll_interval).await;
            if !self.allocator.blocking(Allocator::has_allocations).await {
                continue;
            }
            let requested_at = Instant::now();
            let containers = pods::list_containers(directory).await;
            log.update(containers.as_ref().err().map(|error| {
                format!("grants stay until the kubelet lists its pods again: {error:#}")
            }));
            // A kubelet that is new, or did not answer last time, may not know all the running pods yet.
            let start = pods::kubelet_start_time(directory).filter(|_| containers.is_ok());
            let is_same_kubelet = std::mem::replace(&mut last_start, start) == start;
            let update = move |allocator: &Allocator| match containers {
                Ok(listed) if is_same_kubelet => allocator.release_unlisted(&listed, requested_at),
                _ => allocator.restart_grace_periods(),
            };
            self.allocator.blocking(update).await;
        }
    }
}
