//! Turns a spec that names the host's nodes into one that uses a grant.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use common::{NODES, RUN_DIRECTORY};
use grants::served::Served;
use grants::{Bind, Edits, PRELOAD_LIST};
use oci_spec::runtime::{LinuxDevice, LinuxDeviceCgroup, LinuxDeviceType, Mount};
use ocispec::config::{self, Config, DEVICE_RULES, DEVICES, MOUNTS, SECCOMP};
use ocispec::host::HostRoot;
use ocispec::view_mounts::Footprint;
use ocispec::{admission, device_rules, seccomp};
use proxycore::policy::{Feature, Policy};
use serde_json::{Value, json};
use worker::{Manifest, NodeNumber};

use crate::plan::{Mode, Plan, is_host_node};
use crate::runsc::native;
use crate::runtime::Kind;
use crate::{limits, preload};

pub struct Rewrite<'a> {
    plan: &'a Plan,
    host: &'a HostRoot,
    pub config: Config,
    /// What the user should know.
    pub notes: Vec<String>,
    /// For the container's `/etc/ld.so.preload`.
    pub preload_list: Option<Vec<u8>>,
}

impl<'a> Rewrite<'a> {
    /// Does all that needs no worker, so that a spec is refused before one has been started.
    pub fn new(
        config: Config,
        bundle: &Path,
        plan: &'a Plan,
        host: &'a HostRoot,
        policy: &Policy,
    ) -> anyhow::Result<Self> {
        let mut this = Rewrite {
            plan,
            host,
            config,
            notes: (plan.runsc.iter())
                .flat_map(|setup| setup.notes.clone())
                .collect(),
            preload_list: None,
        };
        this.anchor_paths(bundle)?;
        if !plan.mode.has_devices() {
            return Ok(this);
        }
        if let Some(path) = &plan.new_network {
            let namespaces = this.config.list_mut("/linux/namespaces")?.iter_mut();
            for namespace in namespaces.filter(|namespace| namespace["type"] == "network") {
                namespace["path"] = serde_json::to_value(path)?;
            }
        }
        this.remove_host_nodes()?;
        this.remove_hiding_mounts()?;
        let preloads = plan.mode != Mode::Native;
        preload::set_variables(
            this.config.list_mut("/process/env")?,
            &plan.device_names(),
            preloads,
        );
        if preloads {
            this.preload_list = preload::merged_list(&this.config, bundle)?;
        }
        let breaches = if plan.mode == Mode::Proxy {
            ensure!(
                this.config
                    .namespace("mount")?
                    .is_some_and(|namespace| namespace.path.is_none()),
                "the container has no mount namespace of its own to put the devices in; add one to linux.namespaces"
            );
            this.deny_by_default()?;
            let hides_netlink = !policy.features.has(Feature::RdmaNetlink);
            seccomp::confine(this.config.part_mut(SECCOMP)?, hides_netlink)?;
            admission::breaches(&this.config, host, &plan.host_nodes)?
        } else {
            let mut found = admission::breaches_under_runsc(&this.config)?;
            found.extend(plan.runsc.iter().flat_map(|setup| setup.breaches.clone()));
            found
        };
        this.notes
            .extend(admission::judge(breaches, policy.isolation)?);
        if let Some(setup) = plan.runsc.as_ref().filter(|_| plan.mode == Mode::Native) {
            native::list_devices(&mut this.config, host, &plan.devices)?;
            let because = setup.native_because.as_deref();
            this.notes.extend(native::check_policy(policy, because)?);
        }
        if !limits::of(&this.config)?.is_empty() && plan.kind == Kind::Runsc {
            this.notes
                .push("runsc does not apply linux.resources.rdma".into());
        }
        Ok(this)
    }

    /// `preload_list` is where [`Self::preload_list`] will be stored.
    pub fn add_grant(
        &mut self,
        served: &Served,
        manifest: &Manifest,
        preload_list: PathBuf,
    ) -> anyhow::Result<()> {
        let covers = match self.plan.mode {
            Mode::Tunnel => &manifest.runsc_covers,
            _ => &manifest.covers,
        };
        let Edits {
            devices, mounts, ..
        } = Edits::new(served, manifest, covers);
        let (view, mut rest): (Vec<_>, Vec<_>) = mounts
            .into_iter()
            .partition(|bind| bind.container_path.starts_with("/sys"));
        rest.retain(|bind| bind.container_path != Path::new(PRELOAD_LIST));
        if self.preload_list.is_some() {
            rest.push(Bind::new(preload_list, PRELOAD_LIST));
        }

        if self.plan.mode == Mode::Tunnel {
            // runsc opens nothing for writing in a read-only mount, not even a device.
            rest.extend(devices.iter().map(|node| Bind {
                read_only: false,
                ..Bind::new(node.host_path.clone(), &node.container_path)
            }));
        }

        let covers: Vec<_> = view
            .iter()
            .map(|bind| bind.container_path.clone())
            .collect();
        let host = self.host;
        let footprint = |mount: &Mount| Footprint::of(mount, host);
        self.remove_mounts(|mount| footprint(mount).conflicts(&covers))?;
        // Each directory of the view follows the last mount that would cover it, so those below it stay on top.
        let existing: Vec<_> = self.config.mounts()?.iter().map(footprint).collect();
        let place = |bind: &Bind| {
            let last = (existing.iter()).rposition(|mount| mount.is_above(&bind.container_path));
            last.map_or(existing.len(), |index| index + 1)
        };
        let mut view: Vec<_> = view.iter().map(|bind| (place(bind), mount(bind))).collect();
        view.sort_by_key(|(place, _)| *place);
        let all = self.config.list_mut(MOUNTS)?;
        for (place, entry) in view.into_iter().rev() {
            all.insert(place, entry);
        }
        all.extend(rest.iter().map(mount));

        let rules = self.config.device_rules()?;
        let host_numbers = self.plan.host_nodes.iter().map(|node| node.number);
        // Only best-effort isolation comes here with rules that are still open.
        let open = host_numbers.filter(|_| {
            rules
                .iter()
                .rfind(|rule| device_rules::is_for_all(rule))
                .is_some_and(|rule| rule.allow())
        });
        let denials = open.map(|number| device_rules::rule(false, number));
        let ours = devices
            .iter()
            .map(|node| device_rules::rule(true, (node.major.into(), node.minor.into())));
        self.config
            .list_mut(DEVICE_RULES)?
            .extend(denials.chain(ours));
        Ok(())
    }

    /// Ours run last, so the engine's have set up the network, and can read the bundle to the end.
    pub fn add_hook(&mut self, stage: &str, words: &[&str]) -> anyhow::Result<()> {
        let args = [&["rdmaproxy", "oci"], words].concat();
        let hook = json!({"path": std::env::current_exe()?, "args": args});
        self.config.list_mut(&format!("/hooks/{stage}"))?.push(hook);
        Ok(())
    }

    /// Adds the hook that closes every host device to a runsc sandbox but our `nodes`, if runsc needs it.
    pub fn add_nodev_hook(&mut self, nodes: &[NodeNumber]) -> anyhow::Result<()> {
        let Some(others) = (self.plan.runsc.as_ref()).and_then(|setup| setup.nodev.as_ref()) else {
            return Ok(());
        };
        let ours = nodes.iter().map(|node| Path::new(NODES).join(&node.name));
        let others = others.iter().filter(|path| !path.starts_with(NODES));
        let root = self.config.get("/root/path")?;
        let paths = [root].into_iter().chain(ours).chain(others.cloned());
        let paths: Vec<PathBuf> = paths.collect();
        let paths = paths.iter().filter_map(|path| path.to_str());
        let words: Vec<_> = ["nodev", "--"].into_iter().chain(paths).collect();
        self.add_hook("createContainer", &words)
    }

    /// The spec will be read from another directory.
    fn anchor_paths(&mut self, bundle: &Path) -> anyhow::Result<()> {
        *self.config.part_mut("/root/path")? = serde_json::to_value(self.config.root(bundle)?)?;
        let mounts = self.config.mounts()?;
        for (entry, mount) in self.config.list_mut(MOUNTS)?.iter_mut().zip(&mounts) {
            if let Some(source) = config::bind_source(mount).filter(|source| source.is_relative()) {
                entry["source"] = serde_json::to_value(bundle.join(source))?;
            }
        }
        Ok(())
    }

    fn remove_host_nodes(&mut self) -> anyhow::Result<()> {
        let nodes = &self.plan.host_nodes;
        for device in self
            .config
            .remove_from(DEVICES, |device| is_host_node(device, nodes))?
        {
            let (path, number) = (device.path(), (device.major(), device.minor()));
            let node = nodes.iter().find(|node| node.number == number);
            let is_served = |name: &str| name == "rdma_cm" && self.plan.mode != Mode::Native;
            match node.filter(|node| node.is_uverbs() || is_served(&node.name)) {
                Some(node) if node.path() == *path => {}
                Some(node) => self.notes.push(format!(
                    "{path:?} is at {}, where libibverbs looks for it",
                    node.path().display()
                )),
                None => self
                    .notes
                    .push(format!("{path:?} is left out: it is not proxied")),
            }
        }
        let is_for_rdma =
            |rule: &LinuxDeviceCgroup| rule.allow() && device_rules::is_for_rdma(rule, nodes);
        self.config.remove_from(DEVICE_RULES, is_for_rdma)?;
        Ok(())
    }

    /// Nodes that are listed but denied make libfabric drop every device, so the directory is ours alone.
    fn remove_hiding_mounts(&mut self) -> anyhow::Result<()> {
        let grants = Path::new(RUN_DIRECTORY).join("grants");
        let uses_a_grant = |mount: &Mount| {
            config::destination(mount) == Path::new(NODES)
                && config::bind_source(mount).is_some_and(|source| source.starts_with(&grants))
        };
        ensure!(
            !self.config.mounts()?.iter().any(uses_a_grant),
            "the spec has a standing grant and also the host's own nodes; drop /dev/infiniband from its devices"
        );
        let hides_ours = |mount: &Mount| {
            let destination = config::destination(mount);
            destination.starts_with(NODES)
                || destination
                    .to_string_lossy()
                    .starts_with("/sys/class/infiniband")
                || destination == Path::new("/sys/class")
                || config::bind_source(mount).is_some_and(|source| source.starts_with(NODES))
        };
        self.remove_mounts(hides_ours)
    }

    fn remove_mounts(&mut self, is_unwanted: impl Fn(&Mount) -> bool) -> anyhow::Result<()> {
        for mount in self.config.remove_from(MOUNTS, is_unwanted)? {
            let destination = mount.destination();
            self.notes.push(format!(
                "the mount on {destination:?} is replaced: only the granted devices show"
            ));
        }
        Ok(())
    }

    /// runc denies what no rule names. crun does not, when there is no rule at all or on cgroup v1.
    fn deny_by_default(&mut self) -> anyhow::Result<()> {
        let rules = self.config.device_rules()?;
        if self.plan.kind == Kind::Runc || rules.iter().any(device_rules::is_for_all) {
            return Ok(());
        }
        let mut first = vec![json!({"allow": false, "access": "rwm"})];
        if rules.is_empty() {
            let has_number = |device: &&LinuxDevice| device.typ() != LinuxDeviceType::P;
            for device in self.config.devices()?.iter().filter(has_number) {
                first.push(serde_json::to_value(LinuxDeviceCgroup::from(device))?);
            }
        }
        self.config.list_mut(DEVICE_RULES)?.splice(0..0, first);
        Ok(())
    }
}

fn mount(bind: &Bind) -> Value {
    json!({
        "destination": bind.container_path,
        "type": "bind",
        "source": bind.host_path,
        "options": bind.options(),
    })
}
