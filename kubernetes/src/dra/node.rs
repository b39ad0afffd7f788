//! What this node publishes: the DRA driver's configuration, applied to the node's RDMA devices.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, ensure};
use itertools::Itertools;
use k8s_openapi::api::resource::v1::Device;
use proxycore::policy::{Isolation, Policy};

use super::config::DriverConfig;
use super::slots;
use crate::config_file::ConfigFile;
use crate::inventory::{Inventory, NicState};
use crate::standing_backend;

/// The driver's configuration and the node's devices, as they were last read.
pub struct NodeDevices {
    config: Option<ConfigFile<DriverConfig>>,
    inventory: Inventory,
    /// Whether the devices are those of a saved copy of sysfs, which says nothing of its machine's kernel.
    is_capture: bool,
}

impl NodeDevices {
    /// Reads the configuration, if there is one, and the devices. They come from the saved copy of sysfs at
    /// `sysfs_root` if one is given.
    pub fn read(config: Option<&Path>, sysfs_root: Option<&Path>) -> anyhow::Result<NodeDevices> {
        let config = config.map(|path| ConfigFile::read(path, DriverConfig::parse));
        let mut node = NodeDevices {
            config: config.transpose()?,
            inventory: Inventory::new(sysfs_root.map(Path::to_owned)),
            is_capture: sysfs_root.is_some(),
        };
        node.inventory.scan()?;
        Ok(node)
    }

    /// Reads the configuration and the devices again. Returns the slots to publish, and the lines for the operator's
    /// log.
    pub fn refresh(&mut self) -> (Vec<Device>, Vec<String>) {
        let mut lines = Vec::new();
        if let Some(file) = &mut self.config {
            file.reload();
            lines.extend(file.reload_error.clone());
        }
        let scanned = self.inventory.scan();
        lines.extend(scanned.err().map(|error| format!("{error:#}")));
        let default = DriverConfig::default();
        let config = self.config.as_ref().map_or(&default, |file| &file.current);

        let mut nics: Vec<_> = self.inventory.nics().collect();
        if !config.selectors.is_empty() {
            nics = config.selectors.select(&nics, &BTreeSet::new());
        }
        let problems = nics.iter().map(|nic| (&nic.name, nic.state.problem()));
        lines.extend(problems.filter_map(|(name, problem)| Some(format!("{name} {}", problem?))));
        nics.retain(|nic| nic.state != NicState::Lost);
        nics.sort_by_key(|nic| &nic.name);
        let mut node_problem = None;
        if nics.is_empty() {
            lines.push("this node has no RDMA device to publish".to_owned());
        } else {
            let names = nics.iter().map(|nic| &nic.name).join(", ");
            lines.push(format!("publishing {} slots each of {names}", config.slots));
            lines.extend(self.inventory.rdma_cm_warning());
            node_problem = self.check_node().err();
        }
        let is_node_healthy = node_problem.is_none();
        lines.extend(node_problem.map(|error| format!("no device is healthy: {error:#}")));

        // The scheduler takes the first slots that fit. In this order it spreads claims over the devices.
        let pairs = (0..config.slots).cartesian_product(&nics);
        let slots = pairs.map(|(number, nic)| {
            slots::describe(
                nic,
                number,
                is_node_healthy && nic.state == NicState::Active,
            )
        });
        (slots.collect(), lines)
    }

    /// Fails if no grant could start on this node, whatever its policy.
    fn check_node(&self) -> anyhow::Result<()> {
        let most_lenient = Policy {
            isolation: Isolation::BestEffort,
            ..Policy::default()
        };
        match self.is_capture {
            true => Ok(()),
            false => standing_backend::check_node(&most_lenient),
        }
    }

    /// Returns the names of the RDMA devices that `slots` belong to. Fails if one cannot be granted.
    ///
    /// The selectors are not applied again, since a network plugin may have moved a device's netdev into the pod.
    pub fn devices_of<'a>(
        &mut self,
        slots: impl Iterator<Item = &'a str>,
    ) -> anyhow::Result<BTreeSet<String>> {
        ensure!(
            !self.is_capture,
            "the driver publishes a capture's devices, which no pod can use; run it without --sysfs-root"
        );
        self.inventory.scan()?;
        let device_of = |slot| {
            let mut nics = self.inventory.nics();
            let nic = nics.find(|nic| slots::belongs_to(slot, &nic.name));
            let nic = nic.with_context(|| {
                format!("this node no longer has the device of {slot}; create the claim again")
            })?;
            let problem = nic.state.problem().unwrap_or_default();
            ensure!(nic.state.can_be_granted(), "{} {problem}", nic.name);
            Ok(nic.name.clone())
        };
        slots.map(device_of).collect()
    }
}
