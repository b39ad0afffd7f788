//! A grant backend that starts no worker, and only records the grants that the plugin asks for.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kubernetes::{ContainerName, Entitlement, GrantBackend, GrantInfo, api};
use parking_lot::Mutex;
use proxycore::policy::{Isolation, Policy};
use worker::status::origin::Configured;

/// A grant that has been started and not ended.
#[derive(Clone, Debug, PartialEq)]
pub struct FakeGrant {
    pub name: String,
    /// The container that it was started for, if the plugin knew that.
    pub container: Option<ContainerName>,
    /// The names of its RDMA devices, joined by commas.
    pub devices: String,
    pub policy: Policy,
}

/// The state of the node, which survives a restart of the plugin.
#[derive(Default)]
pub struct FakeHost {
    pub grants: Vec<FakeGrant>,
    /// Whether the host leaves a condition of isolation unmet, and so can serve only a best-effort policy.
    pub cannot_isolate: bool,
}

/// The backend of one run of the plugin.
pub struct FakeGrants {
    pub host: Arc<Mutex<FakeHost>>,
    /// Where the grants' directories would be. They are never created.
    pub root: PathBuf,
}

impl FakeGrants {
    fn info(&self, grant: &FakeGrant) -> GrantInfo {
        GrantInfo {
            name: grant.name.clone(),
            directory: self.root.join(&grant.name),
            devices: grant.devices.split(',').map(str::to_owned).collect(),
        }
    }
}

impl GrantBackend for FakeGrants {
    fn check_node(&self, policy: &Policy) -> anyhow::Result<()> {
        anyhow::ensure!(
            !self.host.lock().cannot_isolate || policy.isolation == Isolation::BestEffort
        );
        Ok(())
    }

    fn list(&self) -> anyhow::Result<Vec<GrantInfo>> {
        let host = self.host.lock();
        Ok(host.grants.iter().map(|grant| self.info(grant)).collect())
    }

    fn start(
        &mut self,
        name: String,
        container: Option<&ContainerName>,
        entitlement: Entitlement,
    ) -> anyhow::Result<GrantInfo> {
        let grant = FakeGrant {
            name,
            container: container.cloned(),
            devices: Vec::from_iter(entitlement.devices).join(","),
            policy: entitlement.policy,
        };
        self.host.lock().grants.push(grant.clone());
        Ok(self.info(&grant))
    }

    fn report_policies(&mut self, _policies: BTreeMap<String, Configured>) {}

    fn end(&mut self, name: &str) -> anyhow::Result<()> {
        self.host.lock().grants.retain(|grant| grant.name != name);
        Ok(())
    }

    /// Returns a single mount, whose source is the allocation's link.
    fn publish(
        &mut self,
        _grant: &str,
        _allocation: &str,
        link: &Path,
    ) -> anyhow::Result<api::ContainerAllocateResponse> {
        let mount = api::Mount {
            host_path: link.display().to_string(),
            ..Default::default()
        };
        Ok(api::ContainerAllocateResponse {
            mounts: vec![mount],
            ..Default::default()
        })
    }

    fn withdraw(&mut self, _allocation: &str) {}
}
