//! Carries out the plan for a container that is being created: starts the worker process that serves its grant (its
//! devices, under a policy), and writes its shadow bundle (the directory that the runtime gets in place of the user's
//! bundle).

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use common::{files, logs};
use itertools::Itertools;
use ocispec::admission::Breach;
use ocispec::config::Config;
use ocispec::host::{HostNode, HostRoot, INFINIBAND_MAJOR};
use proxycore::policy::{Feature, Policy};
use sysfsfs::{Device, View, ViewOptions};
use worker::status::origin::PolicySource;
use worker::status::{Workload, waived};
use worker::{Manifest, Mounts, NodeNumber, SeccompSource, Spec, WindowGuard, conditions};

use crate::command_line::{BUNDLE, CONFIG, CommandLine};
use crate::limits;
use crate::names::unique_name;
use crate::plan::Plan;
use crate::record::{AddressRestore, ContainerRecord, Mode};
use crate::rewrite::Rewrite;
use crate::runtime::RuntimeKind;
use crate::shadow::Shadow;

/// A container that is being created, and whose spec the wrapper rewrites.
pub struct NewContainer {
    /// The absolute path of the user's bundle.
    pub bundle: PathBuf,
    /// The spec from which the plan was made.
    pub config: Config,
    /// What the container is to get.
    pub plan: Plan,
    /// The policy for the container's devices, or the default one if it gets none.
    pub policy: Policy,
    /// What the policy was read from.
    pub policy_source: Option<PolicySource>,
    /// Whether the devices and the policy are those of a standing grant, which runsc cannot use as it is.
    pub replaces_grant: bool,
    /// The container's names in Kubernetes.
    pub workload: Workload,
    /// Whether the runtime starts the container without a separate `start` command.
    pub starts_at_once: bool,
}

impl NewContainer {
    /// Starts or joins the grant, if the container needs one, and writes the shadow bundle. With `trace`, the
    /// worker logs every call.
    pub fn prepare(&self, host: &HostRoot, shadow: &Shadow, trace: bool) -> anyhow::Result<()> {
        let mut grant_name = shadow.name.clone();
        let (rewrite, record) = self.rewrite(host, shadow, |name, breaches| {
            grant_name = name.to_owned();
            if self.plan.new_network.is_some() {
                shadow.make_network()?;
            }
            let spec = Spec {
                writes_filter: true,
                trace,
                policy_source: self.policy_source.clone(),
                workload: self.workload.clone(),
                network: self.plan.network.clone(),
                gvisor: (self.plan.runsc.as_ref()).and_then(|setup| setup.gvisor.clone()),
                ..Spec::new(
                    name.to_owned(),
                    self.plan.device_names(),
                    self.policy.clone(),
                    SeccompSource::Verified,
                )
            };
            let grant = grants::hold(&spec, self.plan.pod.is_some())?;
            waived::record(&grant.manifest.instance, breaches)?;
            grant.open_to_root_of(&self.config.list("/linux/gidMappings")?)?;
            Ok(grant.manifest)
        })?;
        shadow.write_record(&record)?;
        if let Some(list) = &rewrite.preload_list {
            files::replace(&shadow.preload_list(), list, 0o444)?;
            Mounts::label_alike(&shadow.preload_list());
        }
        shadow.write_config(&rewrite.config)?;
        for note in &rewrite.notes {
            tracing::warn!("{note}");
            logs::note(&grant_name, note);
        }
        Ok(())
    }

    /// Points the command line at the shadow bundle, and adds the global flags that runsc needs.
    pub fn redirect(&self, line: &mut CommandLine, shadow: &Shadow) {
        // Make these paths absolute. The runtime changes into the bundle's directory, which is now another one.
        let here = std::env::current_dir().unwrap_or_default();
        for (name, base) in [("console-socket", &self.bundle), ("pid-file", &here)] {
            if let Some(path) = line.option(&[name]).filter(|path| is_relative(path)) {
                line.set_option(&[name], base.join(path));
            }
        }
        if line.option(CONFIG).is_some() {
            line.set_option(CONFIG, shadow.config());
        }
        line.set_option(BUNDLE, &shadow.directory);
        for flag in self.plan.runsc.iter().flat_map(|setup| &setup.flags) {
            line.add_global(flag);
        }
    }

    /// Builds the rewritten spec and the container's record, and stores neither. If the container needs a grant,
    /// `serve` is called once the spec has passed its checks, with the grant's name and the waived conditions that are
    /// unmet. It returns the worker's manifest, which lists what it serves.
    pub fn rewrite<'a>(
        &'a self,
        host: &'a HostRoot,
        shadow: &Shadow,
        serve: impl FnOnce(&str, &[Breach]) -> anyhow::Result<Manifest>,
    ) -> anyhow::Result<(Rewrite<'a>, ContainerRecord)> {
        let plan = &self.plan;
        let mut rewrite =
            Rewrite::new(self.config.clone(), &self.bundle, plan, host, &self.policy)?;
        let has_grant = matches!(plan.mode, Mode::Proxy | Mode::Tunnel);
        let grant = has_grant.then(|| self.grant_name(shadow)).transpose()?;
        // The container itself must keep the grant alive if it is needed after `create`: runsc binds a pod member's
        // mounts only at `start`, and another container of the pod may join at any time.
        let must_hold = plan.mode == Mode::Tunnel || plan.pod.is_some();
        let runsc = plan.runsc.as_ref();
        let stage = match self.starts_at_once {
            true => AddressRestore::AfterHooks,
            false => AddressRestore::AtStart { gofer: None },
        };
        let mut record = ContainerRecord {
            version: ContainerRecord::VERSION,
            bundle: self.bundle.clone(),
            mode: plan.mode,
            devices: plan.device_names(),
            holds: grant.clone().filter(|_| must_hold),
            // runc applies the limits itself, and under runsc they are not applied at all.
            limits: match plan.kind {
                RuntimeKind::Other => limits::of(&self.config)?,
                RuntimeKind::Runc | RuntimeKind::Runsc => Default::default(),
            },
            netdevs: plan.netdevs.clone(),
            lender: None,
            sandbox: runsc.map(|setup| setup.sandbox.clone()),
            flags: runsc.map(|setup| setup.flags.clone()).unwrap_or_default(),
            addresses: (runsc.filter(|setup| setup.takes_addresses)).map(|_| stage),
        };
        if plan.mode != Mode::Confined {
            rewrite.add_hook("createRuntime", &["created", &shadow.name])?;
        }
        rewrite.add_hook("poststop", &["stopped", &shadow.name])?;
        let mut nodes = Vec::new();
        if let Some(name) = &grant {
            let manifest = serve(name, &rewrite.breaches)?;
            rewrite.add_grant(&grants::served(name), &manifest, shadow.preload_list())?;
            record.devices = manifest.sandbox_names().to_vec();
            nodes = manifest.nodes;
        }
        rewrite.add_nodev_hook(&nodes)?;
        Ok((rewrite, record))
    }

    /// Returns the name of the container's grant. The containers of a pod that have the same devices share one
    /// grant. The name also depends on the pod's gVisor sandbox, or else on its network namespace, so a forged
    /// annotation cannot lead to another pod's grant.
    fn grant_name(&self, shadow: &Shadow) -> anyhow::Result<String> {
        let Some(pod) = &self.plan.pod else {
            return Ok(shadow.name.clone());
        };
        let joined = self.config.namespace("network")?;
        let network = joined.and_then(|namespace| namespace.path?.metadata().ok());
        let network = network.map_or(0, |file| file.ino()).to_le_bytes();
        let sandbox = match &self.plan.runsc {
            Some(setup) => setup.sandbox.root.as_bytes(),
            None => &network,
        };
        let describe = |device: &Device| format!("{device:?} {:?}", device.uverbs());
        let devices: String = self.plan.devices.iter().map(describe).collect();
        let mut parts = vec![pod.as_bytes(), devices.as_bytes(), sandbox];
        // The standing grants of a pod's containers may have different policies.
        let policy = serde_json::to_vec(&self.policy)?;
        parts.extend(self.replaces_grant.then_some(policy.as_slice()));
        Ok(unique_name(&format!("pod-{pod}"), &parts))
    }

    /// Builds, for a preview, the manifest that a worker would return for the grant `name`. The minors of the nodes
    /// are placeholders, since a worker picks them at random.
    pub fn predicted_manifest(&self, host: &HostRoot, name: &str) -> anyhow::Result<Manifest> {
        /// The lowest minor that a worker gives a node.
        const FIRST_MINOR: u32 = 1 << 16;
        let sysfs = host.sysfs(self.plan.network.as_deref())?;
        let mut devices = sysfs.select(&self.plan.device_names())?;
        if self.policy.stable_names {
            devices = sysfsfs::with_stable_names(devices);
        }
        let host_names = devices.iter().map(Device::name).map_into().collect();
        let stable_names = devices.iter().filter_map(Device::stable_name);
        let stable_names = stable_names.map_into().collect();
        let uverbs = devices.iter().filter_map(Device::uverbs);
        let mut names: Vec<_> = uverbs.map(|node| node.name.clone()).collect();
        let is_rdma_cm = |node: &HostNode| node.name == "rdma_cm";
        if self.policy.features.has(Feature::RdmaCm) && self.plan.host_nodes.iter().any(is_rdma_cm)
        {
            names.push("rdma_cm".to_owned());
        }
        let nodes = names.into_iter().zip(FIRST_MINOR..);
        let major = u32::try_from(INFINIBAND_MAJOR)?;
        let nodes = nodes.map(|(name, minor)| NodeNumber { name, major, minor });
        let nodes = nodes.collect();
        let view = View::new(sysfs, devices, ViewOptions::default())?;
        Ok(Manifest {
            version: Manifest::VERSION,
            instance: name.to_owned(),
            worker_pid: 0,
            devices: host_names,
            stable_names,
            nodes,
            covers: view.covers(),
            runsc_covers: view.covers_for_runsc(),
            shows_netlink: self.policy.features.has(Feature::RdmaNetlink),
            has_low_windows: self.plan.mode == Mode::Proxy
                && conditions::window_guard(&self.policy) == WindowGuard::LowAddresses,
        })
    }
}

/// Whether `path` is relative and not empty. An empty value means that the option is unset.
fn is_relative(path: &Path) -> bool {
    !matches!(path.as_os_str().as_bytes(), [] | [b'/', ..])
}
