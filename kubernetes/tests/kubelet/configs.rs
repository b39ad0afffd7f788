//! Builds plugin configurations, and runs `--check` on them.

use serde_json::{Value, json};

use crate::fake_sysfs::FakeSysfs;

/// Returns the `configList` entry of a shared resource that has two units, and the devices of `netdevs`.
pub fn shared(name: &str, netdevs: &[&str]) -> Value {
    json!({"resourceName": name, "rdmaHcaMax": 2, "devices": netdevs})
}

/// Returns the `configList` entry of `rdma/nic`, which has `units` units for each card.
pub fn per_device(units: u32) -> Value {
    json!({"resourceName": "nic", "perDevice": true, "rdmaHcaMax": units, "selectors": {"vendors": ["15b3"]}})
}

/// Returns a whole configuration file with the one resource `rdma/hca`. `changes` adds to or replaces its keys.
pub fn config(changes: Value) -> String {
    let mut resource =
        json!({"resourceName": "hca", "rdmaHcaMax": 2, "selectors": {"ifNames": ["ib0"]}});
    resource
        .as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    json!({"configList": [resource]}).to_string()
}

/// Saves `text` as `config.json` and checks it against `sysfs`. Returns the summary and the warnings, or the error.
pub fn check(sysfs: &FakeSysfs, text: impl AsRef<[u8]>) -> Result<(String, String), String> {
    let path = sysfs.root().join("config.json");
    std::fs::write(&path, text).unwrap();
    kubernetes::check(&path, Some(sysfs.root()))
        .map(|output| (output.summary, output.warnings.join("\n")))
        .map_err(|error| format!("{error:#}"))
}

/// Returns the devices that `selectors` give to a shared resource, as `--check` lists them.
pub fn selected(sysfs: &FakeSysfs, selectors: &Value) -> String {
    let (summary, _) = check(sysfs, config(json!({"selectors": selectors}))).unwrap();
    let devices = summary.split_once("each all of ").unwrap_or_default().1;
    devices.trim_end().to_owned()
}
