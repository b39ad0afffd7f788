//! Starts and ends the grant of each claim: its RDMA devices and its policy, served by one worker process.
//!
//! The grant is a standing one, named after the claim. So it outlives the driver, which keeps no state of its own.

use std::sync::Arc;

use grants::{Grant, GrantRequest};
use parking_lot::Mutex;
use worker::SeccompSource;
use worker::status::Workload;
use worker::status::origin::PolicySource;

use super::claim::AllocatedClaim;
use super::node::NodeDevices;
use super::policy;
use crate::allocation::{name_part, stable_hash};
use crate::api::dra::Claim;

/// The start of the owner field of the driver's grants. `NAMESPACE/CLAIM` follows.
const OWNER: &str = "dra ";

/// Makes the grants of claims, one at a time. Its methods block.
#[derive(Clone)]
pub struct ClaimGrants {
    /// The node's devices. Its lock is held while a grant is started or ended.
    pub node: Arc<Mutex<NodeDevices>>,
}

impl ClaimGrants {
    /// Starts the claim's grant, unless it is running. Returns its name in the Container Device Interface.
    pub fn prepare(&self, claim: &AllocatedClaim) -> anyhow::Result<String> {
        let mut node = self.node.lock();
        let running = find(&claim.id).filter(Grant::is_alive);
        let grant = running.map_or_else(|| start(&mut node, claim), Ok)?;
        Ok(grant.cdi_name())
    }

    /// Replaces the claim's grant if its worker has died. A grant that has been ended meanwhile stays so.
    pub fn revive(&self, claim: &AllocatedClaim) -> anyhow::Result<()> {
        let mut node = self.node.lock();
        match find(&claim.id).is_some_and(|grant| !grant.is_alive()) {
            true => start(&mut node, claim).map(drop),
            false => Ok(()),
        }
    }

    /// Ends the claim's grant, if it has one.
    pub fn unprepare(&self, claim: &Claim) -> anyhow::Result<()> {
        let _node = self.node.lock();
        let name = grant_name(claim);
        match grants::served(&name).directory.exists() {
            true => grants::remove(&name),
            false => Ok(()),
        }
    }
}

/// Returns the namespace and the name of the claim that `grant` was made for, if it is one of the driver's.
pub fn claim_of(grant: &Grant) -> Option<(&str, &str)> {
    grant.owner.as_ref()?.strip_prefix(OWNER)?.split_once('/')
}

/// Returns `claim-NAME-HASH`. The kubelet stores this name, so it must be the same in every release.
pub fn grant_name(claim: &Claim) -> String {
    format!(
        "claim-{}-{}",
        name_part(&claim.name),
        stable_hash(&claim.uid)
    )
}

fn find(claim: &Claim) -> Option<Grant> {
    grants::find(&grant_name(claim)).ok()
}

fn start(node: &mut NodeDevices, claim: &AllocatedClaim) -> anyhow::Result<Grant> {
    let Claim {
        namespace, name, ..
    } = &claim.id;
    let policy = policy::resolve(&claim.class_parameters, &claim.claim_parameters)?;
    let devices = node.devices_of(claim.slots.iter().map(|(_, slot)| slot.as_str()))?;
    // The driver has threads, so it cannot fork the worker itself.
    let grant = grants::create_in_child(&GrantRequest {
        name: grant_name(&claim.id),
        devices: devices.into_iter().collect(),
        policy,
        policy_source: Some(PolicySource::Driver(format!("DeviceClass {}", claim.class))),
        // The hook that checks each container adds its name, and those of further pods.
        workload: Workload {
            namespace: Some(namespace.clone()),
            pod: claim.pods.first().cloned(),
            container: None,
            claim: Some(name.clone()),
        },
        filter: SeccompSource::Verified,
        owner: Some(format!("{OWNER}{namespace}/{name}")),
        cdi: true,
        ..GrantRequest::default()
    })?;
    let devices = grant.manifest.devices.join(", ");
    tracing::info!(
        "the claim {namespace}/{name} has {devices}, as the grant {}",
        grant.name
    );
    Ok(grant)
}
