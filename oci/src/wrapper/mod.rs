//! The runtime wrapper, `rdmaproxy runtime`, which a container engine runs in place of runc, crun or runsc.
//!
//! For a new container that asks for RDMA devices, the wrapper starts a worker (the host process that checks and serves
//! its RDMA calls) and writes a shadow bundle: its own directory with a rewritten spec. It then edits the command line
//! to match, and executes the real runtime. Commands on other containers pass through unchanged.

mod checkpoint;
mod existing_container;
mod new_container;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use grants::policy_file;
use ocispec::config::{self, Config};
use ocispec::host::HostRoot;
use ocispec::{admission, nvidia};
use proxycore::policy::Policy;
use serde_json::{Value, json};
use worker::status::Workload;

use crate::command_line::{CONFIG, CommandLine};
use crate::plan::Plan;
use crate::record::{ContainerRecord, Mode};
use crate::runsc::standing;
use crate::runtime::{Runtime, RuntimeKind};
use crate::runtime_record;
use crate::settings::WrapperSettings;
use crate::shadow::{self, Shadow};
use new_container::NewContainer;

/// The wrapper's own flags. Each that is unset falls back to `runtime.toml`, and then to a default.
pub struct WrapperOptions {
    /// The real runtime, by name or path.
    pub runtime: Option<PathBuf>,
    /// The wrapper's settings file.
    pub settings: Option<PathBuf>,
    /// The policy file.
    pub policy: Option<PathBuf>,
    /// Whether the worker writes every RDMA call to its log.
    pub trace: bool,
}

/// One run of the wrapper, for one runtime command.
pub struct Wrapper {
    options: WrapperOptions,
    runtime: Runtime,
    host: HostRoot,
    /// The command line for the real runtime, which is edited in place.
    line: CommandLine,
}

impl Wrapper {
    /// Finds the real runtime for `line`: the one in `options`, or the one that created the container, or the one
    /// in `runtime.toml`, or the default.
    pub fn new(
        options: WrapperOptions,
        host: HostRoot,
        line: CommandLine,
    ) -> anyhow::Result<Wrapper> {
        let mut name = (options.runtime.clone()).or_else(|| runtime_record::look_up(&line));
        if name.is_none() {
            name = WrapperSettings::load(options.settings.as_deref())?.runtime;
        }
        Ok(Wrapper {
            runtime: Runtime::find(name.as_deref())?,
            options,
            host,
            line,
        })
    }

    /// Does what the command needs from us, and executes the runtime. Returns only on failure. No process stays in
    /// between, so the engine's signals, descriptors and terminal reach the runtime directly.
    pub fn run(mut self) -> anyhow::Result<()> {
        if self.line.creates_a_container() {
            self.runtime.check_is_last()?;
        }
        // A runtime that `--runtime` names is given again with every command, so it needs no record.
        if self.options.runtime.is_none() {
            runtime_record::update(&self.line, &self.runtime)?;
        }
        if let Some(shadow) = self.shadow() {
            // An unreadable record counts as none, so that the container can still be stopped and deleted.
            match shadow.record().unwrap_or_default() {
                Some(record) if !self.reuses_id(&record) => {
                    existing_container::prepare_command(&mut self.line, &shadow, record)?
                }
                _ if self.line.creates_a_container() => self.create(&shadow)?,
                _ if self.line.command() == Some("checkpoint") => {
                    checkpoint::check_checkpoint(&shadow.name)?
                }
                _ => {}
            }
        }
        let error = self.runtime.command().args(&self.line.words).exec();
        Err(error).with_context(|| format!("cannot run {}", self.runtime.path.display()))
    }

    /// Returns, as JSON, the mode, command, warnings and spec that [`Self::run`] would produce for a `create`. No
    /// worker or container is started.
    pub fn preview(mut self) -> anyhow::Result<Value> {
        self.runtime.check_is_last()?;
        let shadow = self.shadow().context("no container is named")?;
        let (mode, notes, config) = match self.plan_container()? {
            None => (json!("untouched"), Vec::new(), self.read_config()?.1),
            Some(container) => {
                let host = &self.host;
                let (rewrite, _) = container.rewrite(host, &shadow, |name, _| {
                    container.predicted_manifest(host, name)
                })?;
                container.redirect(&mut self.line, &shadow);
                (json!(container.plan.mode), rewrite.notes, rewrite.config)
            }
        };
        let command = std::iter::once(self.runtime.path.as_os_str())
            .chain(self.line.words.iter().map(AsRef::as_ref));
        let command: Vec<_> = command.map(|word| word.to_string_lossy()).collect();
        Ok(
            json!({"version": 1, "mode": mode, "command": command, "notes": notes, "config": config.0}),
        )
    }

    /// Returns the shadow bundle of the container that the command names, if it names one.
    fn shadow(&self) -> Option<Shadow> {
        Some(Shadow::of(self.line.id()?, self.line.global("root")))
    }

    /// Whether the command creates a new container with the id of the one in `record`. A `restore` does not always
    /// create one: runsc can also restore into a container that exists.
    fn reuses_id(&self, record: &ContainerRecord) -> bool {
        let restores_into_it = || {
            let id = self.line.id().unwrap_or_default();
            self.line.command() == Some("restore")
                && record.sandbox.is_some()
                && self.runtime.has_container(self.line.globals(), id)
        };
        self.line.creates_a_container() && !restores_into_it()
    }

    /// Handles a command that creates a container. Removes any stale shadow bundle of the same name and, unless the
    /// spec is to pass through, prepares a new one and points the command line at it.
    fn create(&mut self, shadow: &Shadow) -> anyhow::Result<()> {
        if shadow.directory.exists() {
            let id = self.line.id().unwrap_or_default();
            ensure!(
                !self.runtime.has_container(self.line.globals(), id),
                "the container {id:?} exists; delete it, or choose another id"
            );
            shadow.remove()?;
        }
        let Some(container) = self.plan_container()? else {
            return Ok(());
        };
        // A rootless engine cannot store a record. None of its containers can get a device, so its pods need none.
        if container.plan.mode == Mode::PodRoot && !shadow::can_be_made() {
            return Ok(());
        }
        checkpoint::check_restore(&self.line, container.plan.mode)?;
        container
            .prepare(&self.host, shadow, self.options.trace)
            .inspect_err(|_| drop(shadow.remove()))?;
        container.redirect(&mut self.line, shadow);
        Ok(())
    }

    /// Returns the absolute path of the user's bundle, and its spec.
    fn read_config(&self) -> anyhow::Result<(PathBuf, Config)> {
        let bundle = self.line.bundle();
        let bundle = bundle
            .canonicalize()
            .with_context(|| format!("cannot open the bundle {}", bundle.display()))?;
        let file = self.line.option(CONFIG);
        let file = file.unwrap_or_else(|| bundle.join(config::FILE_NAME));
        Ok((bundle, Config::read(&file)?))
    }

    /// Reads the spec, plans the container and loads its policy. Returns `None` if the spec is to pass through
    /// untouched.
    fn plan_container(&self) -> anyhow::Result<Option<NewContainer>> {
        let (bundle, mut config) = self.read_config()?;
        // An engine gives a privileged container every node, with or without NVIDIA's toolkit.
        let mut taken_back = Vec::new();
        if nvidia::asks_for_all_nodes(&config)? && !admission::is_privileged(&config)? {
            taken_back = nvidia::take_back_nodes(&mut config, &self.host.nodes())?;
        }
        let standing = match self.runtime.kind() {
            RuntimeKind::Runsc => standing::replace_by_devices(&mut config, &self.host)?,
            _ => None,
        };
        let settings = || WrapperSettings::load(self.options.settings.as_deref());
        let planned = Plan::new(
            &config,
            taken_back,
            &self.host,
            &self.runtime,
            &self.line,
            settings,
        )?;
        let Some((plan, settings)) = planned else {
            return Ok(None);
        };
        let policy_path = self.options.policy.clone().or(settings.policy);
        let mut workload = Workload::of(&config);
        let replaces_grant = standing.is_some();
        let (policy, policy_source) = match standing {
            Some(origin) => {
                let source = origin.source_of_copy();
                workload.claim = origin.workload.claim;
                (origin.policy, source)
            }
            None if plan.mode.has_devices() || plan.joins_devices => (
                policy_file::load(policy_path.as_deref())?,
                policy_file::source(policy_path.as_deref()),
            ),
            None => (Policy::default(), None),
        };
        Ok(Some(NewContainer {
            bundle,
            config,
            plan,
            policy,
            policy_source,
            replaces_grant,
            workload,
            starts_at_once: self.line.command() != Some("create"),
        }))
    }
}
