//! What this node offers: the configuration in force, applied to the node's RDMA devices.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, ensure};
use proxycore::policy::Policy;
use worker::status::origin::Configured;

use crate::allocation::Allocation;
use crate::api;
use crate::backend::Entitlement;
use crate::config::{PluginConfig, ResourceConfig};
use crate::config_file::ConfigFile;
use crate::inventory::Inventory;
use crate::offer::Offer;

/// The plugin's configuration and the node's devices, as they were last read.
pub struct NodeResources {
    config: ConfigFile<PluginConfig>,
    /// The node's devices, as of their last scan.
    pub(crate) inventory: Inventory,
}

/// What the kubelet and the operator are told about one resource.
pub struct ResourceListing {
    /// The resource's full name, such as `rdma/hca`.
    pub resource: String,
    /// The units: the shares of the resource that the kubelet counts and hands out.
    pub units: Vec<api::Device>,
    /// One line for the operator.
    pub summary: String,
}

impl NodeResources {
    /// Reads the configuration and the devices, which come from the saved copy of sysfs at `sysfs_root` if one is
    /// given. Fails if the configuration is invalid, or if a resource uses the node's policy file and that is invalid.
    pub fn read(config_path: &Path, sysfs_root: Option<&Path>) -> anyhow::Result<NodeResources> {
        let config = ConfigFile::read(config_path, PluginConfig::parse)?;
        for resource in &config.current.resources {
            resource.effective_policy()?;
        }
        let mut inventory = Inventory::new(sysfs_root.map(Path::to_owned));
        inventory.scan()?;
        Ok(NodeResources { config, inventory })
    }

    /// Reads the configuration file again. If it is invalid, the previous configuration stays, with a warning.
    pub(crate) fn reload_config(&mut self) {
        self.config.reload();
    }

    /// Returns the policy that each resource gives now, by the resource's name.
    pub(crate) fn policies(&self) -> BTreeMap<String, Configured> {
        let policy = |resource: &ResourceConfig| match resource.effective_policy() {
            Ok(policy) => Configured::Policy(policy),
            Err(error) => Configured::Broken(format!("{error:#}")),
        };
        let resources = self.config.current.resources.iter();
        resources
            .map(|resource| (resource.name.clone(), policy(resource)))
            .collect()
    }

    /// Returns whether `resource` is in the configuration, and so is not another plugin's.
    pub(crate) fn has_resource(&self, resource: &str) -> bool {
        self.config.current.resource(resource).is_some()
    }

    /// Returns what each resource offers to a new pod.
    fn offers(&self) -> impl Iterator<Item = Offer<'_>> {
        let resources = self.config.current.resources.iter();
        resources.map(|resource| Offer::new(resource, &self.inventory, &BTreeSet::new()))
    }

    /// Returns what `resource` offers to a container that already has the `allocated` devices. Those stay selected even
    /// if their network interfaces have moved into its pod.
    pub(crate) fn offer(
        &self,
        resource: &str,
        allocated: &BTreeSet<String>,
    ) -> anyhow::Result<Offer<'_>> {
        let found = self.config.current.resource(resource);
        let found = found
            .with_context(|| format!("{resource} is no longer in the plugin's configuration"))?;
        Ok(Offer::new(found, &self.inventory, allocated))
    }

    /// Returns the listing of each resource.
    ///
    /// All of a resource's units are unhealthy if `check_node` rejects its policy. Otherwise the scheduler would keep
    /// sending pods here, and each would fail for good at `Allocate`.
    pub(crate) fn listings(
        &self,
        check_node: impl Fn(&Policy) -> anyhow::Result<()>,
    ) -> Vec<ResourceListing> {
        let listing = |offer: Offer<'_>| {
            let (resource, mut units) = (offer.resource.name.clone(), offer.units());
            let policy = offer.resource.effective_policy();
            let summary = match policy.and_then(|policy| check_node(&policy)) {
                Err(error) if !units.is_empty() => {
                    for unit in &mut units {
                        unit.health = api::UNHEALTHY.to_owned();
                    }
                    format!("{resource} is unhealthy: {error:#}")
                }
                _ => offer.summary(),
            };
            ResourceListing {
                resource,
                units,
                summary,
            }
        };
        self.offers().map(listing).collect()
    }

    /// Returns a line for each current problem of the configuration, the devices or the kernel's modules.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let file = self.config.path.display();
        let in_file = |warning| format!("{file}: {warning}");
        let mut warnings: Vec<_> = self.config.current.warnings.iter().map(in_file).collect();
        warnings.extend(self.config.reload_error.clone());
        warnings.extend(self.offers().flat_map(|offer| offer.device_problems()));
        for offer in self.offers() {
            warnings.extend(offer.gid_table_warnings());
        }
        warnings.extend(self.inventory.rdma_cm_warning());
        warnings
    }

    /// Returns the devices and the policy for a container that has the allocation `first` (its units of one resource),
    /// and perhaps `others`.
    ///
    /// A container has one `/sys` and one `/dev/infiniband`, so all its allocations make one grant (one set of devices,
    /// served by one process), and their policies must be equal. `allocated` has the devices of the grants that these
    /// allocations have had so far.
    pub(crate) fn entitlement(
        &self,
        first: &Allocation,
        others: &[Allocation],
        allocated: &BTreeSet<String>,
    ) -> anyhow::Result<Entitlement> {
        let offer = self.offer(&first.resource, allocated)?;
        let mut devices = offer.devices(&first.ids)?;
        let policy = offer.resource.effective_policy()?;
        for other in others {
            let offer = self.offer(&other.resource, allocated)?;
            ensure!(
                offer.resource.effective_policy()? == policy,
                "{} and {} have different policies, and a container runs under one; ask for them in separate containers",
                first.resource,
                other.resource
            );
            devices.extend(offer.devices(&other.ids)?);
        }
        Ok(Entitlement {
            devices,
            policy,
            resource: first.resource.clone(),
        })
    }
}
