//! What stands between an engine and the real runtime.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use common::{files, logs};
use grants::policy_file;
use ocispec::config::{self, Config};
use ocispec::host::{HostRoot, INFINIBAND_MAJOR};
use proxycore::policy::{Feature, Policy};
use serde_json::{Value, json};
use sysfsfs::{View, ViewOptions};
use worker::{Manifest, NodeNumber, SeccompSource, Spec};

use crate::command_line::{BUNDLE, CommandLine};
use crate::plan::{Mode, Plan};
use crate::rewrite::Rewrite;
use crate::runsc::addresses::{self, Stage};
use crate::runsc::native;
use crate::runtime::{Kind, Runtime};
use crate::settings::Settings;
use crate::shadow::{self, Record, Shadow, unique_name};
use crate::{creator, limits, preload};

/// crun's.
const CONFIG: &[&str] = &["config", "f"];
const PROCESS: &[&str] = &["process", "p"];
const RESOURCES: &[&str] = &["resources", "r"];

/// The wrapper's own flags. Each that is unset falls back to `runtime.toml`, and then to a default.
pub struct Options {
    /// The real runtime, by name or path.
    pub runtime: Option<PathBuf>,
    /// The wrapper's settings file.
    pub settings: Option<PathBuf>,
    /// The policy file.
    pub policy: Option<PathBuf>,
    /// Whether every call is written to the grant's log.
    pub trace: bool,
}

pub struct Wrapper {
    options: Options,
    runtime: Runtime,
    host: HostRoot,
    line: CommandLine,
}

/// A container that gets something from us.
struct Job {
    bundle: PathBuf,
    config: Config,
    plan: Plan,
    policy: Policy,
    /// Whether the runtime starts it without a separate `start`.
    starts_at_once: bool,
}

impl Wrapper {
    pub fn new(options: Options, host: HostRoot, line: CommandLine) -> anyhow::Result<Wrapper> {
        let name = match options.runtime.clone().or_else(|| creator::recall(&line)) {
            Some(name) => Some(name),
            None => Settings::load(options.settings.as_deref())?.runtime,
        };
        Ok(Wrapper {
            runtime: Runtime::find(name.as_deref())?,
            options,
            host,
            line,
        })
    }

    /// Becomes the runtime, so the engine's signals, descriptors and terminal are the runtime's own.
    pub fn run(mut self) -> anyhow::Result<()> {
        if self.options.runtime.is_none() {
            creator::note(&self.line, &self.runtime)?;
        }
        if let Some(shadow) = self.shadow() {
            match shadow.record().unwrap_or_default() {
                Some(record) if !self.creates(&record) => self.follow_up(&shadow, record)?,
                _ if self.line.creates_a_container() => self.create(&shadow)?,
                _ if self.line.command() == Some("checkpoint") => refuse_checkpoint(&shadow.name)?,
                _ => {}
            }
        }
        let error = Command::new(&self.runtime.path)
            .args(&self.line.words)
            .exec();
        Err(error).with_context(|| format!("cannot run {}", self.runtime.path.display()))
    }

    /// What [`Self::run`] would do for a `create`. Nothing is started.
    pub fn preview(mut self) -> anyhow::Result<Value> {
        let shadow = self.shadow().context("no container is named")?;
        let (mode, notes, config) = match self.job()? {
            None => (json!("untouched"), Vec::new(), self.read_config()?.1),
            Some(job) => {
                let host = &self.host;
                let (rewrite, _) =
                    job.rewrite(host, &shadow, |name| job.imagined_manifest(host, name))?;
                redirect(&mut self.line, &job, &shadow);
                (json!(job.plan.mode), rewrite.notes, rewrite.config)
            }
        };
        let command = std::iter::once(self.runtime.path.as_os_str())
            .chain(self.line.words.iter().map(AsRef::as_ref));
        let command: Vec<_> = command.map(|word| word.to_string_lossy()).collect();
        Ok(
            json!({"version": 1, "mode": mode, "command": command, "notes": notes, "config": config.0}),
        )
    }

    fn shadow(&self) -> Option<Shadow> {
        Some(Shadow::of(self.line.id()?, self.line.global("root")))
    }

    /// Whether the command makes a new container of a recorded one's id. runsc also restores into one that exists.
    fn creates(&self, record: &Record) -> bool {
        let restores_into_it = || {
            let id = self.line.id().unwrap_or_default();
            self.line.command() == Some("restore")
                && record.sandbox.is_some()
                && self.runtime.has_container(self.line.globals(), id)
        };
        self.line.creates_a_container() && !restores_into_it()
    }

    fn create(&mut self, shadow: &Shadow) -> anyhow::Result<()> {
        if shadow.directory.exists() {
            let id = self.line.id().unwrap_or_default();
            ensure!(
                !self.runtime.has_container(self.line.globals(), id),
                "the container {id:?} exists; delete it, or choose another id"
            );
            shadow.remove()?;
        }
        let Some(job) = self.job()? else {
            return Ok(());
        };
        // A rootless engine can keep no record, and none of its containers can get a device.
        if job.plan.mode == Mode::PodRoot && !shadow::can_be_made() {
            return Ok(());
        }
        self.refuse_restore(job.plan.mode)?;
        self.prepare(&job, shadow)
            .inspect_err(|_| drop(shadow.remove()))?;
        redirect(&mut self.line, &job, shadow);
        Ok(())
    }

    /// Starts the worker, and fills the shadow bundle.
    fn prepare(&self, job: &Job, shadow: &Shadow) -> anyhow::Result<()> {
        let mut grant_name = shadow.name.clone();
        let (rewrite, record) = job.rewrite(&self.host, shadow, |name| {
            grant_name = name.to_owned();
            if job.plan.new_network.is_some() {
                shadow.make_network()?;
            }
            let spec = Spec {
                writes_filter: true,
                trace: self.options.trace,
                network: job.plan.network.clone(),
                gvisor: (job.plan.runsc.as_ref()).and_then(|setup| setup.gvisor.clone()),
                ..Spec::new(
                    name.to_owned(),
                    job.plan.device_names(),
                    job.policy.clone(),
                    SeccompSource::Verified,
                )
            };
            let grant = grants::hold(&spec, job.plan.pod.is_some())?;
            grant.open_to_root_of(&job.config.list("/linux/gidMappings")?)?;
            Ok(grant.manifest)
        })?;
        shadow.write_record(&record)?;
        if let Some(list) = &rewrite.preload_list {
            files::replace(&shadow.preload_list(), list, 0o444)?;
        }
        shadow.write_config(&rewrite.config)?;
        for note in &rewrite.notes {
            tracing::warn!("{note}");
            logs::note(&grant_name, note);
        }
        Ok(())
    }

    /// Any other command on a container of ours.
    fn follow_up(&mut self, shadow: &Shadow, mut record: Record) -> anyhow::Result<()> {
        if record.mode == Mode::Native {
            self.line.add_global(native::FLAG);
        }
        for flag in &record.flags {
            self.line.add_global(flag);
        }
        self.refuse_restore(record.mode)?;
        match (self.line.command(), record.addresses) {
            (Some("checkpoint"), _) => {
                let sandbox = record.sandbox.as_ref();
                refuse_checkpoint(sandbox.map_or(&shadow.name, |sandbox| &sandbox.root))?;
            }
            (Some("update"), _) if record.mode == Mode::Proxy => self.keep_device_rules(shadow)?,
            (Some("start" | "restore"), Some(Stage::AtStart { gofer })) => {
                addresses::start_keeping(shadow, std::process::id(), gofer)?;
                record.addresses = Some(Stage::Started);
                shadow.write_record(&record)?;
            }
            _ => {}
        }
        // An engine makes the process from its own spec, not from ours.
        let is_exec = self.line.command() == Some("exec") && record.mode.has_devices();
        if let Some(path) = self.line.option(PROCESS).filter(|_| is_exec) {
            let mut process = Config::read(&path)?;
            preload::set_variables(
                process.list_mut("/env")?,
                &record.devices,
                record.mode != Mode::Native,
            );
            self.line.set_option(PROCESS, shadow.write_input(&process)?);
        }
        Ok(())
    }

    /// An engine makes an `update` from its own spec. crun would apply that spec's device rules, which allow the
    /// host's nodes and not ours; runc ignores them.
    fn keep_device_rules(&mut self, shadow: &Shadow) -> anyhow::Result<()> {
        let Some(path) = self.line.option(RESOURCES) else {
            return Ok(());
        };
        let mut resources = match path == Path::new("-") {
            true => Config::read_from(std::io::stdin(), "standard input")?,
            false => Config::read(&path)?,
        };
        if let Some(keys) = resources.0.as_object_mut() {
            keys.retain(|key, _| !key.eq_ignore_ascii_case("devices"));
        }
        self.line
            .set_option(RESOURCES, shadow.write_input(&resources)?);
        Ok(())
    }

    fn refuse_restore(&self, mode: Mode) -> anyhow::Result<()> {
        ensure!(
            self.line.command() != Some("restore") || mode != Mode::Tunnel,
            "runsc cannot restore a container with RDMA devices: their state is in no checkpoint; start it anew"
        );
        Ok(())
    }

    fn read_config(&self) -> anyhow::Result<(PathBuf, Config)> {
        let bundle = self.line.bundle();
        let bundle = bundle
            .canonicalize()
            .with_context(|| format!("cannot open the bundle {}", bundle.display()))?;
        let file = match self.line.option(CONFIG) {
            Some(file) => file,
            None => bundle.join(config::FILE_NAME),
        };
        Ok((bundle, Config::read(&file)?))
    }

    fn job(&self) -> anyhow::Result<Option<Job>> {
        let (bundle, config) = self.read_config()?;
        let settings = || Settings::load(self.options.settings.as_deref());
        let planned = Plan::new(&config, &self.host, &self.runtime, &self.line, settings)?;
        let Some((plan, settings)) = planned else {
            return Ok(None);
        };
        let policy = match plan.mode.has_devices() {
            true => policy_file::load(
                self.options
                    .policy
                    .as_deref()
                    .or(settings.policy.as_deref()),
            )?,
            false => Policy::default(),
        };
        Ok(Some(Job {
            bundle,
            config,
            plan,
            policy,
            starts_at_once: self.line.command() != Some("create"),
        }))
    }
}

impl Job {
    /// `serve` provides the grant of the name that it is given.
    fn rewrite<'a>(
        &'a self,
        host: &'a HostRoot,
        shadow: &Shadow,
        serve: impl FnOnce(&str) -> anyhow::Result<Manifest>,
    ) -> anyhow::Result<(Rewrite<'a>, Record)> {
        let plan = &self.plan;
        let mut rewrite =
            Rewrite::new(self.config.clone(), &self.bundle, plan, host, &self.policy)?;
        let has_grant = matches!(plan.mode, Mode::Proxy | Mode::Tunnel);
        let grant = has_grant.then(|| self.grant_name(shadow)).transpose()?;
        // runsc binds a pod member's mounts only at `start`, and a sibling may come at any time.
        let must_hold = plan.mode == Mode::Tunnel || plan.pod.is_some();
        let runsc = plan.runsc.as_ref();
        let stage = match self.starts_at_once {
            true => Stage::AfterHooks,
            false => Stage::AtStart { gofer: None },
        };
        let record = Record {
            version: Record::VERSION,
            bundle: self.bundle.clone(),
            mode: plan.mode,
            devices: plan.device_names(),
            holds: grant.clone().filter(|_| must_hold),
            limits: match plan.kind {
                Kind::Other => limits::of(&self.config)?,
                Kind::Runc | Kind::Runsc => Default::default(),
            },
            netdevs: plan.netdevs.clone(),
            lender: None,
            sandbox: runsc.map(|setup| setup.sandbox.clone()),
            flags: runsc.map(|setup| setup.flags.clone()).unwrap_or_default(),
            addresses: (runsc.filter(|setup| setup.takes_addresses)).map(|_| stage),
        };
        if record.holds.is_some()
            || record.sandbox.is_some()
            || !record.limits.is_empty()
            || !record.netdevs.is_empty()
        {
            rewrite.add_hook("createRuntime", &["created", &shadow.name])?;
        }
        rewrite.add_hook("poststop", &["stopped", &shadow.name])?;
        let mut nodes = Vec::new();
        if let Some(name) = &grant {
            let manifest = serve(name)?;
            rewrite.add_grant(&grants::served(name), &manifest, shadow.preload_list())?;
            nodes = manifest.nodes;
        }
        rewrite.add_nodev_hook(&nodes)?;
        Ok((rewrite, record))
    }

    /// The containers of a pod that have the same devices share one. The pod's gVisor sandbox, or else its
    /// network namespace, is part of the name, so an annotation alone leads to no other pod's grant.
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
        let nodes = self
            .plan
            .devices
            .iter()
            .map(|device| format!("{device:?} {:?}", device.uverbs()));
        let devices = nodes.collect::<String>();
        let parts = [pod.as_bytes(), devices.as_bytes(), sandbox];
        Ok(unique_name(&format!("pod-{pod}"), &parts))
    }

    /// What a worker would answer, but for its nodes' minors, which it draws at random.
    fn imagined_manifest(&self, host: &HostRoot, name: &str) -> anyhow::Result<Manifest> {
        let sysfs = host.sysfs(self.plan.network.as_deref())?;
        let devices = sysfs.select(&self.plan.device_names())?;
        let names = devices
            .iter()
            .filter_map(|device| Some(device.uverbs()?.name.clone()));
        let rdma_cm = self
            .plan
            .host_nodes
            .iter()
            .filter(|node| node.name == "rdma_cm");
        let rdma_cm = rdma_cm.filter(|_| self.policy.features.has(Feature::RdmaCm));
        let nodes = names
            .chain(rdma_cm.map(|node| node.name.clone()))
            .zip(1 << 16..);
        let nodes = nodes.map(|(name, minor)| NodeNumber {
            name,
            major: INFINIBAND_MAJOR as u32,
            minor,
        });
        let nodes = nodes.collect();
        let view = View::new(sysfs, devices, ViewOptions::default())?;
        Ok(Manifest {
            version: Manifest::VERSION,
            instance: name.to_owned(),
            worker_pid: 0,
            devices: self.plan.device_names(),
            nodes,
            covers: view.covers(),
            runsc_covers: view.covers_for_runsc(),
            shows_netlink: self.policy.features.has(Feature::RdmaNetlink),
        })
    }
}

/// Points the command line at the shadow bundle.
fn redirect(line: &mut CommandLine, job: &Job, shadow: &Shadow) {
    // The runtime changes into the bundle, which would change what these mean.
    let here = std::env::current_dir().unwrap_or_default();
    for (name, base) in [("console-socket", &job.bundle), ("pid-file", &here)] {
        if let Some(path) = line.option(&[name]).filter(|path| is_relative(path)) {
            line.set_option(&[name], base.join(path));
        }
    }
    if line.option(CONFIG).is_some() {
        line.set_option(CONFIG, shadow.config());
    }
    line.set_option(BUNDLE, &shadow.directory);
    for flag in job.plan.runsc.iter().flat_map(|setup| &setup.flags) {
        line.add_global(flag);
    }
}

/// runsc saves a whole sandbox, so this fails if any container under that `root` uses our proxy.
fn refuse_checkpoint(root: &str) -> anyhow::Result<()> {
    let is_in_it = |shadow: &Shadow, record: &Record| {
        shadow.name == root || (record.sandbox.as_ref()).is_some_and(|sandbox| sandbox.root == root)
    };
    ensure!(
        !shadow::all()?
            .any(|(shadow, record)| record.mode == Mode::Tunnel && is_in_it(&shadow, &record)),
        "runsc cannot checkpoint a sandbox with RDMA devices: their state is in the host's kernel; \
         delete the containers that have them first"
    );
    Ok(())
}

fn is_relative(path: &Path) -> bool {
    !matches!(path.as_os_str().as_bytes(), [] | [b'/', ..])
}
