//! gVisor's runsc: which proxy a sandbox uses, and the flags that runsc needs for it.
//!
//! A sandbox uses either our proxy or runsc's [`native`] one. The choice is made when its root container is
//! created, and is stored in that container's record, where the other containers of a pod find it.

pub mod addresses;
pub mod flags;
mod gpus;
pub mod native;
pub mod nodev;

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use ocispec::config::Config;
use ocispec::host::HostRoot;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use sysfsfs::Device;
use worker::Gvisor;

use crate::plan::{DEVICES_ANNOTATION, Mode, Role};
use crate::settings::{RunscProxy, Settings};
use crate::shadow::{Record, Shadow};
use flags::{DEVICE_POLICY, Flags, HUGE_PAGES, PLATFORM, RDMAPROXY, SYSTRAP};

/// What all containers of a sandbox have in common.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sandbox {
    /// The name of its root container's shadow bundle.
    pub root: String,
    /// Whether it uses runsc's own proxy.
    pub is_native: bool,
    pub platform: String,
    /// Whether the sentry may give programs huge pages. It frees parts of those without unmapping them first,
    /// so a worker could not revoke a device's access in time.
    pub has_huge_pages: bool,
    /// The network namespace that has its RoCE addresses. None until runsc has made a new one.
    pub network: Option<PathBuf>,
}

/// How runsc is to run one container.
pub struct Setup {
    pub sandbox: Sandbox,
    /// Global flags to add to every command on the container.
    pub flags: Vec<String>,
    /// What the worker can do. None if the container needs no worker.
    pub gvisor: Option<Gvisor>,
    /// Why runsc's own proxy is used, if nobody asked for it.
    pub native_because: Option<String>,
    /// The host devices that the container may still open, if runsc is to open any.
    pub nodev: Option<nodev::Exceptions>,
    /// Whether runsc will take the addresses off the links when this container starts.
    pub takes_addresses: bool,
    /// What would break an invariant, each with its fix.
    pub breaches: Vec<String>,
    pub notes: Vec<String>,
}

/// A container that runsc is asked to create.
pub struct Request<'a> {
    pub flags: Flags<'a>,
    pub host: &'a HostRoot,
    pub settings: &'a Settings,
    pub role: Role,
    /// The root container of its sandbox, which may be itself.
    pub root: Shadow,
}

impl Request<'_> {
    /// Chooses the proxy. For runsc's own, a pod's root container gains the pod's `devices`.
    pub fn set_up(&self, devices: &mut Vec<Device>) -> anyhow::Result<Setup> {
        let flags = &self.flags;
        let is_member = self.role == Role::Member;
        let mut setup = Setup {
            sandbox: self.as_given()?,
            flags: Vec::new(),
            gvisor: None,
            native_because: None,
            nodev: None,
            takes_addresses: !is_member && addresses::are_taken(flags)?,
            breaches: Vec::new(),
            notes: Vec::new(),
        };
        if is_member {
            self.join(&mut setup, devices)?;
        } else {
            self.choose(&mut setup, devices)?;
        }
        if !setup.sandbox.is_native {
            self.prepare_for_worker(&mut setup, !devices.is_empty())?;
        } else if !devices.is_empty() {
            setup.flags.push(native::FLAG.to_owned());
        }
        Ok(setup)
    }

    /// The sandbox that runsc would make if we added no flag.
    fn as_given(&self) -> anyhow::Result<Sandbox> {
        let flags = &self.flags;
        let network = match flags.config.namespace("network")? {
            Some(namespace) => namespace.path,
            None => Some("/proc/self/ns/net".into()),
        };
        Ok(Sandbox {
            root: self.root.name.clone(),
            is_native: false,
            platform: flags.value(PLATFORM).unwrap_or("unknown").to_owned(),
            has_huge_pages: flags.known.has(HUGE_PAGES)
                && flags.switch(HUGE_PAGES) != Some(false)
                && self.host_allows_huge_pages(),
            network,
        })
    }

    fn host_allows_huge_pages(&self) -> bool {
        // With these, runsc itself changes `never` to `advise`.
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

    /// Whether the user asks for runsc's own proxy or for ours, and where. The flag outranks the file.
    fn demand(&self, notes: &mut Vec<String>) -> Option<(bool, String)> {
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

    /// For a root container.
    fn choose(&self, setup: &mut Setup, devices: &mut Vec<Device>) -> anyhow::Result<()> {
        let flags = &self.flags;
        let is_pod = self.role == Role::PodRoot;
        let has_proxy = flags.known.has(RDMAPROXY);
        let add_pod_devices = |devices: &mut Vec<Device>| match is_pod {
            true => native::add_pod_devices(devices, flags.config, self.host, self.settings),
            false => Ok(()),
        };
        let platform = &setup.sandbox.platform;
        setup.sandbox.is_native = match self.demand(&mut setup.notes) {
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

    /// For a pod's member, which gets the proxy of its root container.
    fn join(&self, setup: &mut Setup, devices: &[Device]) -> anyhow::Result<()> {
        let root = self.root.record_on(self.host)?;
        let demand = self.demand(&mut Vec::new());
        match &root {
            Some(Record {
                sandbox: Some(sandbox),
                ..
            }) => setup.sandbox = sandbox.clone(),
            Some(root) if !root.devices.is_empty() => {
                setup.sandbox.is_native = root.mode == Mode::Native;
            }
            // The root container was created with no flag of ours.
            _ => setup.sandbox.is_native = demand.as_ref().is_some_and(|demand| demand.0),
        }
        let is_native = setup.sandbox.is_native;
        if let Some((_, source)) = demand.filter(|demand| demand.0 != is_native) {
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

    /// For a sandbox that uses our proxy. A pod's root with no device is prepared for its members, and is never
    /// refused: they are.
    fn prepare_for_worker(&self, setup: &mut Setup, has_devices: bool) -> anyhow::Result<()> {
        let flags = &self.flags;
        let is_systrap = setup.sandbox.platform == SYSTRAP;
        let wants_huge_pages = flags.switch(HUGE_PAGES) == Some(true);
        if is_systrap
            && setup.sandbox.has_huge_pages
            && !wants_huge_pages
            && self.role != Role::Member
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
            setup.gvisor = Some(Gvisor::Queries { reason });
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
        setup.breaches.extend(nodev::open_root(flags)?);
        if gpus::are_requested(flags)? {
            setup.notes.push(format!(
                "GPU memory cannot be registered through rdmaproxy's proxy under runsc; for that, use runsc's own \
                 (--{RDMAPROXY}), and name a pod's devices in its annotation {DEVICES_ANNOTATION}"
            ));
        }
        let memlock = memlock(flags.config)?;
        setup.gvisor = Some(Gvisor::Systrap { memlock });
        Ok(())
    }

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

/// The hard `RLIMIT_MEMLOCK` that runc would leave the container with. None is no limit.
fn memlock(config: &Config) -> anyhow::Result<Option<u64>> {
    #[derive(Deserialize)]
    struct Limit {
        #[serde(rename = "type")]
        kind: String,
        #[serde(default)]
        hard: u64,
    }

    let limits = config.list::<Limit>("/process/rlimits");
    let limits = limits.context("cannot read the container's memlock limit")?;
    Ok(
        match limits.iter().rfind(|limit| limit.kind == "RLIMIT_MEMLOCK") {
            Some(limit) => Some(limit.hard).filter(|hard| *hard != u64::MAX),
            None => getrlimit(Resource::Memlock).maximum,
        },
    )
}
