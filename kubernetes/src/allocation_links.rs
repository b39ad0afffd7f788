//! Keeps track of which grant serves which allocation, and ends the grants that serve none.
//!
//! An allocation is the units (countable shares) of one resource that one container has; a grant is the worker process
//! and the mounts that give the container its devices. The kubelet stores the response to `Allocate`, and gives it to
//! the runtime at every start of the container, even after a reboot. So the response names no grant. Its paths lead
//! through a symbolic link that is named after the allocation, and before each start the link is pointed at a new
//! grant. A restarted plugin needs only these links and the list of grants to carry on.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use proxycore::policy::Policy;
use worker::status::origin::Configured;

use crate::allocation::{Allocation, ContainerName, name_part};
use crate::api::ContainerAllocateResponse;
use crate::backend::{Entitlement, GrantBackend, GrantInfo};
use crate::daemon::lock_directory;

/// The directory of links, and the grants behind them.
pub struct AllocationLinks {
    backend: Box<dyn GrantBackend>,
    directory: PathBuf,
    /// How long a link is kept although the kubelet has never listed its allocation.
    grace_period: Duration,
    /// The links, by the name of their allocation, which is also their file name.
    links: BTreeMap<String, AllocationLink>,
    /// The RDMA devices of each of the plugin's grants, by the grant's name.
    grants: BTreeMap<String, Vec<String>>,
    /// The directory, locked to keep a second plugin out.
    _lock: File,
}

/// What is known about one link.
struct AllocationLink {
    /// The name of the grant that the link points at, or `None` if an earlier run left it without one.
    grant: Option<String>,
    /// When the link's grace period began.
    since: Instant,
    /// Whether the kubelet has listed the allocation since then. Until it has, absence from its list proves nothing:
    /// it lists no init container, and just after its own start it does not list all pods.
    was_listed: bool,
}

impl AllocationLink {
    /// Makes the record of a link whose grace period begins now.
    fn new(grant: Option<String>) -> AllocationLink {
        AllocationLink {
            grant,
            since: Instant::now(),
            was_listed: false,
        }
    }
}

impl AllocationLinks {
    /// Creates and locks `directory`, takes over the links that an earlier run left there, and ends that run's grants
    /// that have no link.
    pub fn open(
        directory: &Path,
        grace_period: Duration,
        backend: Box<dyn GrantBackend>,
    ) -> anyhow::Result<AllocationLinks> {
        let lock = lock_directory(directory, "device plugin")?;
        let grants = backend.list()?;
        let mut links = BTreeMap::new();
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            let target = fs::read_link(entry.path()).unwrap_or_default();
            let grant = grants.iter().find(|grant| grant.directory == target);
            links.insert(
                entry.file_name().to_string_lossy().into_owned(),
                AllocationLink::new(grant.map(|grant| grant.name.clone())),
            );
        }
        let mut opened = AllocationLinks {
            backend,
            directory: directory.to_owned(),
            grace_period,
            links,
            grants: grants
                .into_iter()
                .map(|grant| (grant.name, grant.devices))
                .collect(),
            _lock: lock,
        };
        opened.end_unlinked_grants();
        Ok(opened)
    }

    /// Fails if no grant with this policy could start on this node.
    pub fn check_node(&self, policy: &Policy) -> anyhow::Result<()> {
        self.backend.check_node(policy)
    }

    /// Tells each grant what policy its resource has now. `policies` has them by the resource's name.
    pub fn report_policies(&mut self, policies: BTreeMap<String, Configured>) {
        self.backend.report_policies(policies);
    }

    /// Returns the RDMA devices of the grants that these allocations' links point at now.
    pub fn devices_of<'a>(
        &self,
        allocations: impl Iterator<Item = &'a Allocation>,
    ) -> BTreeSet<String> {
        let links = allocations.filter_map(|allocation| self.links.get(&allocation.name()));
        let devices = links.filter_map(|link| self.grants.get(link.grant.as_ref()?));
        devices.flatten().cloned().collect()
    }

    /// Returns whether there is no link, and so nothing to release.
    pub fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    /// Starts a grant, points the links of `allocation` and of the same container's `others` at it, and ends the
    /// grants that it replaces. Returns the kubelet's response for `allocation`.
    ///
    /// The grant is always a new one, so that a container inherits nothing from the last user of the same units.
    pub fn replace_grant(
        &mut self,
        allocation: &Allocation,
        others: &[Allocation],
        container: Option<&ContainerName>,
        entitlement: Entitlement,
    ) -> anyhow::Result<ContainerAllocateResponse> {
        let name = new_grant_name(container);
        let grant = self.backend.start(name, container, entitlement)?;
        if let Some(container) = container {
            let devices = grant.devices.join(", ");
            tracing::info!("{container} has {devices}, as the grant {}", grant.name);
        }
        self.grants
            .insert(grant.name.clone(), grant.devices.clone());
        let response = others
            .iter()
            .try_for_each(|other| self.link(other, &grant).map(drop))
            .and_then(|()| self.link(allocation, &grant));
        self.end_unlinked_grants();
        response
    }

    /// Points an allocation's link at `grant`, and returns the kubelet's response for that allocation.
    fn link(
        &mut self,
        allocation: &Allocation,
        grant: &GrantInfo,
    ) -> anyhow::Result<ContainerAllocateResponse> {
        let name = allocation.name();
        let path = self.directory.join(&name);
        self.links
            .insert(name.clone(), AllocationLink::new(Some(grant.name.clone())));
        remove_link(&path);
        std::os::unix::fs::symlink(&grant.directory, &path)
            .with_context(|| format!("cannot create {}", path.display()))?;
        self.backend.publish(&grant.name, &name, &path)
    }

    /// Removes the links whose allocations the kubelet no longer lists, and ends their grants.
    ///
    /// `listed` has the names of the allocations in a list that was requested at `requested_at`. A link that is newer
    /// than that stays, and so does one that has never been listed and is still in its grace period.
    pub fn release_unlisted(&mut self, listed: &BTreeSet<String>, requested_at: Instant) {
        self.links.retain(|name, link| {
            if link.since >= requested_at {
                return true;
            }
            let is_listed = listed.contains(name);
            link.was_listed |= is_listed;
            if is_listed || (!link.was_listed && link.since.elapsed() < self.grace_period) {
                return true;
            }
            self.backend.withdraw(name);
            remove_link(&self.directory.join(name));
            false
        });
        self.end_unlinked_grants();
    }

    /// Starts every link's grace period again. Call it when the kubelet is down or has been restarted, since a new
    /// kubelet's first lists lack pods that still run.
    pub fn restart_grace_periods(&mut self) {
        for link in self.links.values_mut() {
            *link = AllocationLink::new(link.grant.take());
        }
    }

    /// Ends the grants that no link points at. A failure is logged, and not retried until the plugin's next start.
    fn end_unlinked_grants(&mut self) {
        let linked: BTreeSet<_> = self.links.values().flat_map(|link| &link.grant).collect();
        self.grants.retain(|grant, _| {
            let is_linked = linked.contains(grant);
            if !is_linked && let Err(error) = self.backend.end(grant) {
                tracing::warn!("cannot end the grant {grant}: {error:#}");
            }
            is_linked
        });
    }
}

/// Removes a link, or the directories in its place: a runtime that finds no link creates empty ones to mount from. A
/// failure is ignored.
fn remove_link(path: &Path) {
    let _ = fs::remove_dir_all(path);
}

/// Returns `pod-POD-RANDOM`. The pod's name tells whose grant it is in `rdmaproxy status`, and the 32 random bits keep
/// a name from being used twice. At `Allocate` the pod is unknown, and `admitted` takes its place.
fn new_grant_name(container: Option<&ContainerName>) -> String {
    let pod = name_part(container.map_or("admitted", |container| &container.pod));
    format!("pod-{pod}-{:08x}", RandomState::new().hash_one(0) >> 32)
}
