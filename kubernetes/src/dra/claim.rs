//! Reads what the scheduler has allocated to a ResourceClaim from this driver.

use anyhow::{Context, anyhow, ensure};
use itertools::Itertools;
use k8s_openapi::api::resource::v1::{OpaqueDeviceConfiguration, ResourceClaim, ResourceClaimSpec};
use kube::{Api, Client, ResourceExt};
use serde_json::Value;

use super::DRIVER;
use crate::api::dra::Claim;
use crate::client::request;

/// This driver's part of one claim's allocation.
#[derive(Clone, Debug)]
pub struct AllocatedClaim {
    /// The claim's namespace, name and uid.
    pub id: Claim,
    /// Each allocated slot's name, after that of the request which it answers.
    pub slots: Vec<(String, String)>,
    /// The name of the DeviceClass of those requests.
    pub class: String,
    /// The class's opaque parameters for this driver, as they were at the allocation.
    pub class_parameters: Vec<Value>,
    /// The claim's own opaque parameters for this driver.
    pub claim_parameters: Vec<Value>,
    /// The names of the pods that may use the claim.
    pub pods: Vec<String>,
}

impl AllocatedClaim {
    /// Gets a claim from the API server. Fails unless it has slots, and all are of the node `node_name`.
    pub async fn get(
        client: &Client,
        node_name: &str,
        namespace: &str,
        name: &str,
    ) -> anyhow::Result<AllocatedClaim> {
        let claims = Api::<ResourceClaim>::namespaced(client.clone(), namespace);
        AllocatedClaim::of(&request(claims.get(name)).await?, node_name)
    }

    fn of(claim: &ResourceClaim, node_name: &str) -> anyhow::Result<AllocatedClaim> {
        let status = claim.status.clone().unwrap_or_default();
        let allocation = status.allocation.and_then(|allocation| allocation.devices);
        let allocation = allocation.context("the claim is not allocated")?;
        let mut results = allocation.results.unwrap_or_default();
        results.retain(|result| result.driver == DRIVER);
        ensure!(
            !results.is_empty() && results.iter().all(|result| result.pool == node_name),
            "the claim's devices are not those of the node {node_name}; check the driver's --node-name"
        );

        // Kubernetes 1.34 does not record which request a class's parameters came with. So with two classes, one's
        // devices could get the other's policy.
        let is_allocated = |name: &str| results.iter().any(|it| covers(name, &it.request));
        let classes = classes_of(&claim.spec).filter(|(request, _)| is_allocated(request));
        let class = classes.map(|(_, class)| class).all_equal_value().map_err(|_| {
            anyhow!(
                "the claim's RDMA devices are of different DeviceClasses, and a claim has one policy; \
                 use one class, with selectors in each request"
            )
        })?;

        let parameters = |source: &str| {
            let entries = allocation.config.iter().flatten().filter(|entry| {
                let named = entry.requests.as_deref().unwrap_or_default();
                entry.source == source
                    && (named.is_empty() || named.iter().any(|name| is_allocated(name)))
            });
            own_parameters(entries.map(|entry| &entry.opaque))
        };
        let users = status.reserved_for.into_iter().flatten();
        let pods = users.filter(|user| user.resource == "pods");
        Ok(AllocatedClaim {
            id: Claim {
                namespace: claim.namespace().unwrap_or_default(),
                name: claim.name_any(),
                uid: claim.uid().unwrap_or_default(),
            },
            class: class.to_owned(),
            class_parameters: parameters("FromClass"),
            claim_parameters: parameters("FromClaim"),
            pods: pods.map(|pod| pod.name).collect(),
            slots: (results.iter())
                .map(|result| (parent(&result.request).to_owned(), result.device.clone()))
                .collect(),
        })
    }
}

/// Returns the parameters of those `entries` of a configuration that are for this driver.
pub fn own_parameters<'a>(
    entries: impl Iterator<Item = &'a Option<OpaqueDeviceConfiguration>>,
) -> Vec<Value> {
    let own = entries.flatten().filter(|opaque| opaque.driver == DRIVER);
    own.map(|opaque| opaque.parameters.0.clone()).collect()
}

/// Returns the name of each request of a claim, with that of its DeviceClass. One of a request's alternatives is
/// called `REQUEST/ALTERNATIVE`.
pub fn classes_of(spec: &ResourceClaimSpec) -> impl Iterator<Item = (String, &str)> {
    let requests = (spec.devices.iter()).flat_map(|devices| devices.requests.iter().flatten());
    requests.flat_map(|request| {
        let exact = (request.exactly.iter())
            .map(|exact| (request.name.clone(), exact.device_class_name.as_str()));
        let alternatives = request.first_available.iter().flatten().map(|each| {
            let name = format!("{}/{}", request.name, each.name);
            (name, each.device_class_name.as_str())
        });
        exact.chain(alternatives)
    })
}

/// Returns whether `name` is `request`, or the request of which that is an alternative.
pub fn covers(name: &str, request: &str) -> bool {
    name == request || name == parent(request)
}

/// Returns a request's name without that of its alternative.
fn parent(request: &str) -> &str {
    request.split_once('/').map_or(request, |(name, _)| name)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Reads a claim for a GPU, a NIC of the class `rdma`, and a NIC of `second_class` by the alternative `b`.
    fn allocated(second_class: &str, node_name: &str) -> anyhow::Result<AllocatedClaim> {
        let result = |request, driver, device| json!({"request": request, "driver": driver, "pool": "node", "device": device});
        let entry = |source, requests: &[&str], driver, mark| json!({"source": source, "requests": requests, "opaque": {"driver": driver, "parameters": mark}});
        let claim = json!({
            "metadata": {"namespace": "team", "name": "job", "uid": "1"},
            "spec": {"devices": {"requests": [
                {"name": "gpu", "exactly": {"deviceClassName": "gpu"}},
                {"name": "first", "exactly": {"deviceClassName": "rdma"}},
                {"name": "second", "firstAvailable": [
                    {"name": "a", "deviceClassName": "unused"},
                    {"name": "b", "deviceClassName": second_class},
                ]},
            ]}},
            "status": {
                "reservedFor": [{"resource": "pods", "name": "worker", "uid": "2"}],
                "allocation": {"devices": {
                    "results": [
                        result("gpu", "gpu.example.com", "gpu-0"),
                        result("first", DRIVER, "mlx5-0-3"),
                        result("second/b", DRIVER, "mlx5-1-0"),
                    ],
                    "config": [
                        entry("FromClass", &[], DRIVER, 1),
                        entry("FromClass", &[], "gpu.example.com", 2),
                        entry("FromClass", &["gpu"], DRIVER, 3),
                        entry("FromClaim", &["second"], DRIVER, 4),
                        entry("FromClaim", &["second/a"], DRIVER, 5),
                        entry("FromClaim", &["second/b"], DRIVER, 6),
                    ],
                }},
            },
        });
        AllocatedClaim::of(&serde_json::from_value(claim)?, node_name)
    }

    #[test]
    fn only_this_drivers_slots_and_parameters_count() {
        let claim = allocated("rdma", "node").unwrap();
        let slots = [("first", "mlx5-0-3"), ("second", "mlx5-1-0")];
        assert_eq!(
            claim.slots,
            slots.map(|(request, slot)| (request.into(), slot.into()))
        );
        assert_eq!(claim.class_parameters, [1]);
        assert_eq!(claim.claim_parameters, [4, 6]);
        assert_eq!(
            (claim.class, claim.pods),
            ("rdma".into(), vec!["worker".into()])
        );
    }

    #[test]
    fn two_classes_and_another_nodes_devices_are_refused() {
        let error = |class, node| allocated(class, node).unwrap_err().to_string();
        assert!(error("other", "node").contains("use one class"));
        assert!(error("rdma", "other").contains("--node-name"));
    }
}
