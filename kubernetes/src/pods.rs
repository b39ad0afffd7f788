//! Who holds which units, by the kubelet's pod-resources API.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::time::SystemTime;

use crate::{api, grpc};

const SOCKET: &str = "pod-resources/kubelet.sock";

/// The units of one resource that one container was given. They are all that the kubelet tells a plugin.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub resource: String,
    pub ids: BTreeSet<String>,
}

impl Allocation {
    pub fn new(resource: &str, ids: Vec<String>) -> Allocation {
        Allocation {
            resource: resource.to_owned(),
            ids: ids.into_iter().collect(),
        }
    }

    /// Answers that the kubelet has stored hold this name, so no release may change it.
    pub fn name(&self) -> String {
        let ids: Vec<_> = self.ids.iter().map(String::as_str).collect();
        format!(
            "units-{}",
            digest(&format!("{} {}", self.resource, ids.join(" ")))
        )
    }
}

/// 64-bit FNV-1a. The standard library's hashes may differ from one release to the next.
pub fn digest(text: &str) -> String {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", text.bytes().fold(0xcbf2_9ce4_8422_2325, step))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Container {
    pub namespace: String,
    pub pod: String,
    pub name: String,
}

impl Container {
    /// The reverse of `to_string`.
    pub fn parse(text: &str) -> Option<Container> {
        let parts: Vec<_> = text.split('/').map(str::to_owned).collect();
        let [namespace, pod, name] = parts.try_into().ok()?;
        Some(Container {
            namespace,
            pod,
            name,
        })
    }
}

impl fmt::Display for Container {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.namespace, self.pod, self.name)
    }
}

pub struct Holder {
    pub container: Container,
    /// Of all plugins' resources.
    pub allocations: Vec<Allocation>,
}

/// Differs from one run of the kubelet to the next.
pub fn kubelet_start(kubelet_directory: &Path) -> Option<SystemTime> {
    kubelet_directory
        .join(SOCKET)
        .metadata()
        .and_then(|socket| socket.modified())
        .ok()
}

/// The kubelet leaves out init containers, unless they are sidecars.
pub async fn holders(kubelet_directory: &Path) -> anyhow::Result<Vec<Holder>> {
    let socket = kubelet_directory.join(SOCKET);
    let answer: api::ListPodResourcesResponse = grpc::call(&socket, api::LIST_PODS, ()).await?;
    let mut holders = Vec::new();
    for pod in answer.pods {
        for container in pod.containers {
            // There is an entry for each unit and each of its NUMA nodes.
            let mut ids = BTreeMap::<_, BTreeSet<_>>::new();
            for entry in container.devices {
                ids.entry(entry.resource_name)
                    .or_default()
                    .extend(entry.device_ids);
            }
            holders.push(Holder {
                container: Container {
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
    Ok(holders)
}
