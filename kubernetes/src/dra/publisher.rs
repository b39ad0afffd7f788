//! Keeps the node's ResourceSlices, from which the scheduler allocates, equal to the slots of its devices.
//!
//! The slices are watched too, because a kubelet deletes them when it starts and when a driver has gone.

use itertools::{EitherOrBoth, Itertools};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::{Device, ResourcePool, ResourceSlice, ResourceSliceSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;

use super::DRIVER;
use crate::client::{keep_up, request, wait_for_change};

/// The most devices that the API server takes in one slice.
const MAX_SLICE_LEN: usize = 128;

/// Writes the slices of one node. They make one pool, which has the node's name.
pub struct Publisher {
    slices: Api<ResourceSlice>,
    nodes: Api<Node>,
    node_name: String,
}

impl Publisher {
    /// Makes the publisher of the node `node_name`.
    pub fn new(client: &Client, node_name: &str) -> Publisher {
        Publisher {
            slices: Api::all(client.clone()),
            nodes: Api::all(client.clone()),
            node_name: node_name.to_owned(),
        }
    }

    /// Publishes `slots`, and again whenever they or the slices change. Never returns.
    pub async fn run(self, mut slots: watch::Receiver<Vec<Device>>) {
        let fields = format!("spec.driver={DRIVER},spec.nodeName={}", self.node_name);
        keep_up("publish the devices", async || {
            let wanted = slots.borrow_and_update().clone();
            let list = request(self.slices.list(&ListParams::default().fields(&fields))).await?;
            let version = list.metadata.resource_version.unwrap_or_default();
            self.reconcile(list.items, &wanted).await?;
            tokio::select! {
                changed = wait_for_change(&self.slices, &fields, &version) => changed,
                changed = slots.changed() => Ok(changed?),
            }
        })
        .await;
    }

    /// Replaces the slices `existing` by a new generation of the pool, unless they hold exactly `wanted`.
    async fn reconcile(
        &self,
        existing: Vec<ResourceSlice>,
        wanted: &[Device],
    ) -> anyhow::Result<()> {
        let generations = existing.iter().map(|slice| slice.spec.pool.generation);
        let generation = generations.max().unwrap_or(0);
        let owner = self.owner().await?;
        let current = self.slices_of(wanted, generation, owner.as_ref());
        let exists = |slice| existing.iter().any(|other| is_equivalent(slice, other));
        if current.len() == existing.len() && current.iter().all(exists) {
            return Ok(());
        }
        let next = self.slices_of(wanted, generation.saturating_add(1), owner.as_ref());
        let (post, delete) = (PostParams::default(), DeleteParams::default());
        for pair in existing.into_iter().zip_longest(next) {
            match pair {
                EitherOrBoth::Both(mut old, new) => {
                    old.spec = new.spec;
                    old.metadata.owner_references = new.metadata.owner_references;
                    request(self.slices.replace(&old.name_any(), &post, &old)).await?;
                }
                EitherOrBoth::Right(new) => {
                    request(self.slices.create(&post, &new)).await?;
                }
                EitherOrBoth::Left(old) => {
                    request(self.slices.delete(&old.name_any(), &delete)).await?;
                }
            }
        }
        Ok(())
    }

    /// Returns the reference that has the slices deleted with their node, or `None` if the node is not registered yet.
    async fn owner(&self) -> anyhow::Result<Option<OwnerReference>> {
        let node = request(self.nodes.get_metadata_opt(&self.node_name)).await?;
        let uid = node.and_then(|node| node.metadata.uid);
        Ok(uid.map(|uid| OwnerReference {
            api_version: "v1".to_owned(),
            kind: "Node".to_owned(),
            name: self.node_name.clone(),
            uid,
            controller: Some(true),
            ..OwnerReference::default()
        }))
    }

    /// Divides `slots` among the slices of one generation of the pool.
    fn slices_of(
        &self,
        slots: &[Device],
        generation: i64,
        owner: Option<&OwnerReference>,
    ) -> Vec<ResourceSlice> {
        let parts = slots.chunks(MAX_SLICE_LEN);
        let pool = ResourcePool {
            name: self.node_name.clone(),
            generation,
            resource_slice_count: parts.len().try_into().unwrap_or(i64::MAX),
        };
        let slice = |part: &[Device]| ResourceSlice {
            metadata: ObjectMeta {
                generate_name: Some(format!("{:.200}-rdmaproxy-", self.node_name)),
                owner_references: owner.map(|owner| vec![owner.clone()]),
                ..ObjectMeta::default()
            },
            spec: ResourceSliceSpec {
                driver: DRIVER.to_owned(),
                node_name: Some(self.node_name.clone()),
                pool: pool.clone(),
                devices: Some(part.to_vec()),
                ..ResourceSliceSpec::default()
            },
        };
        parts.map(slice).collect()
    }
}

/// Returns whether two slices agree in all that the driver sets. The API server may fill in other fields.
fn is_equivalent(one: &ResourceSlice, other: &ResourceSlice) -> bool {
    fn devices(slice: &ResourceSlice) -> impl Iterator<Item = impl PartialEq> {
        let devices = slice.spec.devices.iter().flatten();
        devices.map(|device| (&device.name, &device.attributes))
    }
    one.spec.pool == other.spec.pool
        && one.owner_references() == other.owner_references()
        && devices(one).eq(devices(other))
}
