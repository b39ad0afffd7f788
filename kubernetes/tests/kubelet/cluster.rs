//! A cluster of one node: the real plugin, running between a fake kubelet, a fake sysfs and fake grants.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use kubernetes::{NodeResources, Plugin, PluginSettings};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use crate::fake_grants::{FakeGrant, FakeGrants, FakeHost};
use crate::fake_kubelet::FakeKubelet;
use crate::fake_sysfs::FakeSysfs;

/// Polls `condition` until it holds, and panics if that takes two minutes.
pub async fn wait_until(mut condition: impl FnMut() -> bool) {
    let poll = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), poll)
        .await
        .expect("the condition holds in time");
}

/// The plugin and its surroundings. All their files are in the fake sysfs's temporary directory.
pub struct Cluster {
    pub sysfs: FakeSysfs,
    pub kubelet: FakeKubelet,
    pub host: Arc<Mutex<FakeHost>>,
    /// How long the next plugin to start keeps a grant that the kubelet has never listed.
    pub grace_period: Duration,
    plugin: Option<JoinHandle<()>>,
}

impl Cluster {
    /// Starts the plugin with `resources` as its `configList`, and then the kubelet. Returns once the kubelet has the
    /// units of every resource.
    pub async fn start(sysfs: FakeSysfs, resources: Value) -> Cluster {
        let mut cluster = Cluster {
            kubelet: FakeKubelet::new(sysfs.root()),
            sysfs,
            host: Arc::default(),
            grace_period: Duration::from_secs(3600),
            plugin: None,
        };
        cluster.configure(&resources);
        cluster.restart_plugin().await;
        cluster.kubelet.restart();
        let count = resources.as_array().unwrap().len();
        wait_until(|| cluster.kubelet.state().units.len() == count).await;
        cluster
    }

    /// Returns the path of `name` in the cluster's directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.sysfs.root().join(name)
    }

    /// Atomically replaces the configuration file by one that has `resources` as its `configList`.
    pub fn configure(&self, resources: &Value) {
        let text = json!({"configList": resources}).to_string();
        fs::write(self.path("next.json"), text).unwrap();
        fs::rename(self.path("next.json"), self.path("config.json")).unwrap();
    }

    /// Makes a plugin without running it. That fails while another plugin has the state directory.
    pub fn open_plugin(&self) -> anyhow::Result<Plugin> {
        let root = self.sysfs.root();
        let settings = PluginSettings {
            kubelet_directory: root.to_owned(),
            device_plugins_directory: self.path("device-plugins"),
            state_directory: self.path("links"),
            poll_interval: Duration::from_millis(40),
            grace_period: self.grace_period,
        };
        let node = NodeResources::read(&self.path("config.json"), Some(root))?;
        let backend = FakeGrants {
            host: Arc::clone(&self.host),
            root: root.to_owned(),
        };
        Plugin::new(settings, node, Box::new(backend))
    }

    /// Stops the plugin if it runs, and starts another as soon as the first has released its lock.
    pub async fn restart_plugin(&mut self) {
        self.plugin.take().inspect(|plugin| plugin.abort());
        let mut plugin = None;
        wait_until(|| {
            plugin = self.open_plugin().ok();
            plugin.is_some()
        })
        .await;
        self.kubelet.state().units.clear();
        self.plugin = plugin.map(|plugin| tokio::spawn(plugin.run()));
    }

    /// Waits until the plugin has acted on the current list of pods. It asks for that list only while it has a grant.
    pub async fn settle(&self) {
        let before = self.kubelet.state().list_calls;
        wait_until(|| self.kubelet.state().list_calls >= before + 3).await;
    }

    /// Returns the grant that an allocation's link points at, if both exist.
    pub fn grant_behind(&self, link: &Path) -> Option<FakeGrant> {
        let target = fs::read_link(link).ok()?;
        let host = self.host.lock();
        let mut grants = host.grants.iter();
        grants.find(|grant| target.ends_with(&grant.name)).cloned()
    }
}
