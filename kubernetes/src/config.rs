//! Parses the plugin's configuration file, which defines the extended resources that pods can ask for.
//!
//! The format is that of k8s-rdma-shared-dev-plugin, with the added keys `policy`, `perDevice`, `excludeTopology` and
//! `selectors.rdmaDevices`. `docs/kubernetes.md` describes each key.

use anyhow::{Context, bail, ensure};
use grants::policy_file;
use proxycore::policy::Policy;

use crate::json::{self, JsonField, JsonObject};
use crate::selectors::Selectors;

/// The part of a resource's name before the slash, if `resourcePrefix` is missing or empty.
const DEFAULT_PREFIX: &str = "rdma";
/// The largest `rdmaHcaMax`, the number of units (shares that pods can ask for) of a resource. Their list must fit in
/// the 4 MiB that the kubelet takes in a message.
const MAX_SHARED_UNITS: u32 = 65_536;
/// The largest `rdmaHcaMax` with `perDevice`, where it is multiplied by the number of devices.
const MAX_UNITS_PER_DEVICE: u32 = 1_000;
/// The most entries that `configList` may have. Each costs a socket and a task.
const MAX_RESOURCES: usize = 256;

/// The keys of an entry of `configList`.
const RESOURCE_KEYS: [&str; 8] = [
    "resourceName",
    "resourcePrefix",
    "rdmaHcaMax",
    "devices",
    "selectors",
    "policy",
    "perDevice",
    "excludeTopology",
];
/// The keys that narrow what a pod gets. Misspelling or misplacing one is an error, and not only a warning.
const RESTRICTING_KEYS: [&str; 2] = ["policy", "perDevice"];

/// A valid configuration file.
#[derive(Clone, Debug, PartialEq)]
pub struct PluginConfig {
    /// The entries of `configList`, in order. No two have the same name.
    pub resources: Vec<ResourceConfig>,
    /// The mistakes that do not make the file invalid, such as unknown keys.
    pub warnings: Vec<String>,
}

/// One extended resource: an entry of `configList`.
#[derive(Clone, Debug, PartialEq)]
pub struct ResourceConfig {
    /// The full name by which pods ask for the resource, such as `rdma/hca`.
    pub name: String,
    /// `rdmaHcaMax`: how many units the kubelet may hand out, in all or, with `per_device`, of each device.
    pub units: u32,
    /// Whether a unit gives one device. Otherwise the resource is *shared*, and any unit gives all its devices.
    pub per_device: bool,
    /// Whether the kubelet is told the units' NUMA nodes. `excludeTopology` turns that off.
    pub numa_hints: bool,
    /// Which of the node's devices belong to the resource.
    pub selectors: Selectors,
    /// The resource's own policy of limits and features, which replaces the node's policy file.
    policy: Option<Policy>,
}

impl PluginConfig {
    /// Parses the text of a configuration file. An error names the field at fault.
    pub fn parse(text: &str) -> anyhow::Result<PluginConfig> {
        let value = json::parse(text)?;
        let mut warnings = Vec::new();
        let top = JsonField::root(&value).object(
            &["configList", "periodicUpdateInterval"],
            &RESTRICTING_KEYS,
            &mut warnings,
        )?;
        // The interval is only validated: the plugin polls the devices at a fixed rate.
        if let Some(interval) = top.get("periodicUpdateInterval") {
            interval.count(u32::MAX)?;
        }

        let entries = top.require("configList")?.list()?;
        ensure!(
            (1..=MAX_RESOURCES).contains(&entries.len()),
            "configList must have 1 to {MAX_RESOURCES} entries, not {}",
            entries.len()
        );
        let mut resources: Vec<ResourceConfig> = Vec::new();
        for entry in entries {
            let resource = ResourceConfig::parse(&entry, &mut warnings)?;
            let (path, name) = (&entry.path, &resource.name);
            if let Some(earlier) = resources.iter().position(|other| other.name == *name) {
                bail!("{path}.resourceName: configList[{earlier}] is already {name}");
            }
            resources.push(resource);
        }
        Ok(PluginConfig {
            resources,
            warnings,
        })
    }

    /// Finds a resource by its full name.
    pub fn resource(&self, name: &str) -> Option<&ResourceConfig> {
        self.resources.iter().find(|resource| resource.name == name)
    }
}

impl ResourceConfig {
    /// Parses one entry of `configList`, and adds its harmless mistakes to `warnings`.
    fn parse(field: &JsonField<'_>, warnings: &mut Vec<String>) -> anyhow::Result<ResourceConfig> {
        let path = &field.path;
        let entry = field.object(&RESOURCE_KEYS, &RESTRICTING_KEYS, warnings)?;
        let name = format!("{}/{}", prefix(&entry)?, short_name(&entry)?);
        let boolean = |key| entry.get(key).map_or(Ok(false), |field| field.boolean());
        let per_device = boolean("perDevice")?;
        // By default a `perDevice` resource has one unit of each device, and a shared one has none.
        let units = match entry.get("rdmaHcaMax") {
            Some(units) if per_device => units.count(MAX_UNITS_PER_DEVICE)?,
            Some(units) => units.count(MAX_SHARED_UNITS)?,
            None => per_device.into(),
        };
        if units == 0 {
            warnings.push(format!(
                "{path}.rdmaHcaMax is 0 or missing, so no pod can get {name}"
            ));
        }

        let by_netdev = Selectors::from_netdevs(entry.get("devices"))?;
        let selectors = Selectors::parse(entry.get("selectors"), &RESTRICTING_KEYS, warnings)?;
        let selectors = match (by_netdev.is_empty(), selectors.is_empty()) {
            (true, false) => selectors,
            (false, true) => by_netdev,
            (true, true) => {
                bail!("{path}.selectors is missing or empty; say which devices {name} has")
            }
            (false, false) => bail!(
                "{path} has both devices and selectors; move the devices to selectors.ifNames"
            ),
        };
        let policy = entry
            .get("policy")
            .map(|policy| Policy::from_keys(policy.value).context(policy.path));
        Ok(ResourceConfig {
            name,
            units,
            per_device,
            numa_hints: !boolean("excludeTopology")?,
            selectors,
            policy: policy.transpose()?,
        })
    }

    /// Returns the resource's own policy, or else reads the node's policy file.
    pub fn effective_policy(&self) -> anyhow::Result<Policy> {
        self.policy
            .clone()
            .map_or_else(|| policy_file::load(None), Ok)
    }
}

/// Returns `resourceName`, if Kubernetes accepts it after the slash of an extended resource.
fn short_name<'a>(entry: &JsonObject<'a>) -> anyhow::Result<&'a str> {
    let field = entry.require("resourceName")?;
    let name = field.string()?;
    if name.len() > 63 || !is_name(name, |c| c.is_ascii_alphanumeric(), "-_.") {
        return Err(field.must_be(
            "at most 63 letters, digits, '_', '-' and '.', with a letter or digit at each end (a prefix goes in resourcePrefix)",
        ));
    }
    Ok(name)
}

/// Returns `resourcePrefix` or its default, if Kubernetes accepts it before the slash of an extended resource.
fn prefix<'a>(entry: &JsonObject<'a>) -> anyhow::Result<&'a str> {
    let field = entry.get("resourcePrefix");
    let Some(field) = field.filter(|field| field.value != "") else {
        return Ok(DEFAULT_PREFIX);
    };
    let prefix = field.string()?;
    let is_label = |label| is_name(label, |c| c.is_ascii_lowercase() || c.is_ascii_digit(), "-");
    // Resource quotas put `requests.` before the prefix, and the result must still be a DNS name, of at most 253
    // characters.
    let is_reserved = prefix.ends_with("kubernetes.io") || prefix.starts_with("requests.");
    if prefix.len() > 253 - "requests.".len() || is_reserved || !prefix.split('.').all(is_label) {
        return Err(field
            .must_be("a DNS name in lower case, such as example.com, and outside kubernetes.io"));
    }
    Ok(prefix)
}

/// Returns whether `text` has only `is_alphanumeric` characters and `punctuation`, with no `punctuation` at either end.
fn is_name(text: &str, is_alphanumeric: fn(char) -> bool, punctuation: &str) -> bool {
    text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text
            .chars()
            .all(|c| is_alphanumeric(c) || punctuation.contains(c))
}
