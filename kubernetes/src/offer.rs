//! The units of a resource, and the devices that they stand for.

use std::collections::BTreeSet;

use anyhow::{bail, ensure};

use crate::api;
use crate::config::Resource;
use crate::inventory::{Inventory, Nic, SLOTS_PER_ADDRESS, State};

pub struct Offer<'a> {
    pub resource: &'a Resource,
    pub nics: Vec<&'a Nic>,
}

impl<'a> Offer<'a> {
    /// `allocated` is as in [`super::selectors::Selectors::select`].
    pub fn new(
        resource: &'a Resource,
        inventory: &'a Inventory,
        allocated: &BTreeSet<String>,
    ) -> Self {
        let all: Vec<_> = inventory.nics().collect();
        Offer {
            resource,
            nics: resource.selectors.select(&all, allocated),
        }
    }

    /// The devices that the units stand for. A shared unit does without those that cannot be granted.
    fn members(&self) -> Vec<&'a Nic> {
        let mut nics = self.nics.clone();
        if !self.resource.per_device && nics.iter().any(|nic| nic.state.can_be_granted()) {
            nics.retain(|nic| nic.state.can_be_granted());
        }
        nics
    }

    /// Shared units have the other plugin's ids, so that the kubelet goes on counting pods that it gave them to.
    pub fn units(&self) -> Vec<api::Device> {
        let numbers = 0..self.resource.units;
        if self.resource.per_device {
            let units_of = |nic: &'a Nic| {
                numbers
                    .clone()
                    .map(move |n| self.unit(format!("{}/{n}", nic.name), &[nic]))
            };
            self.nics.iter().copied().flat_map(units_of).collect()
        } else if self.nics.is_empty() {
            Vec::new()
        } else {
            let members = self.members();
            numbers
                .map(|number| self.unit(number.to_string(), &members))
                .collect()
        }
    }

    fn unit(&self, id: String, nics: &[&Nic]) -> api::Device {
        let is_healthy = nics.iter().any(|nic| nic.state == State::Active);
        let nodes: BTreeSet<_> = nics.iter().filter_map(|nic| nic.numa_node).collect();
        let nodes: Vec<_> = nodes
            .into_iter()
            .map(|id| api::NumaNode { id: id.into() })
            .collect();
        api::Device {
            id,
            health: if is_healthy {
                api::HEALTHY
            } else {
                api::UNHEALTHY
            }
            .to_owned(),
            topology: (self.resource.numa_hints && !nodes.is_empty())
                .then_some(api::TopologyInfo { nodes }),
        }
    }

    /// The device of a unit that is one device.
    pub fn nic_of(&self, id: &str) -> Option<&'a Nic> {
        let (name, _) = id.split_once('/')?;
        self.nics.iter().copied().find(|nic| nic.name == name)
    }

    /// The devices for a container that holds these units.
    pub fn devices(&self, ids: &BTreeSet<String>) -> anyhow::Result<BTreeSet<String>> {
        let resource = &self.resource.name;
        ensure!(!ids.is_empty(), "no unit of {resource} was asked for");
        ensure!(
            ids.iter()
                .all(|id| id.contains('/') == self.resource.per_device),
            "perDevice of {resource} has changed since this pod was admitted; create the pod again"
        );
        if self.resource.per_device {
            return ids.iter().map(|id| self.device(id)).collect();
        }
        let usable = self.nics.iter().filter(|nic| nic.state.can_be_granted());
        let devices: BTreeSet<_> = usable.map(|nic| nic.name.clone()).collect();
        ensure!(!devices.is_empty(), "{}", self.complaints().join("; "));
        Ok(devices)
    }

    fn device(&self, id: &str) -> anyhow::Result<String> {
        match self.nic_of(id) {
            Some(nic) if nic.state.can_be_granted() => Ok(nic.name.clone()),
            Some(nic) => bail!("{}", self.complaint(nic).unwrap_or_default()),
            None => bail!(
                "{} no longer has the device of unit {id:?}; create the pod again",
                self.resource.name
            ),
        }
    }

    pub fn complaints(&self) -> Vec<String> {
        if self.nics.is_empty() {
            return vec![format!(
                "{}: no device of this node matches its selectors",
                self.resource.name
            )];
        }
        self.nics
            .iter()
            .filter_map(|nic| self.complaint(nic))
            .collect()
    }

    fn complaint(&self, nic: &Nic) -> Option<String> {
        Some(format!(
            "{}: {} {}",
            self.resource.name,
            nic.name,
            nic.state.complaint()?
        ))
    }

    /// A warning for each RoCE device whose GID table could fill up before the units are all taken.
    pub fn overcommitments(&self) -> impl Iterator<Item = String> {
        self.nics.iter().filter_map(|nic| {
            // A pod's netdev has its address, and a link-local one.
            let pods = nic.gid_slots? / (2 * SLOTS_PER_ADDRESS);
            let Resource { name, units, .. } = self.resource;
            (*units > pods.max(1)).then(|| {
                format!(
                    "{name}: the GID table of {} may hold the addresses of only {pods} pods, not {units}; \
                    lower rdmaHcaMax, unless the pods use the host's network",
                    nic.name
                )
            })
        })
    }

    /// One line for the operator.
    pub fn summary(&self) -> String {
        let units = self.units();
        let healthy = units
            .iter()
            .filter(|unit| unit.health == api::HEALTHY)
            .count();
        let describe = |nic: &&Nic| match nic.numa_node {
            Some(node) => format!("{} (NUMA node {node})", nic.name),
            None => nic.name.clone(),
        };
        let names: Vec<_> = self.members().iter().map(describe).collect();
        let devices = match (names.is_empty(), self.resource.per_device) {
            (true, _) => String::new(),
            (false, true) => format!(", each one of {}", names.join(", ")),
            (false, false) => format!(", each all of {}", names.join(", ")),
        };
        format!(
            "{}: {healthy} of {} units healthy{devices}",
            self.resource.name,
            units.len()
        )
    }
}
