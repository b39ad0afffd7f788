//! Maps between a resource's units, which the kubelet counts and hands out, and the RDMA devices that they stand for.
//!
//! A shared resource has the units `0`, `1` and so on, and each stands for all its devices. A `perDevice` resource has
//! the units `DEVICE/0`, `DEVICE/1` and so on for each device, and each stands for that device alone.

use std::collections::BTreeSet;

use anyhow::{bail, ensure};
use itertools::Itertools;

use crate::api;
use crate::config::ResourceConfig;
use crate::inventory::{GID_SLOTS_PER_ADDRESS, Inventory, Nic, NicState};

/// Returns the name of the device in the id of a `perDevice` unit, or `None` for the id of a shared unit.
pub fn device_of_unit(id: &str) -> Option<&str> {
    id.split_once('/').map(|(device, _)| device)
}

/// One resource, and the devices that it selects now.
pub struct Offer<'a> {
    /// The resource's entry in the configuration.
    pub resource: &'a ResourceConfig,
    /// The selected devices, unhealthy and lost ones too.
    pub nics: Vec<&'a Nic>,
}

impl<'a> Offer<'a> {
    /// Applies the resource's selectors to the inventory. `allocated` has the devices that a starting container already
    /// has, which stay selected even if their network interfaces (netdevs) have moved into its pod.
    pub fn new(
        resource: &'a ResourceConfig,
        inventory: &'a Inventory,
        allocated: &BTreeSet<String>,
    ) -> Self {
        let all: Vec<_> = inventory.nics().collect();
        Offer {
            resource,
            nics: resource.selectors.select(&all, allocated),
        }
    }

    /// Returns the devices that the units stand for. A shared unit leaves out those that the proxy cannot serve, unless
    /// that is all of them.
    fn members(&self) -> Vec<&'a Nic> {
        let mut nics = self.nics.clone();
        if !self.resource.per_device && nics.iter().any(|nic| nic.state.can_be_granted()) {
            nics.retain(|nic| nic.state.can_be_granted());
        }
        nics
    }

    /// Returns the list of units for the kubelet.
    ///
    /// Shared units have the same ids as under k8s-rdma-shared-dev-plugin, so that after a change of plugin the kubelet
    /// still counts the pods that have them.
    pub fn units(&self) -> Vec<api::Device> {
        let numbers = 0..self.resource.units;
        if self.resource.per_device {
            let pairs = self.nics.iter().cartesian_product(numbers);
            let unit =
                |(nic, number): (&&Nic, u32)| self.unit(format!("{}/{number}", nic.name), &[nic]);
            pairs.map(unit).collect()
        } else if self.nics.is_empty() {
            Vec::new()
        } else {
            let members = self.members();
            let unit = |number: u32| self.unit(number.to_string(), &members);
            numbers.map(unit).collect()
        }
    }

    /// Describes the unit `id`, which stands for `nics`. It is healthy if any of them is.
    fn unit(&self, id: String, nics: &[&Nic]) -> api::Device {
        let health = match nics.iter().any(|nic| nic.state == NicState::Active) {
            true => api::HEALTHY,
            false => api::UNHEALTHY,
        };
        let ids = nics.iter().filter_map(|nic| nic.numa_node).sorted().dedup();
        let nodes: Vec<_> = ids.map(|id| api::NumaNode { id: id.into() }).collect();
        api::Device {
            id,
            health: health.to_owned(),
            topology: (self.resource.numa_hints && !nodes.is_empty())
                .then_some(api::TopologyInfo { nodes }),
        }
    }

    /// Returns the names of the devices for a container that has the units `ids`. Fails if they cannot be granted.
    pub fn devices(&self, ids: &BTreeSet<String>) -> anyhow::Result<BTreeSet<String>> {
        let resource = &self.resource.name;
        ensure!(!ids.is_empty(), "no unit of {resource} was asked for");
        ensure!(
            ids.iter()
                .all(|id| device_of_unit(id).is_some() == self.resource.per_device),
            "perDevice of {resource} has changed since this pod was admitted; create the pod again"
        );
        if self.resource.per_device {
            return ids.iter().map(|id| self.device(id)).collect();
        }
        let usable = self.nics.iter().filter(|nic| nic.state.can_be_granted());
        let devices: BTreeSet<_> = usable.map(|nic| nic.name.clone()).collect();
        ensure!(!devices.is_empty(), "{}", self.device_problems().join("; "));
        Ok(devices)
    }

    /// Returns the name of the device of the `perDevice` unit `id`. Fails if it cannot be granted.
    fn device(&self, id: &str) -> anyhow::Result<String> {
        let name = device_of_unit(id);
        match self.nics.iter().find(|nic| name == Some(&nic.name)) {
            Some(nic) if nic.state.can_be_granted() => Ok(nic.name.clone()),
            Some(nic) => bail!("{}", self.problem(nic).unwrap_or_default()),
            None => bail!(
                "{} no longer has the device of unit {id:?}; create the pod again",
                self.resource.name
            ),
        }
    }

    /// Returns a line for each unhealthy device, or one that says that no device is selected.
    pub fn device_problems(&self) -> Vec<String> {
        if self.nics.is_empty() {
            return vec![format!(
                "{}: no device of this node matches its selectors",
                self.resource.name
            )];
        }
        self.nics
            .iter()
            .filter_map(|nic| self.problem(nic))
            .collect()
    }

    /// Returns the line that says why `nic` is unhealthy, if it is.
    fn problem(&self, nic: &Nic) -> Option<String> {
        let problem = nic.state.problem()?;
        Some(format!("{}: {} {problem}", self.resource.name, nic.name))
    }

    /// Returns a warning for each RoCE device whose GID table, its list of addresses, could fill up before the units
    /// are all taken.
    pub fn gid_table_warnings(&self) -> impl Iterator<Item = String> {
        self.nics.iter().filter_map(|nic| {
            // A pod's netdev has two addresses: its own, and a link-local one.
            let pods = nic.gid_slots? / (2 * GID_SLOTS_PER_ADDRESS);
            let ResourceConfig { name, units, .. } = self.resource;
            (*units > pods.max(1)).then(|| {
                format!(
                    "{name}: the GID table of {} may hold the addresses of only {pods} pods, not {units}; \
                    lower rdmaHcaMax, unless the pods use the host's network",
                    nic.name
                )
            })
        })
    }

    /// Returns the operator's line about the resource: how many units are healthy, and which devices they stand for.
    pub fn summary(&self) -> String {
        let units = self.units();
        let is_healthy = |unit: &&api::Device| unit.health == api::HEALTHY;
        let (healthy, all) = (units.iter().filter(is_healthy).count(), units.len());
        let describe = |nic: &&Nic| match nic.numa_node {
            Some(node) => format!("{} (NUMA node {node})", nic.name),
            None => nic.name.clone(),
        };
        let names = self.members().iter().map(describe).join(", ");
        let devices = match (names.is_empty(), self.resource.per_device) {
            (true, _) => String::new(),
            (false, true) => format!(", each one of {names}"),
            (false, false) => format!(", each all of {names}"),
        };
        let resource = &self.resource.name;
        format!("{resource}: {healthy} of {all} units healthy{devices}")
    }
}
