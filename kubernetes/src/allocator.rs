//! The state that the kubelet's calls and the plugin's loops share, and the operations on it.
//!
//! The allocator turns an allocation (the units of one resource that one container has) into a grant (the units' RDMA
//! devices, served to that container by a worker process). Units are what the kubelet counts and hands out. Its methods
//! read sysfs, start workers, or wait for a lock that is held meanwhile, so async code calls them through
//! [`Allocator::blocking`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use crate::allocation::Allocation;
use crate::allocation_links::AllocationLinks;
use crate::node::NodeResources;
use crate::pods::ListedContainer;
use crate::{api, daemon, preference};

/// What the node offers, and what has been granted. Code that takes both locks takes `node` first.
pub struct Allocator {
    node: Mutex<NodeResources>,
    links: Mutex<AllocationLinks>,
}

impl Allocator {
    /// Makes an allocator that offers the resources of `node`, and records its grants in `links`.
    pub fn new(node: NodeResources, links: AllocationLinks) -> Arc<Allocator> {
        Arc::new(Allocator {
            node: Mutex::new(node),
            links: Mutex::new(links),
        })
    }

    /// Runs `work` on a thread that may block, and returns its result. A panic in `work` continues in the caller.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Allocator) -> T + Send + 'static,
    ) -> T {
        let allocator = Arc::clone(self);
        daemon::blocking(move || work(&allocator)).await
    }

    /// Reads the configuration and the devices again. Returns the units of each resource by its name, and the lines
    /// for the operator's log.
    pub fn refresh(&self) -> (BTreeMap<String, Vec<api::Device>>, Vec<String>) {
        let mut node = self.node.lock();
        node.reload_config();
        let scanned = node.inventory.scan();
        let mut lines = Vec::from_iter(scanned.err().map(|error| format!("{error:#}")));
        let mut units = BTreeMap::new();
        for listing in node.listings(|policy| self.links.lock().check_node(policy)) {
            lines.push(listing.summary);
            units.insert(listing.resource, listing.units);
        }
        lines.extend(node.warnings());
        self.links.lock().report_policies(node.policies());
        (units, lines)
    }

    /// Chooses the best units of `resource` for each container of the request.
    pub fn prefer(
        &self,
        resource: &str,
        request: &api::PreferredAllocationRequest,
    ) -> anyhow::Result<api::PreferredAllocationResponse> {
        let node = self.node.lock();
        let offer = node.offer(resource, &BTreeSet::new())?;
        let choose = |container| api::ContainerPreferredAllocationResponse {
            device_ids: preference::choose(&offer, container),
        };
        Ok(api::PreferredAllocationResponse {
            container_responses: request.container_requests.iter().map(choose).collect(),
        })
    }

    /// Starts a new grant for `allocation`, and returns what the runtime must add to its container. A failure is
    /// logged as well as returned.
    ///
    /// `container` is the allocation's container, if the kubelet lists it. The grant then covers that container's
    /// other resources of ours too.
    pub fn grant(
        &self,
        allocation: &Allocation,
        container: Option<ListedContainer>,
    ) -> anyhow::Result<api::ContainerAllocateResponse> {
        let (name, mut others) = container.map_or((None, Vec::new()), |container| {
            (Some(container.name), container.allocations)
        });
        let mut node = self.node.lock();
        others.retain(|other| other != allocation && node.has_resource(&other.resource));
        // The devices that the container has already stay selected, even if their netdevs have moved into its pod. With
        // no container, as at `Allocate`, the units' current grant may be an earlier pod's, so none counts.
        let allocated = match name {
            Some(_) => (self.links.lock()).devices_of(others.iter().chain([allocation])),
            None => BTreeSet::new(),
        };
        let scanned = node.inventory.scan();
        let entitlement = scanned.and_then(|()| node.entitlement(allocation, &others, &allocated));
        drop(node);
        let response = entitlement.and_then(|entitlement| {
            let mut links = self.links.lock();
            links.replace_grant(allocation, &others, name.as_ref(), entitlement)
        });
        response
            .inspect_err(|error| tracing::warn!("cannot grant {}: {error:#}", allocation.resource))
    }

    /// Returns whether any allocation is on record, and may have to be released.
    pub fn has_allocations(&self) -> bool {
        !self.links.lock().is_empty()
    }

    /// Releases the allocations that none of `containers` has, and ends their grants. `containers` is the kubelet's
    /// list, which was requested at `requested_at`.
    pub fn release_unlisted(&self, containers: &[ListedContainer], requested_at: Instant) {
        let allocations = containers.iter().flat_map(|each| &each.allocations);
        let listed = allocations.map(Allocation::name).collect();
        self.links.lock().release_unlisted(&listed, requested_at);
    }

    /// Gives every allocation a new grace period, in which it is kept although the kubelet has not listed it. The
    /// period ends early once the kubelet lists the allocation.
    pub fn restart_grace_periods(&self) {
        self.links.lock().restart_grace_periods();
    }
}
