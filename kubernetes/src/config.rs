//! The configuration: that of k8s-rdma-shared-dev-plugin, with a few keys of ours.

use anyhow::{Context, bail, ensure};
use grants::policy_file;
use proxycore::policy::Policy;
use serde_json::Value;

use crate::fields::{Field, Object};
use crate::selectors::Selectors;

const DEFAULT_PREFIX: &str = "rdma";
/// The list of a resource's units must fit in the 4 MiB that the kubelet takes in one message.
const MOST_SHARED_UNITS: u32 = 65_536;
const MOST_UNITS_PER_DEVICE: u32 = 1_000;
const MOST_RESOURCES: usize = 256;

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
/// The keys that narrow what a pod gets.
pub(super) const VITAL_KEYS: [&str; 2] = ["policy", "perDevice"];

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub resources: Vec<Resource>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Resource {
    /// As pods ask for it, such as `rdma/hca`.
    pub name: String,
    /// Of the whole resource, or of each device.
    pub units: u32,
    /// Whether a unit is one device, and not all of them.
    pub per_device: bool,
    pub numa_hints: bool,
    pub selectors: Selectors,
    /// Without one, the node's policy file applies.
    pub policy: Option<Policy>,
}

impl Config {
    pub fn parse(text: &str) -> anyhow::Result<Config> {
        let value: Value = serde_json::from_str(text).with_context(|| syntax_hint(text))?;
        let mut warnings = Vec::new();
        let top = Field::root(&value).object(
            &["configList", "periodicUpdateInterval"],
            &VITAL_KEYS,
            &mut warnings,
        )?;
        // Devices are followed all the time, so its value changes nothing.
        if let Some(interval) = top.get("periodicUpdateInterval") {
            interval.count(u32::MAX)?;
        }

        let entries = top.require("configList")?.list()?;
        ensure!(
            (1..=MOST_RESOURCES).contains(&entries.len()),
            "configList must have 1 to {MOST_RESOURCES} entries, not {}",
            entries.len()
        );
        let mut resources: Vec<Resource> = Vec::new();
        for entry in entries {
            let resource = Resource::parse(&entry, &mut warnings)?;
            if let Some(earlier) = resources
                .iter()
                .position(|other| other.name == resource.name)
            {
                bail!(
                    "{}.resourceName: configList[{earlier}] is already {}",
                    entry.path,
                    resource.name
                );
            }
            resources.push(resource);
        }
        Ok(Config {
            resources,
            warnings,
        })
    }

    pub fn resource(&self, name: &str) -> Option<&Resource> {
        self.resources.iter().find(|resource| resource.name == name)
    }
}

fn syntax_hint(text: &str) -> &'static str {
    if text
        .lines()
        .any(|line| line.trim_end() == "kind: ConfigMap")
    {
        "this is a whole ConfigMap; give the JSON under its config.json key"
    } else {
        "it is not valid JSON (which has no comments, and no comma after a last item)"
    }
}

impl Resource {
    fn parse(field: &Field<'_>, warnings: &mut Vec<String>) -> anyhow::Result<Resource> {
        let entry = field.object(&RESOURCE_KEYS, &VITAL_KEYS, warnings)?;
        let name = format!("{}/{}", prefix(&entry)?, short_name(&entry)?);
        let flag = |key| entry.get(key).map_or(Ok(false), |field| field.flag());
        let per_device = flag("perDevice")?;
        let units = match entry.get("rdmaHcaMax") {
            Some(units) if per_device => units.count(MOST_UNITS_PER_DEVICE)?,
            Some(units) => units.count(MOST_SHARED_UNITS)?,
            None => per_device.into(),
        };
        if units == 0 {
            warnings.push(format!(
                "{}.rdmaHcaMax is 0 or missing, so no pod can get {name}",
                field.path
            ));
        }

        let by_netdev = Selectors::of_netdevs(entry.get("devices"))?;
        let selectors = Selectors::parse(entry.get("selectors"), warnings)?;
        let selectors = match (by_netdev.is_empty(), selectors.is_empty()) {
            (true, false) => selectors,
            (false, true) => by_netdev,
            (true, true) => bail!(
                "{}.selectors is missing or empty; say which devices {name} has",
                field.path
            ),
            (false, false) => bail!(
                "{} has both devices and selectors; move the devices to selectors.ifNames",
                field.path
            ),
        };
        let policy = entry
            .get("policy")
            .map(|policy| policy_file::from_json(policy.value).context(policy.path));
        Ok(Resource {
            name,
            units,
            per_device,
            numa_hints: !flag("excludeTopology")?,
            selectors,
            policy: policy.transpose()?,
        })
    }

    pub fn policy_in_force(&self) -> anyhow::Result<Policy> {
        self.policy
            .clone()
            .map_or_else(|| policy_file::load(None), Ok)
    }
}

/// What Kubernetes takes after the slash of an extended resource.
fn short_name<'a>(entry: &Object<'a>) -> anyhow::Result<&'a str> {
    let field = entry.require("resourceName")?;
    let name = field.text()?;
    if name.len() > 63 || !is_word(name, |c| c.is_ascii_alphanumeric(), "-_.") {
        return Err(field.must_be(
            "at most 63 letters, digits, '_', '-' and '.', with a letter or digit at each end (a prefix goes in resourcePrefix)",
        ));
    }
    Ok(name)
}

/// And before it.
fn prefix<'a>(entry: &Object<'a>) -> anyhow::Result<&'a str> {
    let Some(field) = entry
        .get("resourcePrefix")
        .filter(|field| field.value != "")
    else {
        return Ok(DEFAULT_PREFIX);
    };
    let prefix = field.text()?;
    let is_label = |label| is_word(label, |c| c.is_ascii_lowercase() || c.is_ascii_digit(), "-");
    // Quotas put `requests.` before it, and the whole must be a DNS name.
    let is_reserved = prefix.ends_with("kubernetes.io") || prefix.starts_with("requests.");
    if prefix.len() > 253 - "requests.".len() || is_reserved || !prefix.split('.').all(is_label) {
        return Err(field
            .must_be("a DNS name in lower case, such as example.com, and outside kubernetes.io"));
    }
    Ok(prefix)
}

fn is_word(text: &str, is_plain: fn(char) -> bool, inside: &str) -> bool {
    text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|c| is_plain(c) || inside.contains(c))
}
