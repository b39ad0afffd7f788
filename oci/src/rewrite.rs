//! Rewrites a container's spec, so that it gets its RDMA devices through a proxy instead of the host's own nodes.
//!
//! With our proxy, a host process called the worker serves the container's grant: the devices that it may use, under a
//! policy. The spec gains that worker's mounts: its device nodes ("our nodes"), its filtered sysfs ("the view"), and
//! the library that the container's programs must preload.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use common::{NODES, RUN_DIRECTORY};
use grants::served::Served;
use grants::{Bind, Edits, PRELOAD_LIST};
use itertools::Itertools;
use oci_spec::runtime::{LinuxDevice, LinuxDeviceCgroup, LinuxDeviceType, Mount};
use ocispec::admission::Breach;
use ocispec::config::{self, Config, DEVICE_RULES, DEVICES, MOUNTS, SECCOMP};
use ocispec::host::HostRoot;
use ocispec::view_mounts::SpecMount;
use ocispec::{admission, device_rules, nvidia, seccomp};
use proxycore::policy::{Condition, Feature, Policy};
use serde_json::{Value, json};
use worker::{Manifest, NodeNumber, WindowGuard, conditions};

use crate::plan::Plan;
use crate::record::Mode;
use crate::requested::is_host_node;
use crate::runsc::native;
use crate::runtime::RuntimeKind;
use crate::{limits, preload};

/// A spec that is being rewritten according to a [`Plan`].
pub struct Rewrite<'a> {
    plan: &'a Plan,
    host: &'a HostRoot,
    /// The spec, with the changes so far.
    pub config: Config,
    /// Warnings for the user.
    pub notes: Vec<String>,
    /// The waived conditions of isolation that the container leaves unmet.
    pub breaches: Vec<Breach>,
    /// The contents for the container's `/etc/ld.so.preload`, if it is to get one.
    pub preload_list: Option<Vec<u8>>,
}

impl<'a> Rewrite<'a> {
    /// Makes all the changes and checks that need no worker, so that a bad spec is refused before one is started.
    /// `bundle` is the directory of the user's bundle.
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
            breaches: Vec::new(),
            preload_list: None,
        };
        this.make_paths_absolute(bundle)?;
        // Our proxy serves rdma_cm whether or not the spec lists it.
        if plan.taken_back.iter().any(|name| name != "rdma_cm") {
            this.notes.push(format!(
                "left out {}, since {} grants no device; if one of those was asked for, unset that variable",
                plan.taken_back.join(", "),
                nvidia::MOFED
            ));
        }
        let waived = policy.waived();
        if plan.joins_devices && !waived.contains(&Condition::PidNamespace) {
            let mut breaches = this.confine(policy)?;
            breaches.retain(|breach| breach.condition != Condition::PidNamespace);
            admission::enforce(&breaches, &waived)
                .context("it joins the pid namespace of a container with RDMA devices")?;
            this.notes.extend(breaches.iter().map(Breach::warning));
        }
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
        // With our proxy, the variables are set once the worker has named the devices.
        let env = this.config.list_mut("/process/env")?;
        if plan.mode == Mode::Native {
            preload::set_variables(env, &plan.device_names(), false);
        } else {
            this.preload_list = preload::merged_list(&this.config, bundle)?;
        }
        // A breach is a setting that would let the container past the proxy. Under runsc, programs do not call the
        // host's kernel themselves, so the device rules and the seccomp profile need no change.
        this.breaches = if plan.mode == Mode::Proxy {
            let namespace = this.config.namespace("mount")?;
            ensure!(
                namespace.is_some_and(|namespace| namespace.path.is_none()),
                "the container has no mount namespace of its own to put the devices in; add one to linux.namespaces"
            );
            this.confine(policy)?
        } else {
            let mut found = admission::breaches_under_runsc(&this.config)?;
            found.extend(plan.runsc.iter().flat_map(|setup| setup.breaches.clone()));
            found
        };
        admission::enforce(&this.breaches, &waived)?;
        this.notes.extend(this.breaches.iter().map(Breach::warning));
        if let Some(setup) = plan.runsc.as_ref().filter(|_| plan.mode == Mode::Native) {
            native::list_devices(&mut this.config, host, &plan.devices)?;
            let because = setup.native_because.as_deref();
            this.notes.extend(native::check_policy(policy, because)?);
            this.notes.extend(policy.stable_names.then(|| {
                "stable_names has no effect with runsc's own proxy; set `runsc_proxy = \"rdmaproxy\"` in runtime.toml".into()
            }));
        }
        if !limits::of(&this.config)?.is_empty() && plan.kind == RuntimeKind::Runsc {
            this.notes
                .push("runsc does not apply linux.resources.rdma".into());
        }
        Ok(this)
    }

    /// Adds the mounts and device rules for the grant that a worker serves in `served`, and describes in
    /// `manifest`. `preload_list` is the path at which the caller will store [`Self::preload_list`].
    pub fn add_grant(
        &mut self,
        served: &Served,
        manifest: &Manifest,
        preload_list: PathBuf,
    ) -> anyhow::Result<()> {
        let env = self.config.list_mut("/process/env")?;
        preload::set_variables(env, manifest.sandbox_names(), true);
        let covers = match self.plan.mode {
            Mode::Tunnel => &manifest.runsc_covers,
            _ => &manifest.covers,
        };
        let edits = Edits::new(served, manifest, covers);
        let (devices, mounts) = (edits.devices, edits.mounts);
        let (view, mut rest): (Vec<_>, Vec<_>) = mounts
            .into_iter()
            .partition(|bind| bind.container_path.starts_with("/sys"));
        rest.retain(|bind| bind.container_path != Path::new(PRELOAD_LIST));
        if self.preload_list.is_some() {
            rest.push(Bind::new(preload_list, PRELOAD_LIST));
        }

        if self.plan.mode == Mode::Tunnel {
            // runsc opens nothing for writing in a read-only mount, not even a device. So each node also gets a
            // writable mount of its own.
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
        let footprint = |mount: &Mount| SpecMount::of(mount, host);
        self.remove_mounts(|mount| footprint(mount).conflicts(&covers))?;
        // Each directory of the view is mounted right after the last mount that would hide it, so that the spec's
        // later mounts inside that directory stay visible.
        let existing: Vec<_> = self.config.mounts()?.iter().map(footprint).collect();
        let position = |bind: &Bind| {
            let last = (existing.iter()).rposition(|mount| mount.is_above(&bind.container_path));
            last.map_or(existing.len(), |index| index + 1)
        };
        let all = self.config.list_mut(MOUNTS)?;
        // Insert from the back, so that the positions that remain stay valid.
        for bind in view.iter().sorted_by_key(|bind| position(bind)).rev() {
            all.insert(position(bind), mount_entry(bind));
        }
        all.extend(rest.iter().map(mount_entry));

        let rules = self.config.device_rules()?;
        let host_numbers = self.plan.host_nodes.iter().map(|node| node.number);
        // If the rules still allow every device, deny the host's RDMA nodes one by one. Only a waiver
        // lets such a spec get this far.
        let open = host_numbers.filter(|_| device_rules::allow_all(&rules));
        let denials = open.map(|number| device_rules::rule(false, number));
        let ours = devices
            .iter()
            .map(|node| device_rules::rule(true, (node.major.into(), node.minor.into())));
        self.config
            .list_mut(DEVICE_RULES)?
            .extend(denials.chain(ours));
        Ok(())
    }

    /// Adds a hook that runs `rdmaproxy oci WORDS...` at `stage`. It goes after the engine's hooks, so that those
    /// have set up the network before ours run, and can read the shadow bundle before ours remove it.
    pub fn add_hook(&mut self, stage: &str, words: &[&str]) -> anyhow::Result<()> {
        let args = [&["rdmaproxy", "oci"], words].concat();
        let hook = json!({"path": std::env::current_exe()?, "args": args});
        self.config.list_mut(&format!("/hooks/{stage}"))?.push(hook);
        Ok(())
    }

    /// Adds the hook that keeps a runsc sandbox from opening host devices other than our `nodes`, by making its other
    /// mounts `nodev`. Does nothing unless the runtime is a runsc that needs it.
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

    /// Has the device rules and the seccomp profile deny what gets past the proxy, and returns the breaches that remain.
    fn confine(&mut self, policy: &Policy) -> anyhow::Result<Vec<Breach>> {
        self.deny_by_default()?;
        let denials = seccomp::Denials {
            netlink: !policy.features.has(Feature::RdmaNetlink),
            low_addresses: conditions::window_guard(policy) == WindowGuard::LowAddresses,
        };
        seccomp::confine(self.config.part_mut(SECCOMP)?, denials)?;
        let gaps = conditions::kernel_gaps();
        admission::breaches(&self.config, self.host, &self.plan.host_nodes, gaps)
    }

    /// Makes the root and the sources of bind mounts absolute, since the runtime will read the spec from another
    /// directory than `bundle`.
    fn make_paths_absolute(&mut self, bundle: &Path) -> anyhow::Result<()> {
        *self.config.part_mut("/root/path")? = serde_json::to_value(self.config.root(bundle)?)?;
        let mounts = self.config.mounts()?;
        for (entry, mount) in self.config.list_mut(MOUNTS)?.iter_mut().zip(&mounts) {
            if let Some(source) = config::bind_source(mount).filter(|source| source.is_relative()) {
                entry["source"] = serde_json::to_value(bundle.join(source))?;
            }
        }
        Ok(())
    }

    /// Removes the host's RDMA nodes from `linux.devices`, and the rules that allow them. Warns of each node that
    /// the container will not find at the path that the spec gave it.
    fn remove_host_nodes(&mut self) -> anyhow::Result<()> {
        let nodes = &self.plan.host_nodes;
        let is_hosts = |device: &LinuxDevice| is_host_node(device, nodes);
        for device in self.config.remove_from(DEVICES, is_hosts)? {
            let (path, number) = (device.path(), (device.major(), device.minor()));
            let node = nodes.iter().find(|node| node.number == number);
            let is_served = |name: &str| name == "rdma_cm" && self.plan.mode != Mode::Native;
            let note = match node.filter(|node| node.is_uverbs() || is_served(&node.name)) {
                Some(node) if node.path() == *path => continue,
                Some(node) => format!(
                    "{path:?} is at {}, where libibverbs looks for it",
                    node.path().display()
                ),
                None => format!("{path:?} is left out: it is not proxied"),
            };
            self.notes.push(note);
        }
        let is_for_rdma =
            |rule: &LinuxDeviceCgroup| rule.allow() && device_rules::is_for_rdma(rule, nodes);
        self.config.remove_from(DEVICE_RULES, is_for_rdma)?;
        Ok(())
    }

    /// Removes the mounts that would hide our nodes or our view, or show the host's nodes. `/dev/infiniband` must hold
    /// only our nodes: libfabric drops every device if it finds a node that it may not open. Fails if the spec also
    /// mounts a standing grant, one made beforehand by `rdmaproxy grant create`.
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

    /// Removes the mounts that `is_unwanted` selects, with a warning for each.
    fn remove_mounts(&mut self, is_unwanted: impl Fn(&Mount) -> bool) -> anyhow::Result<()> {
        for mount in self.config.remove_from(MOUNTS, is_unwanted)? {
            let destination = mount.destination();
            self.notes.push(format!(
                "the mount on {destination:?} is replaced: only the granted devices show"
            ));
        }
        Ok(())
    }

    /// Starts the device rules with one that denies everything, unless a rule covers all devices already. runc needs
    /// none, since it denies what no rule names. crun allows such a device if there is no rule at all, or on cgroup v1.
    /// A spec with no rules also gets one that allows each device that it lists, so that those stay usable.
    fn deny_by_default(&mut self) -> anyhow::Result<()> {
        let rules = self.config.device_rules()?;
        if self.plan.kind == RuntimeKind::Runc || rules.iter().any(device_rules::is_for_all) {
            return Ok(());
        }
        let mut first = vec![json!({"allow": false, "access": "rwm"})];
        if rules.is_empty() {
            // Type `p` is a FIFO, which has no device number.
            let has_number = |device: &&LinuxDevice| device.typ() != LinuxDeviceType::P;
            for device in self.config.devices()?.iter().filter(has_number) {
                first.push(serde_json::to_value(LinuxDeviceCgroup::from(device))?);
            }
        }
        self.config.list_mut(DEVICE_RULES)?.splice(0..0, first);
        Ok(())
    }
}

/// Converts a bind mount into an entry of the spec's `mounts`.
fn mount_entry(bind: &Bind) -> Value {
    json!({
        "destination": bind.container_path,
        "type": "bind",
        "source": bind.host_path,
        "options": bind.options(),
    })
}
