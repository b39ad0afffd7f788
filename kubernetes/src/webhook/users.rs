//! Finds out which extended resources and which claims would give a container our RDMA devices.

use std::collections::BTreeSet;

use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim, ResourceClaimTemplate};
use kube::{Api, Client};
use parking_lot::Mutex;

use crate::client::request;
use crate::config::PluginConfig;
use crate::config_file::ConfigFile;
use crate::dra::{DRIVER, classes_of, covers};

/// Where a pod's claim is described.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ClaimSource {
    /// The ResourceClaim of this name.
    Claim(String),
    /// The ResourceClaimTemplate of this name.
    Template(String),
}

/// What the webhook needs to recognize containers that get RDMA devices from the device plugin or the DRA (Dynamic
/// Resource Allocation) driver. The field for one that is not installed is `None`.
pub struct RdmaUsers {
    /// The device plugin's configuration.
    pub plugin_config: Option<Mutex<ConfigFile<PluginConfig>>>,
    /// The client with which claims and their classes are read.
    pub client: Option<Client>,
}

impl RdmaUsers {
    /// Returns the names of the device plugin's resources, as its file has them now.
    pub fn resources(&self) -> Vec<String> {
        let Some(mut config) = self.plugin_config.as_ref().map(Mutex::lock) else {
            return Vec::new();
        };
        config.reload();
        let resources = config.current.resources.iter();
        resources.map(|resource| resource.name.clone()).collect()
    }

    /// Returns whether a claim may get devices of the DRA driver. If `only` is given, only the claim's request of that
    /// name counts. Fails if the claim or one of its classes cannot be read, as when it does not exist yet.
    pub async fn is_rdma_claim(
        &self,
        namespace: &str,
        source: &ClaimSource,
        only: Option<&str>,
    ) -> anyhow::Result<bool> {
        let Some(client) = &self.client else {
            return Ok(false);
        };
        let spec = match source {
            ClaimSource::Claim(name) => {
                let claims = Api::<ResourceClaim>::namespaced(client.clone(), namespace);
                request(claims.get(name)).await?.spec
            }
            ClaimSource::Template(name) => {
                let templates = Api::<ResourceClaimTemplate>::namespaced(client.clone(), namespace);
                request(templates.get(name)).await?.spec.spec
            }
        };
        let requests = classes_of(&spec).filter(|(name, _)| only.is_none_or(|it| covers(it, name)));
        let names: BTreeSet<_> = requests.map(|(_, class)| class).collect();
        let classes = Api::<DeviceClass>::all(client.clone());
        for name in names {
            if names_the_driver(&request(classes.get(name)).await?) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Returns whether a class has parameters for the DRA driver, or a selector with its name in quotes.
fn names_the_driver(class: &DeviceClass) -> bool {
    let selectors = class.spec.selectors.iter().flatten();
    let expressions = selectors.filter_map(|selector| Some(&selector.cel.as_ref()?.expression));
    let mut strings = expressions.flat_map(|expression| expression.split(['"', '\'']));
    let mut entries = (class.spec.config.iter().flatten()).flat_map(|entry| &entry.opaque);
    strings.any(|text| text == DRIVER) || entries.any(|opaque| opaque.driver == DRIVER)
}
