//! What the kubelet's calls do, and the loops that follow the node and its pods.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::ledger::{Grants, Ledger};
use crate::node::Node;
use crate::notices::Notices;
use crate::pods::{self, Allocation};
use crate::{api, endpoint, preference};

pub struct Settings {
    /// The kubelet's `--root-dir`.
    pub kubelet_directory: PathBuf,
    pub pod_logs_directory: PathBuf,
    /// For the allocations' links.
    pub state_directory: PathBuf,
    /// How often the configuration, the devices and the pods are read.
    pub period: Duration,
    /// How long an allocation stays that the kubelet has not yet listed.
    pub grace: Duration,
}

pub struct Plugin {
    pub(super) settings: Settings,
    node: Mutex<Node>,
    ledger: Mutex<Ledger>,
}

impl Plugin {
    /// Takes over the grants that an earlier run left.
    pub fn new(
        settings: Settings,
        node: Node,
        grants: Box<dyn Grants>,
    ) -> anyhow::Result<Arc<Plugin>> {
        let ledger = Ledger::open(&settings, grants)?;
        Ok(Arc::new(Plugin {
            settings,
            node: Mutex::new(node),
            ledger: Mutex::new(ledger),
        }))
    }

    /// Never returns. Dropping it leaves every grant as it is.
    pub async fn run(self: Arc<Self>) {
        tokio::join!(self.follow_node(), self.follow_pods());
    }

    /// For whatever reads sysfs, starts workers, or takes a lock that is held meanwhile.
    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Plugin) -> T + Send + 'static,
    ) -> T {
        let plugin = Arc::clone(self);
        let done = tokio::task::spawn_blocking(move || work(&plugin)).await;
        done.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }

    async fn follow_node(self: &Arc<Self>) {
        let mut notices = Notices::default();
        let mut endpoints = BTreeMap::<String, watch::Sender<_>>::new();
        loop {
            let (offered, lines) = self.blocking(Plugin::refresh).await;
            notices.update(lines);
            endpoints.retain(|resource, _| offered.contains_key(resource));
            for (resource, units) in offered {
                let endpoint = endpoints.entry(resource).or_insert_with_key(|resource| {
                    let (sender, receiver) = watch::channel(units.clone());
                    tokio::spawn(endpoint::maintain(
                        Arc::clone(self),
                        resource.clone(),
                        receiver,
                    ));
                    sender
                });
                endpoint.send_replace(units);
            }
            tokio::time::sleep(self.settings.period).await;
        }
    }

    /// The units of each resource, and what the operator should know.
    fn refresh(&self) -> (BTreeMap<String, Vec<api::Device>>, Vec<String>) {
        let mut node = self.node.lock();
        node.reload();
        let mut lines = Vec::from_iter(node.scan().err().map(|error| format!("{error:#}")));
        let mut offered = BTreeMap::new();
        for listing in node.listings(|policy| self.ledger.lock().check_node(policy)) {
            lines.push(listing.summary);
            offered.insert(listing.resource, listing.units);
        }
        lines.extend(node.warnings());
        (offered, lines)
    }

    async fn follow_pods(self: &Arc<Self>) {
        let mut notices = Notices::default();
        let mut last_kubelet = pods::kubelet_start(&self.settings.kubelet_directory);
        loop {
            tokio::time::sleep(self.settings.period).await;
            let has_allocations = |plugin: &Plugin| {
                let mut ledger = plugin.ledger.lock();
                ledger.relay_logs();
                !ledger.is_empty()
            };
            if !self.blocking(has_allocations).await {
                continue;
            }
            let asked = Instant::now();
            let holders = pods::holders(&self.settings.kubelet_directory).await;
            notices.update(holders.as_ref().err().map(|error| {
                format!("grants stay until the kubelet lists its pods again: {error:#}")
            }));
            let kubelet =
                pods::kubelet_start(&self.settings.kubelet_directory).filter(|_| holders.is_ok());
            let is_same_kubelet = std::mem::replace(&mut last_kubelet, kubelet) == kubelet;
            self.blocking(move |plugin| match holders {
                Ok(holders) if is_same_kubelet => {
                    let held = holders.iter().flat_map(|holder| &holder.allocations);
                    let held: BTreeSet<_> = held.map(Allocation::name).collect();
                    plugin.ledger.lock().release_all_but(&held, asked);
                }
                _ => plugin.ledger.lock().start_grace_again(),
            })
            .await;
        }
    }

    pub(super) async fn prefer(
        self: &Arc<Self>,
        resource: String,
        request: api::PreferredAllocationRequest,
    ) -> anyhow::Result<api::IdsByContainer> {
        self.blocking(move |plugin| {
            let node = plugin.node.lock();
            let offer = node.offer(&resource)?;
            let choose = |container| api::DeviceIds {
                ids: preference::choose(&offer, container),
            };
            Ok(api::IdsByContainer {
                containers: request.containers.iter().map(choose).collect(),
            })
        })
        .await
    }

    pub(super) async fn allocate(
        self: &Arc<Self>,
        allocations: Vec<Allocation>,
    ) -> anyhow::Result<api::AllocateResponse> {
        self.blocking(move |plugin| {
            let containers = allocations
                .iter()
                .map(|allocation| plugin.grant(allocation, None));
            Ok(api::AllocateResponse {
                containers: containers.collect::<anyhow::Result<_>>()?,
            })
        })
        .await
    }

    /// Comes before every start of a container, also after a reboot, when `Allocate` does not. Only now can we
    /// learn the container's name and its other resources.
    pub(super) async fn prepare_start(
        self: &Arc<Self>,
        allocation: Allocation,
    ) -> anyhow::Result<()> {
        let holders = pods::holders(&self.settings.kubelet_directory).await?;
        let holder = holders
            .into_iter()
            .find(|holder| holder.allocations.contains(&allocation));
        self.blocking(move |plugin| plugin.grant(&allocation, holder).map(drop))
            .await
    }

    fn grant(
        &self,
        allocation: &Allocation,
        holder: Option<pods::Holder>,
    ) -> anyhow::Result<api::ContainerAllocateResponse> {
        let (container, mut others) = holder.map_or((None, Vec::new()), |holder| {
            (Some(holder.container), holder.allocations)
        });
        let mut node = self.node.lock();
        others.retain(|other| other != allocation && node.offer(&other.resource).is_ok());
        // At `Allocate` there is no container yet, and the units' last grant was another pod's.
        let allocated = match container {
            Some(_) => self
                .ledger
                .lock()
                .devices_of(others.iter().chain([allocation])),
            None => BTreeSet::new(),
        };
        let entitlement = node
            .scan()
            .and_then(|()| node.entitlement(allocation, &others, &allocated));
        drop(node);
        let answer = entitlement.and_then(|entitlement| {
            self.ledger
                .lock()
                .renew(allocation, &others, container, entitlement)
        });
        answer
            .inspect_err(|error| tracing::warn!("cannot grant {}: {error:#}", allocation.resource))
    }
}
