//! Which grant serves which allocation.
//!
//! The kubelet stores the answer to `Allocate`, and gives it to the runtime at every start of the container,
//! even after a reboot. So the answer names no grant. Its paths lead through a link that is named after the
//! allocation, and the link is pointed at a new grant before each start. The links are all the state there is.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use proxycore::policy::Policy;

use crate::api::ContainerAllocateResponse;
use crate::node::Entitlement;
use crate::plugin::Settings;
use crate::pods::{Allocation, Container};
use crate::relay::Relay;

/// One of the plugin's grants.
pub struct Running {
    pub name: String,
    pub directory: PathBuf,
    pub log: PathBuf,
    pub container: Option<Container>,
    pub devices: Vec<String>,
}

/// Starts and ends grants. Tests on a machine without CUSE put a model here.
pub trait Grants: Send {
    /// Fails if no grant with this policy could start on this node.
    fn check_node(&self, policy: &Policy) -> anyhow::Result<()>;
    fn running(&self) -> anyhow::Result<Vec<Running>>;
    fn start(
        &mut self,
        name: String,
        container: Option<Container>,
        entitlement: Entitlement,
    ) -> anyhow::Result<Running>;
    /// Containers that run on the grant keep it until they exit.
    fn end(&mut self, name: &str) -> anyhow::Result<()>;
    /// What a runtime needs to use the grant under the allocation's name, and through its link.
    fn publish(
        &mut self,
        grant: &str,
        allocation: &str,
        link: &Path,
    ) -> anyhow::Result<ContainerAllocateResponse>;
    fn withdraw(&mut self, allocation: &str);
}

pub struct Ledger {
    grants: Box<dyn Grants>,
    directory: PathBuf,
    pod_logs: PathBuf,
    grace: Duration,
    /// By the allocation's name.
    links: BTreeMap<String, Link>,
    /// By the grant's name.
    relays: BTreeMap<String, Relay>,
    /// By the grant's name.
    devices: BTreeMap<String, Vec<String>>,
    _lock: File,
}

struct Link {
    grant: Option<String>,
    since: Instant,
    /// Whether the kubelet has listed it since then. It lists no init container, and just after its own start
    /// not all pods.
    was_listed: bool,
}

impl Link {
    fn to(grant: Option<String>) -> Link {
        Link {
            grant,
            since: Instant::now(),
            was_listed: false,
        }
    }
}

impl Ledger {
    pub fn open(settings: &Settings, grants: Box<dyn Grants>) -> anyhow::Result<Ledger> {
        let directory = settings.state_directory.clone();
        let lock = fs::create_dir_all(&directory).and_then(|()| File::open(&directory));
        let lock = lock
            .with_context(|| format!("cannot create {} (run it as root)", directory.display()))?;
        lock.try_lock().map_err(|_| {
            anyhow!("another rdmaproxy device plugin runs on this node; stop it first")
        })?;

        let running = grants.running()?;
        let mut links = BTreeMap::new();
        for entry in fs::read_dir(&directory)? {
            let entry = entry?;
            let target = fs::read_link(entry.path()).unwrap_or_default();
            let grant = running.iter().find(|grant| grant.directory == target);
            links.insert(
                entry.file_name().to_string_lossy().into_owned(),
                Link::to(grant.map(|grant| grant.name.clone())),
            );
        }
        let relay = |grant: &Running| (grant.name.clone(), Relay::from_end(grant));
        let mut ledger = Ledger {
            grants,
            directory,
            pod_logs: settings.pod_logs_directory.clone(),
            grace: settings.grace,
            links,
            relays: running.iter().map(relay).collect(),
            devices: running
                .into_iter()
                .map(|grant| (grant.name, grant.devices))
                .collect(),
            _lock: lock,
        };
        ledger.end_unlinked();
        Ok(ledger)
    }

    pub fn check_node(&self, policy: &Policy) -> anyhow::Result<()> {
        self.grants.check_node(policy)
    }

    /// The devices of the grants that are now behind these allocations.
    pub fn devices_of<'a>(
        &self,
        allocations: impl Iterator<Item = &'a Allocation>,
    ) -> BTreeSet<String> {
        let links = allocations.filter_map(|allocation| self.links.get(&allocation.name()));
        let grants = links.filter_map(|link| self.devices.get(link.grant.as_ref()?));
        grants.flatten().cloned().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    /// Puts a new grant behind a container's allocations, so that it inherits nothing from whoever had the units.
    pub fn renew(
        &mut self,
        allocation: &Allocation,
        others: &[Allocation],
        container: Option<Container>,
        entitlement: Entitlement,
    ) -> anyhow::Result<ContainerAllocateResponse> {
        let devices = Vec::from_iter(entitlement.devices.iter().map(String::as_str)).join(", ");
        let grant = self
            .grants
            .start(grant_name(container.as_ref()), container, entitlement)?;
        if let Some(container) = &grant.container {
            tracing::info!("{container} has {devices}, as the grant {}", grant.name);
        }
        self.relays
            .insert(grant.name.clone(), Relay::from_start(&grant));
        self.devices
            .insert(grant.name.clone(), grant.devices.clone());
        let linked = others
            .iter()
            .try_for_each(|other| self.link(other, &grant).map(drop));
        let answer = linked.and_then(|()| self.link(allocation, &grant));
        self.end_unlinked();
        answer
    }

    fn link(
        &mut self,
        allocation: &Allocation,
        grant: &Running,
    ) -> anyhow::Result<ContainerAllocateResponse> {
        let name = allocation.name();
        let path = self.directory.join(&name);
        self.links
            .insert(name.clone(), Link::to(Some(grant.name.clone())));
        remove_link(&path);
        std::os::unix::fs::symlink(&grant.directory, &path)
            .with_context(|| format!("cannot create {}", path.display()))?;
        self.grants.publish(&grant.name, &name, &path)
    }

    /// `held` is the kubelet's answer to a question that was put at `asked`.
    pub fn release_all_but(&mut self, held: &BTreeSet<String>, asked: Instant) {
        self.links.retain(|name, link| {
            if link.since >= asked {
                return true;
            }
            if held.contains(name) {
                link.was_listed = true;
                return true;
            }
            if !link.was_listed && link.since.elapsed() < self.grace {
                return true;
            }
            self.grants.withdraw(name);
            remove_link(&self.directory.join(name));
            false
        });
        self.end_unlinked();
    }

    /// For when the kubelet has gone, or is new.
    pub fn start_grace_again(&mut self) {
        self.links
            .values_mut()
            .for_each(|link| *link = Link::to(link.grant.take()));
    }

    pub fn relay_logs(&mut self) {
        self.relays
            .values_mut()
            .for_each(|relay| relay.copy(&self.pod_logs));
    }

    fn end_unlinked(&mut self) {
        self.relay_logs();
        let linked: BTreeSet<_> = self.links.values().flat_map(|link| &link.grant).collect();
        self.devices.retain(|grant, _| linked.contains(grant));
        self.relays.retain(|grant, _| {
            let stays = linked.contains(grant);
            if !stays && let Err(error) = self.grants.end(grant) {
                tracing::warn!("cannot end the grant {grant}: {error:#}");
            }
            stays
        });
    }
}

/// A runtime that found no link has made empty directories in its place, to mount from.
fn remove_link(path: &Path) {
    let _ = fs::remove_dir_all(path);
}

/// Says whose it is in `rdmaproxy status`, and is never used twice.
fn grant_name(container: Option<&Container>) -> String {
    let pod = container.map_or("admitted", |container| &container.pod);
    let pod: String = pod
        .chars()
        .filter(|c| c.is_ascii_alphanumeric() || *c == '-')
        .take(40)
        .collect();
    format!("pod-{pod}-{:08x}", RandomState::new().hash_one(0) as u32)
}
