//! Looks after the grants of prepared claims.
//!
//! The kubelet prepares a claim only when it creates a pod's sandbox. So if a worker dies, its grant is replaced here,
//! for the pod's next container. `rdmaproxy status` is also told here what policy each claim would get now.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use grants::Grant;
use k8s_openapi::api::resource::v1::DeviceClass;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde_json::Value;
use tokio::sync::watch;
use worker::status::origin::{self, Configured};

use super::claim::{AllocatedClaim, own_parameters};
use super::claim_grants::{claim_of, grant_name};
use super::policy;
use super::service::ClaimService;
use crate::client::{keep_up, request, wait_for_change};
use crate::daemon::{POLL_INTERVAL, blocking};

/// Each DeviceClass's parameters for this driver, by its name. `None` until the classes have been listed.
type Classes = Option<BTreeMap<String, Vec<Value>>>;

/// Looks after the grants that `service` has made, and never returns.
pub async fn run(service: &ClaimService) {
    let classes = watch::Sender::default();
    let mut upkeep = Upkeep {
        service,
        classes: classes.subscribe(),
        claims: BTreeMap::new(),
    };
    let poll = keep_up("look after a grant", async || {
        tokio::time::sleep(POLL_INTERVAL).await;
        upkeep.round().await
    });
    tokio::join!(poll, follow_classes(&service.client, &classes));
}

/// Keeps `classes` equal to the cluster's DeviceClasses, and never returns.
async fn follow_classes(client: &Client, classes: &watch::Sender<Classes>) {
    let api = Api::<DeviceClass>::all(client.clone());
    keep_up("follow the DeviceClasses", async || {
        let list = request(api.list(&ListParams::default())).await?;
        let parameters = |class: &DeviceClass| {
            let entries = class.spec.config.iter().flatten();
            let parameters = own_parameters(entries.map(|entry| &entry.opaque));
            (class.name_any(), parameters)
        };
        classes.send_replace(Some(list.items.iter().map(parameters).collect()));
        let version = list.metadata.resource_version.unwrap_or_default();
        wait_for_change(&api, "", &version).await
    })
    .await;
}

/// What is kept from one round to the next.
struct Upkeep<'a> {
    service: &'a ClaimService,
    classes: watch::Receiver<Classes>,
    /// The claim of each grant, by the grant's name. An allocation never changes, so each is read only once.
    claims: BTreeMap<String, AllocatedClaim>,
}

impl Upkeep<'_> {
    /// Looks after each grant once. Returns the first failure, which does not hold up the other grants.
    async fn round(&mut self) -> anyhow::Result<()> {
        let grants = blocking(grants::list).await?;
        (self.claims).retain(|name, _| grants.iter().any(|grant| grant.name == *name));
        let mut result = Ok(());
        for grant in &grants {
            let outcome = self.look_after(grant).await;
            result = result.and(outcome.with_context(|| grant.name.clone()));
        }
        result
    }

    /// Replaces `grant` if it is dead, and otherwise reports its policy. Does nothing unless it is a claim's.
    async fn look_after(&mut self, grant: &Grant) -> anyhow::Result<()> {
        let Some((namespace, name)) = claim_of(grant) else {
            return Ok(());
        };
        if !self.claims.contains_key(&grant.name) {
            let (client, node_name) = (&self.service.client, &self.service.node_name);
            let claim = AllocatedClaim::get(client, node_name, namespace, name).await?;
            ensure!(
                grant_name(&claim.id) == grant.name,
                "its claim has been replaced"
            );
            self.claims.insert(grant.name.clone(), claim);
        }
        let claim = &self.claims[&grant.name];
        if !grant.is_alive() {
            let (grants, claim) = (self.service.grants.clone(), claim.clone());
            return blocking(move || grants.revive(&claim)).await;
        }
        let classes = self.classes.borrow();
        let Some(classes) = classes.as_ref() else {
            return Ok(());
        };
        let resolve = |class: &Vec<Value>| policy::resolve(class, &claim.claim_parameters);
        let configured = match classes.get(&claim.class).map(resolve) {
            Some(Ok(policy)) => Configured::Policy(policy),
            Some(Err(error)) => Configured::Broken(format!("{error:#}")),
            None => Configured::Gone,
        };
        origin::set_configured(&grant.manifest.instance, configured)
    }
}
