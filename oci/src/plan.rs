//! Decides, from a container's spec and from the host, which RDMA devices and network interfaces (netdevs) the
//! container gets, and through which proxy: ours, or the one built into gVisor's runsc.
//!
//! Planning starts no worker (the host process that serves a container's RDMA calls) and changes no bundle, so the
//! preview that `rdmaproxy oci rewrite` prints can use it too.

use std::path::PathBuf;

use anyhow::ensure;
use ocispec::admission;
use ocispec::config::Config;
use ocispec::host::{HostNode, HostRoot};
use sysfsfs::Device;

use crate::annotations::{self, NETDEVS_ANNOTATION, PodRole};
use crate::command_line::CommandLine;
use crate::record::Mode;
use crate::runsc::flags::{ContainerFlags, KnownFlags};
use crate::runsc::setup::{RunscPlanner, RunscSetup};
use crate::runtime::{Runtime, RuntimeKind};
use crate::settings::{Privileged, WrapperSettings};
use crate::shadow::Shadow;
use crate::{pid_namespaces, requested};

/// What the runtime wrapper is to do for one container.
pub struct Plan {
    /// How the container gets its devices.
    pub mode: Mode,
    /// Which runtime runs the container.
    pub kind: RuntimeKind,
    /// The RDMA devices to give the container.
    pub devices: Vec<Device>,
    /// All RDMA nodes of the host, whether the container gets them or not.
    pub host_nodes: Vec<HostNode>,
    /// The network namespace in which the worker looks for the devices, if not its own.
    pub network: Option<PathBuf>,
    /// Where the wrapper is to mount the new network namespace that the spec asks for. This is set only for our
    /// proxy under runsc, where the worker needs the namespace before runsc would have made it.
    pub new_network: Option<PathBuf>,
    /// The id of the container's pod, if it is in one.
    pub pod: Option<String>,
    /// The names of the netdevs to move into the container.
    pub netdevs: Vec<String>,
    /// What runsc needs for this container, if the runtime is runsc.
    pub runsc: Option<RunscSetup>,
    /// The names of the host's nodes that only `NVIDIA_MOFED` had put in the spec, and that are no longer in it.
    pub taken_back: Vec<String>,
    /// Whether the container gets no device, but joins the pid namespace of one that has some.
    pub joins_devices: bool,
}

impl Plan {
    /// Plans a container, and returns the plan with the settings that it used. Returns `None` if the spec is to
    /// pass through untouched. `taken_back` is for [`Self::taken_back`].
    ///
    /// `settings` is called only if the spec concerns us, so a mistake in `runtime.toml` does not fail a container that
    /// has nothing to do with RDMA.
    pub fn new(
        config: &Config,
        taken_back: Vec<String>,
        host: &HostRoot,
        runtime: &Runtime,
        line: &CommandLine,
        settings: impl FnOnce() -> anyhow::Result<WrapperSettings>,
    ) -> anyhow::Result<Option<(Plan, WrapperSettings)>> {
        let host_nodes = host.nodes();
        let kind = runtime.kind();
        let role = PodRole::of(config);
        let requested = requested::uverbs_nodes(config, &host_nodes, kind)?;
        let mut netdevs = annotations::names_in(config, NETDEVS_ANNOTATION);
        if role == PodRole::Member && (requested.is_empty() || kind == RuntimeKind::Runsc) {
            // The netdevs were moved when the pod's root container was created.
            netdevs.clear();
        }
        // The root of a runsc pod is planned even with no device, since it fixes the sandbox for members that may ask
        // for one.
        let is_runsc_pod = role == PodRole::Root && kind == RuntimeKind::Runsc;
        let gets_nothing = requested.is_empty() && netdevs.is_empty() && !is_runsc_pod;
        // A pid namespace inside gVisor has no process of the host.
        let joins_devices = requested.is_empty()
            && kind != RuntimeKind::Runsc
            && pid_namespaces::joins_one(config)?;
        if gets_nothing && taken_back.is_empty() && !joins_devices {
            return Ok(None);
        }
        let settings = settings()?;
        if settings.privileged == Privileged::PassThrough && admission::is_privileged(config)? {
            return Ok(None);
        }
        let allowed = &settings.allow.netdevs;
        annotations::check_allowed(&netdevs, allowed, NETDEVS_ANNOTATION, "netdevs")?;

        // This is `None` on the host's network, and `Some(None)` if the runtime is to make a new namespace.
        let namespace_path = config.namespace("network")?.map(|namespace| namespace.path);
        ensure!(
            netdevs.is_empty() || namespace_path.is_some(),
            "the container is on the host's network, so no netdev can be moved into it; remove the annotation {NETDEVS_ANNOTATION}"
        );
        let existing_network = namespace_path.flatten();
        let (mut devices, is_exclusive) =
            requested::devices_of(&requested, host, existing_network.as_deref())?;
        let pod = match role {
            // To runsc, a pod's id is that of its root container.
            PodRole::Root if kind == RuntimeKind::Runsc => line.id().and_then(|id| id.to_str()),
            PodRole::Alone if kind == RuntimeKind::Runsc => None,
            _ => annotations::pod_id(config),
        };
        let set_up = || {
            let root = pod.map(AsRef::as_ref).or(line.id()).unwrap_or_default();

            let planner = RunscPlanner {
                flags: ContainerFlags {
                    known: KnownFlags::of(runtime),
                    line,
                    config,
                },
                host,
                settings: &settings,
                role,
                root: Shadow::of(root, line.global("root")),
            };
            planner.set_up(&mut devices)
        };
        let mut runsc = (kind == RuntimeKind::Runsc && !gets_nothing)
            .then(set_up)
            .transpose()?;
        let mode = match &runsc {
            _ if gets_nothing => Mode::Confined,
            _ if devices.is_empty() && !netdevs.is_empty() => Mode::Netdevs,
            _ if devices.is_empty() => Mode::PodRoot,
            Some(setup) if setup.sandbox.is_native => Mode::Native,
            Some(_) => Mode::Tunnel,
            None => Mode::Proxy,
        };
        let mut new_network = None;
        if let Some(setup) = runsc.as_mut().filter(|_| mode == Mode::Tunnel)
            && setup.sandbox.network.is_none()
        {
            let shadow = Shadow::of(line.id().unwrap_or_default(), line.global("root"));
            new_network = Some(shadow.network());
            setup.sandbox.network.clone_from(&new_network);
        }
        let network = match &runsc {
            // Under runsc the worker's callers are runsc's own processes, which may be in any namespace. So the
            // worker is always told the sandbox's.
            Some(setup) => setup.sandbox.network.clone(),
            None => existing_network.filter(|_| is_exclusive),
        };
        let plan = Plan {
            mode,
            kind,
            devices,
            host_nodes,
            network,
            new_network,
            pod: pod.map(str::to_owned),
            netdevs,
            runsc,
            taken_back,
            joins_devices,
        };
        Ok(Some((plan, settings)))
    }

    /// The names of [`Self::devices`], such as `mlx5_0`.
    pub fn device_names(&self) -> Vec<String> {
        let names = self.devices.iter().map(Device::name);
        names.map(str::to_owned).collect()
    }
}
