//! Chooses the proxy of a gVisor sandbox, and the flags that runsc needs for it.
//!
//! A sandbox uses either our proxy or runsc's own, the [`native`] one. The choice is made when its root container (a
//! pod's first, or the only one) is created, and is stored in that container's record, where the other containers of a
//! pod find it.

use anyhow::{Context, bail, ensure};
use ocispec::admission::Breach;
use ocispec::config::Config;
use ocispec::host::HostRoot;
use rustix::process::{Resource, getrlimit};
use serde::Deserialize;
use sysfsfs::Device;
use worker::GvisorSupport;

use super::flags::{ContainerFlags, DEVICE_POLICY, HUGE_PAGES, PLATFORM, RDMAPROXY, SYSTRAP};
use super::{addresses, gpus, native, nodev};
use crate::annotations::{DEVICES_ANNOTATION, PodRole};
use crate::record::{ContainerRecord, Mode, SandboxRecord};
use crate::settings::{RunscProxy, WrapperSettings};
use crate::shadow::Shadow;

/// How runsc is to run one container.
pub struct RunscSetup {
    /// The sandbox that the container creates or joins.
    pub sandbox: SandboxRecord,
    /// Global flags to add to every command on the container.
    pub flags: Vec<String>,
    /// What the worker, the host process that serves the container's RDMA calls, can do in this sandbox, or `None` if
    /// the container needs no worker.
    pub gvisor: Option<GvisorSupport>,
    /// Why runsc's own proxy was chosen, if the user did not ask for it.
    pub native_because: Option<String>,
    /// The other device nodes that the `nodev` hook leaves usable, or `None` if the container needs no such hook.
    pub nodev: Option<nodev::Exceptions>,
    /// Whether runsc will take the addresses off the links when this container starts.
    pub takes_addresses: bool,
    /// The ways in which runsc's flags break isolation, each with its fix. Only a waiver lets them pass.
    pub breaches: Vec<Breach>,
    /// Warnings for the user.
    pub notes: Vec<String>,
}

/// The facts from which the [`RunscSetup`] of a new container is worked out.
pub struct RunscPlanner<'a> {
    /// runsc's flags for the container, with its spec and command line.
    pub flags: ContainerFlags<'a>,
    /// The host's `/sys` and `/dev`.
    pub host: &'a HostRoot,
    /// The contents of `runtime.toml`.
    pub settings: &'a WrapperSettings,
    /// The container's place in its pod.
    pub role: PodRole,
    /// The shadow bundle (the wrapper's copy of the bundle) of the sandbox's root container, which may be this
    /// container.
    pub root: Shadow,
}

impl RunscPlanner<'_> {
    /// Works out how to run a container that asks for `devices`. If it is a pod's root and gets runsc's own proxy,
    /// the pod's devices are added to `devices`.
    pub fn set_up(&self, devices: &mut Vec<Device>) -> anyhow::Result<RunscSetup> {
        let flags = &self.flags;
        let is_member = self.role == PodRole::Member;
        let mut setup = RunscSetup {
            sandbox: self.sandbox_as_given()?,
            flags: Vec::new(),
            gvisor: None,
            native_because: None,
            nodev: None,
            takes_addresses: !is_member && addresses::are_taken(flags)?,
            breaches: Vec::new(),
            notes: Vec::new(),
        };
        if is_member {
            self.join_sandbox(&mut setup, devices)?;
        } else {
            self.choose_proxy(&mut setup, devices)?;
        }
        if !setup.sandbox.is_native {
            self.prepare_for_worker(&mut setup, !devices.is_empty())?;
        } else if !devices.is_empty() {
            setup.flags.push(native::FLAG.to_owned());
        }
        Ok(setup)
    }

    /// Describes the sandbox that runsc would make if we added no flag.
    fn sandbox_as_given(&self) -> anyhow::Result<SandboxRecord> {
        let flags = &self.flags;
        // A spec with no network namespace stays in this process's.
        let network = match flags.config.namespace("network")? {
            Some(namespace) => namespace.path,
            None => Some("/proc/self/ns/net".into()),
        };
        Ok(SandboxRecord {
            root: self.root.name.clone(),
            is_native: false,
            platform: flags.value(PLATFORM).unwrap_or("unknown").to_owned(),
            has_huge_pages: flags.known.has(HUGE_PAGES)
                && flags.switch(HUGE_PAGES) != Some(false)
                && self.host_allows_huge_pages(),
            network,
        })
    }

    /// Whether the host's kernel will back shared memory, and so the sandbox's, with transparent huge pages.
    fn host_allows_huge_pages(&self) -> bool {
        // With these values of `--host-settings`, runsc itself changes `never` to `advise`.
        let adjusts = matches!(
            self.flags.given("host-settings"),
            Some("adjust" | "enforce")
        );
        let setting = self
            .host
            .text("/sys/kernel/mm/transparent_hugepage/shmem_enabled");
        setting
            .is_some_and(|text| !text.contains("[deny]") && (adjusts || !text.contains("[never]")))
    }

    /// Returns the user's choice of proxy, if there is one: whether it is runsc's own, and the flag or setting that
    /// says so. The flag overrides `runtime.toml`, and a conflict between them is added to `notes`.
    fn explicit_choice(&self, notes: &mut Vec<String>) -> Option<(bool, String)> {
        let in_file = match self.settings.runsc_proxy {
            RunscProxy::Auto => None,
            RunscProxy::Rdmaproxy => Some(false),
            RunscProxy::Runsc => Some(true),
        };
        let Some(is_native) = self.flags.switch(RDMAPROXY) else {
            return Some((in_file?, "`runsc_proxy` in runtime.toml".to_owned()));
        };
        let flag = format!("--{RDMAPROXY}={is_native}");
        if in_file == Some(!is_native) {
            notes.push(format!("{flag} overrides `runsc_proxy` in runtime.toml"));
        }
        Some((is_native, flag))
    }

    /// Chooses the proxy of a new sandbox, for its root container. Unless the user has chosen, runsc's own is used only
    /// where ours falls short: on a platform other than systrap, where ours can move no data, or with NVIDIA GPUs,
    /// whose memory ours cannot register.
    fn choose_proxy(
        &self,
        setup: &mut RunscSetup,
        devices: &mut Vec<Device>,
    ) -> anyhow::Result<()> {
        let flags = &self.flags;
        let is_pod = self.role == PodRole::Root;
        let has_proxy = flags.known.has(RDMAPROXY);
        let add_pod_devices = |devices: &mut Vec<Device>| match is_pod {
            true => native::add_pod_devices(devices, flags.config, self.host, self.settings),
            false => Ok(()),
        };
        let platform = &setup.sandbox.platform;
        setup.sandbox.is_native = match self.explicit_choice(&mut setup.notes) {
            Some((false, _)) => false,
            Some((true, source)) => {
                add_pod_devices(devices)?;
                ensure!(
                    has_proxy || devices.is_empty(),
                    "{source} asks for runsc's own proxy, and this runsc has none; remove it, or install a runsc that has --{RDMAPROXY}"
                );
                true
            }
            None if !has_proxy => false,
            None if platform != SYSTRAP => {
                add_pod_devices(devices)?;
                setup.native_because = Some(format!("the platform is {platform}, not {SYSTRAP}"));
                true
            }
            None if gpus::are_requested(flags)? || (is_pod && gpus::are_enabled(flags)) => {
                add_pod_devices(devices)?;
                setup.native_because = Some("the sandbox has NVIDIA GPUs".to_owned());
                // runsc's own proxy could serve no member of a pod whose root has no device.
                !devices.is_empty()
            }
            None => false,
        };
        Ok(())
    }

    /// Gives a pod's member the sandbox, and so the proxy, of the pod's root container. Fails if the user asks for
    /// the other proxy, or if runsc's own could not serve the member's `devices`.
    fn join_sandbox(&self, setup: &mut RunscSetup, devices: &[Device]) -> anyhow::Result<()> {
        let root = self.root.record_on(self.host)?;
        let explicit = self.explicit_choice(&mut Vec::new());
        match &root {
            Some(ContainerRecord {
                sandbox: Some(sandbox),
                ..
            }) => setup.sandbox = sandbox.clone(),
            // A record without `sandbox` still shows the proxy by its mode, if the root container has devices.
            Some(root) if !root.devices.is_empty() => {
                setup.sandbox.is_native = root.mode == Mode::Native;
            }
            // The root container was created with no flag of ours, so it has runsc's proxy only if the user asks
            // for it.
            _ => setup.sandbox.is_native = matches!(explicit, Some((true, _))),
        }
        let is_native = setup.sandbox.is_native;
        if let Some((_, source)) = explicit.filter(|(wants_native, _)| *wants_native != is_native) {
            let proxy = if is_native { "runsc's" } else { "rdmaproxy's" };
            bail!(
                "the pod uses {proxy} proxy, and {source} asks for the other; remove that, or create the pod again"
            );
        }
        let in_root = root.map(|root| root.devices).unwrap_or_default();
        let mut names = devices.iter().map(Device::name);
        if let Some(name) = names.find(|name| is_native && !in_root.iter().any(|own| own == name)) {
            bail!(
                "the pod uses runsc's own proxy, which serves only the devices of the pod's root container, and {name} is not \
                 among them; name it in the pod's annotation {DEVICES_ANNOTATION}, and under [allow] in runtime.toml"
            );
        }
        Ok(())
    }

    /// Adds the flags and makes the checks for a sandbox that uses our proxy. A container with no device is never
    /// refused: a pod's root is only prepared for its members, which are refused if they ask for one.
    fn prepare_for_worker(&self, setup: &mut RunscSetup, has_devices: bool) -> anyhow::Result<()> {
        let flags = &self.flags;
        let is_systrap = setup.sandbox.platform == SYSTRAP;
        let wants_huge_pages = flags.switch(HUGE_PAGES) == Some(true);
        if is_systrap
            && setup.sandbox.has_huge_pages
            && !wants_huge_pages
            && self.role != PodRole::Member
        {
            setup.flags.push(format!("--{HUGE_PAGES}=false"));
            setup.sandbox.has_huge_pages = false;
        }
        match nodev::exceptions(flags) {
            Ok(None) => {}
            Ok(exceptions) => {
                setup
                    .flags
                    .push(format!("--{DEVICE_POLICY}=prefer-emulated"));
                setup.nodev = exceptions;
            }
            Err(error) if has_devices => return Err(error),
            Err(_) => {}
        }
        if !has_devices {
            return Ok(());
        }
        if !is_systrap {
            let reason = self.why_no_traffic(&setup.sandbox.platform);
            setup.notes.push(reason.clone());
            setup.gvisor = Some(GvisorSupport::Queries { reason });
            return Ok(());
        }
        const HAZARD: &str = "with which gVisor frees memory that a device can still reach";
        ensure!(
            !wants_huge_pages,
            "--{HUGE_PAGES}=true allows huge pages, {HAZARD}; remove that flag"
        );
        ensure!(
            !setup.sandbox.has_huge_pages,
            "the pod's sandbox was created with huge pages, {HAZARD}; create the pod again, through this wrapper and without --{HUGE_PAGES}=true"
        );
        setup.breaches.extend(nodev::root_breach(flags)?);
        if gpus::are_requested(flags)? {
            setup.notes.push(format!(
                "GPU memory cannot be registered through rdmaproxy's proxy under runsc; for that, use runsc's own \
                 (--{RDMAPROXY}), and name a pod's devices in its annotation {DEVICES_ANNOTATION}"
            ));
        }
        let memlock = memlock(flags.config)?;
        setup.gvisor = Some(GvisorSupport::Systrap { memlock });
        Ok(())
    }

    /// Builds the message that tells the user why no data can move on `platform`, and what to change.
    fn why_no_traffic(&self, platform: &str) -> String {
        let fix = match self.flags.known.default(PLATFORM) {
            Some(SYSTRAP) => format!("run it with --{PLATFORM}={SYSTRAP}"),
            _ => format!("install runsc 20240729 or later, which has {SYSTRAP}"),
        };
        format!(
            "devices can be listed and queried, but move no data: runsc's platform is {platform}, and traffic needs {SYSTRAP}; {fix}"
        )
    }
}

/// Returns the hard `RLIMIT_MEMLOCK` that the container would have under runc: the spec's, or else this process's.
/// `None` is unlimited.
fn memlock(config: &Config) -> anyhow::Result<Option<u64>> {
    #[derive(Deserialize)]
    struct Rlimit {
        #[serde(rename = "type")]
        kind: String,
        #[serde(default)]
        hard: u64,
    }

    let limits = config.list::<Rlimit>("/process/rlimits");
    let limits = limits.context("cannot read the container's memlock limit")?;
    match limits.iter().rfind(|limit| limit.kind == "RLIMIT_MEMLOCK") {
        Some(limit) => Ok(Some(limit.hard).filter(|hard| *hard != u64::MAX)),
        None => Ok(getrlimit(Resource::Memlock).maximum),
    }
}
