//! The configuration in force and the node's devices, both kept up to date.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use proxycore::policy::Policy;

use crate::api;
use crate::config::Config;
use crate::inventory::Inventory;
use crate::offer::Offer;
use crate::pods::Allocation;

pub struct Node {
    config_path: PathBuf,
    config: Config,
    /// Why the file is not the configuration in force.
    rejection: Option<String>,
    inventory: Inventory,
}

/// What a container is to get.
pub struct Entitlement {
    pub devices: BTreeSet<String>,
    pub policy: Policy,
}

/// What the kubelet and the operator are told about a resource.
pub struct Listing {
    pub resource: String,
    pub units: Vec<api::Device>,
    pub summary: String,
}

fn load(path: &Path) -> anyhow::Result<Config> {
    Config::parse(&common::text::read(path)?).with_context(|| path.display().to_string())
}

impl Node {
    pub fn read(config_path: &Path, sysfs_root: Option<&Path>) -> anyhow::Result<Node> {
        let config = load(config_path)?;
        config
            .resources
            .iter()
            .try_for_each(|resource| resource.policy_in_force().map(drop))?;
        let mut inventory = Inventory::new(sysfs_root.map(Path::to_owned));
        inventory.scan()?;
        Ok(Node {
            config_path: config_path.to_owned(),
            config,
            rejection: None,
            inventory,
        })
    }

    /// The file is read, not watched: the kubelet updates a ConfigMap by swapping a link above it.
    pub fn reload(&mut self) {
        self.rejection = match load(&self.config_path) {
            Ok(config) => {
                if config != self.config {
                    tracing::info!("{} has been reloaded", self.config_path.display());
                }
                self.config = config;
                None
            }
            Err(error) => Some(format!("keeping the previous configuration: {error:#}")),
        };
    }

    pub fn scan(&mut self) -> anyhow::Result<()> {
        self.inventory.scan()
    }

    fn offers(&self) -> impl Iterator<Item = Offer<'_>> {
        self.config
            .resources
            .iter()
            .map(|resource| Offer::new(resource, &self.inventory, &BTreeSet::new()))
    }

    pub fn offer(&self, resource: &str) -> anyhow::Result<Offer<'_>> {
        self.offer_to(resource, &BTreeSet::new())
    }

    fn offer_to(&self, resource: &str, allocated: &BTreeSet<String>) -> anyhow::Result<Offer<'_>> {
        let found = self.config.resource(resource);
        let found = found
            .with_context(|| format!("{resource} is no longer in the plugin's configuration"))?;
        Ok(Offer::new(found, &self.inventory, allocated))
    }

    /// The units of each resource, and a line for the operator. All are unhealthy if `check_node` refuses the
    /// resource's policy: a pod whose `Allocate` fails is lost, and its successor would be sent here again.
    pub fn listings(&self, check_node: impl Fn(&Policy) -> anyhow::Result<()>) -> Vec<Listing> {
        let listing = |offer: Offer<'_>| {
            let (resource, mut units) = (offer.resource.name.clone(), offer.units());
            let policy = offer.resource.policy_in_force();
            let summary = match policy.and_then(|policy| check_node(&policy)) {
                Err(error) if !units.is_empty() => {
                    units
                        .iter_mut()
                        .for_each(|unit| unit.health = api::UNHEALTHY.to_owned());
                    format!("{resource} is unhealthy: {error:#}")
                }
                _ => offer.summary(),
            };
            Listing {
                resource,
                units,
                summary,
            }
        };
        self.offers().map(listing).collect()
    }

    pub fn warnings(&self) -> Vec<String> {
        let file = self.config_path.display();
        let mut warnings: Vec<_> = self
            .config
            .warnings
            .iter()
            .map(|warning| format!("{file}: {warning}"))
            .collect();
        warnings.extend(self.rejection.clone());
        warnings.extend(self.offers().flat_map(|offer| offer.complaints()));
        for offer in self.offers() {
            warnings.extend(offer.overcommitments());
        }
        if self.inventory.nics().next().is_some() && !self.inventory.has_rdma_cm() {
            warnings.push("rdma_ucm is not loaded, so new pods get verbs but no rdma_cm; run `modprobe rdma_ucm`".to_owned());
        }
        warnings
    }

    /// A container has one `/sys` and one `/dev/infiniband`, so all its allocations make one grant.
    /// `allocated` has the devices of the grants that they have had so far.
    pub fn entitlement(
        &self,
        first: &Allocation,
        others: &[Allocation],
        allocated: &BTreeSet<String>,
    ) -> anyhow::Result<Entitlement> {
        let offer = self.offer_to(&first.resource, allocated)?;
        let mut devices = offer.devices(&first.ids)?;
        let policy = offer.resource.policy_in_force()?;
        for other in others {
            let offer = self.offer_to(&other.resource, allocated)?;
            ensure!(
                offer.resource.policy_in_force()? == policy,
                "{} and {} have different policies, and a container runs under one; ask for them in separate containers",
                first.resource,
                other.resource
            );
            devices.extend(offer.devices(&other.ids)?);
        }
        Ok(Entitlement { devices, policy })
    }
}
