//! Asks the kubelet's pod-resources API which container has which units: the countable shares of a resource, which that
//! API calls devices.
//!
//! The device plugin API never names a container and never reports that one has ended, so the plugin learns both here.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::SystemTime;

use crate::allocation::{Allocation, ContainerName};
use crate::api::pod_resources_lister_client::PodResourcesListerClient;
use crate::{api, grpc};

/// The API's socket, relative to the kubelet's directory.
const SOCKET: &str = "pod-resources/kubelet.sock";
/// The largest list of pods that is accepted. It holds the units of all plugins, and can exceed gRPC's usual 4 MiB.
const MAX_RESPONSE_BYTES: usize = 64 << 20;

/// A container that the kubelet lists, and its units.
pub struct ListedContainer {
    /// The container's namespace, pod and name.
    pub name: ContainerName,
    /// One allocation for each resource that the container has, those of other device plugins too.
    pub allocations: Vec<Allocation>,
}

/// Returns when the kubelet made its socket, which tells one run of the kubelet from the next, or `None` if there is
/// no socket.
pub fn kubelet_start_time(kubelet_directory: &Path) -> Option<SystemTime> {
    let socket = kubelet_directory.join(SOCKET).metadata().ok()?;
    socket.modified().ok()
}

/// Lists the containers of the node's pods. The kubelet leaves out init containers, unless they are sidecars.
pub async fn list_containers(kubelet_directory: &Path) -> anyhow::Result<Vec<ListedContainer>> {
    let list = |channel| async {
        PodResourcesListerClient::new(channel)
            .max_decoding_message_size(MAX_RESPONSE_BYTES)
            .list(api::ListPodResourcesRequest {})
            .await
    };
    let response = grpc::call(&kubelet_directory.join(SOCKET), list).await?;
    let mut containers = Vec::new();
    for pod in response.pod_resources {
        for container in pod.containers {
            // The kubelet sends an entry for each unit and each of its NUMA nodes. Merge them by resource.
            let mut ids = BTreeMap::<_, BTreeSet<_>>::new();
            for entry in container.devices {
                ids.entry(entry.resource_name)
                    .or_default()
                    .extend(entry.device_ids);
            }
            containers.push(ListedContainer {
                name: ContainerName {
                    namespace: pod.namespace.clone(),
                    pod: pod.name.clone(),
                    name: container.name,
                },
                allocations: ids
                    .into_iter()
                    .map(|(resource, ids)| Allocation { resource, ids })
                    .collect(),
            });
        }
    }
    Ok(containers)
}
