//! Decides what a container is to get, from its spec and the host.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use common::NODES;
use oci_spec::runtime::{LinuxDevice, LinuxDeviceType};
use ocispec::config::{self, Config};
use ocispec::host::{HostNode, HostRoot, INFINIBAND_MAJOR, KERNEL_MINORS};
use ocispec::{admission, device_rules};
use serde::{Deserialize, Serialize};
use sysfsfs::Device;

use crate::command_line::CommandLine;
use crate::runsc;
use crate::runsc::flags::{Flags, KnownFlags};
use crate::runtime::{Kind, Runtime};
use crate::settings::{Patterns, Privileged, Settings};
use crate::shadow::Shadow;

pub const DEVICES_ANNOTATION: &str = "rdmaproxy.io/devices";
pub const NETDEVS_ANNOTATION: &str = "rdmaproxy.io/netdevs";

/// containerd's, and CRI-O's and podman's.
const POD_IDS: [&str; 2] = [
    "io.kubernetes.cri.sandbox-id",
    "io.kubernetes.cri-o.SandboxID",
];
const ROLES: [&str; 2] = [
    "io.kubernetes.cri.container-type",
    "io.kubernetes.cri-o.ContainerType",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// Our nodes, view and preload, on the host's kernel.
    Proxy,
    /// The same under runsc, where the preload carries each call over `write` and `read`.
    Tunnel,
    /// runsc's own proxy.
    Native,
    /// No device: a container that is only lent netdevs.
    Netdevs,
    /// No device: the root container of a runsc pod, whose sandbox is made ready for members that have some.
    PodRoot,
}

impl Mode {
    /// Whether the container itself gets a device.
    pub fn has_devices(self) -> bool {
        !matches!(self, Mode::Netdevs | Mode::PodRoot)
    }
}

/// A container's place in a pod.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It is in none.
    Alone,
    /// The pause container, which is created first.
    PodRoot,
    Member,
}

pub struct Plan {
    pub mode: Mode,
    pub kind: Kind,
    pub devices: Vec<Device>,
    pub host_nodes: Vec<HostNode>,
    /// For the worker's spec.
    pub network: Option<PathBuf>,
    /// Set if the wrapper makes the spec's new network namespace, since the worker needs it before runsc runs.
    pub new_network: Option<PathBuf>,
    pub pod: Option<String>,
    pub netdevs: Vec<String>,
    /// Set under runsc.
    pub runsc: Option<runsc::Setup>,
}

impl Plan {
    /// None if the spec is to pass through untouched. The settings are loaded only if they matter.
    pub fn new(
        config: &Config,
        host: &HostRoot,
        runtime: &Runtime,
        line: &CommandLine,
        settings: impl FnOnce() -> anyhow::Result<Settings>,
    ) -> anyhow::Result<Option<(Plan, Settings)>> {
        let host_nodes = host.nodes();
        let kind = runtime.kind();
        let role = match ROLES.iter().find_map(|key| config.annotation(key)) {
            Some("sandbox") => Role::PodRoot,
            Some("container") => Role::Member,
            _ => Role::Alone,
        };
        let requested = requested_nodes(config, &host_nodes, kind)?;
        let mut netdevs = annotated(config, NETDEVS_ANNOTATION);
        if role == Role::Member && (requested.is_empty() || kind == Kind::Runsc) {
            // The pod's root container has seen to them.
            netdevs.clear();
        }
        let is_runsc_pod = role == Role::PodRoot && kind == Kind::Runsc;
        if requested.is_empty() && netdevs.is_empty() && !is_runsc_pod {
            return Ok(None);
        }
        let settings = settings()?;
        if settings.privileged == Privileged::PassThrough && admission::is_privileged(config)? {
            return Ok(None);
        }
        check_allowed(
            &netdevs,
            &settings.allow.netdevs,
            NETDEVS_ANNOTATION,
            "netdevs",
        )?;

        let joined = config.namespace("network")?.map(|namespace| namespace.path);
        ensure!(
            netdevs.is_empty() || joined.is_some(),
            "the container is on the host's network, so no netdev can be moved into it; remove the annotation {NETDEVS_ANNOTATION}"
        );
        let known = joined.flatten();
        let (mut devices, is_elsewhere) = devices_of(&requested, host, known.as_deref())?;
        let pod = match role {
            // To runsc, a pod's id is that of its root container.
            Role::PodRoot if kind == Kind::Runsc => line.id().and_then(|id| id.to_str()),
            Role::Alone if kind == Kind::Runsc => None,
            _ => POD_IDS.iter().find_map(|key| config.annotation(key)),
        };
        let set_up = || {
            let root = pod.map(AsRef::as_ref).or(line.id()).unwrap_or_default();
            let known = KnownFlags::of(runtime);
            let request = runsc::Request {
                flags: Flags {
                    known,
                    line,
                    config,
                },
                host,
                settings: &settings,
                role,
                root: Shadow::of(root, line.global("root")),
            };
            request.set_up(&mut devices)
        };
        let mut runsc = (kind == Kind::Runsc).then(set_up).transpose()?;
        let mode = match &runsc {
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
            // Under runsc the callers are its own processes, whose namespaces say nothing.
            Some(setup) => setup.sandbox.network.clone(),
            None => known.filter(|_| is_elsewhere),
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
        };
        Ok(Some((plan, settings)))
    }

    pub fn device_names(&self) -> Vec<String> {
        let names = self.devices.iter().map(Device::name);
        names.map(str::to_owned).collect()
    }
}

/// Whether an entry of `linux.devices` is, or claims to be, one of the host's RDMA nodes.
pub fn is_host_node(device: &LinuxDevice, nodes: &[HostNode]) -> bool {
    let number = (device.major(), device.minor());
    let is_character = matches!(device.typ(), LinuxDeviceType::C | LinuxDeviceType::U);
    let is_ours = number.0 == INFINIBAND_MAJOR && number.1 >= KERNEL_MINORS;
    let is_known = number.0 == INFINIBAND_MAJOR || nodes.iter().any(|node| node.number == number);
    !is_ours && (device.path().starts_with(NODES) || (is_character && is_known))
}

/// The uverbs nodes that the spec asks for.
fn requested_nodes(
    config: &Config,
    nodes: &[HostNode],
    kind: Kind,
) -> anyhow::Result<Vec<HostNode>> {
    let mut listed = config.devices()?;
    listed.retain(|device| is_host_node(device, nodes));
    let mounts = config.mounts()?;
    let mut bound: Vec<_> = mounts.iter().filter_map(config::bind_source).collect();
    bound.retain(|source| source.starts_with(NODES));
    if listed.is_empty() && bound.is_empty() {
        return Ok(Vec::new());
    }
    let mut numbers = Vec::new();
    for device in &listed {
        let (path, number) = (device.path(), (device.major(), device.minor()));
        let claims_uverbs = path
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"uverbs"));
        match nodes
            .iter()
            .find(|node| node.number == number && node.is_uverbs())
        {
            Some(_) => numbers.push(number),
            None if claims_uverbs => bail!(
                "the spec gives {path:?} the number {}:{}, which no RDMA device of this host has; \
                 list it anew from `ls -l /dev/infiniband`",
                number.0,
                number.1
            ),
            None => {}
        }
    }
    // A mount gives only what the device rules let through. One of the whole directory adds nothing to a list.
    let rules = config.device_rules()?;
    let is_bound = |node: &HostNode| {
        let holds_it = |source: &&Path| {
            *source == node.path() || (numbers.is_empty() && *source == Path::new(NODES))
        };
        bound.iter().any(holds_it)
            && (kind == Kind::Runsc || device_rules::allow(&rules, node.number))
    };
    let is_requested =
        |node: &&HostNode| node.is_uverbs() && (numbers.contains(&node.number) || is_bound(node));
    let requested: Vec<_> = nodes.iter().filter(is_requested).cloned().collect();
    if let Some(other) = listed.first().filter(|_| requested.is_empty())
        && !admission::is_privileged(config)?
    {
        bail!(
            "the spec lists {:?} but no RDMA device to use it with; add a /dev/infiniband/uverbsN, or remove it",
            other.path()
        );
    }
    Ok(requested)
}

/// Also tells whether they are in the container's network namespace alone, as they are in exclusive mode.
fn devices_of(
    nodes: &[HostNode],
    host: &HostRoot,
    network: Option<&Path>,
) -> anyhow::Result<(Vec<Device>, bool)> {
    if nodes.is_empty() {
        return Ok((Vec::new(), false));
    }
    if let Some(devices) = host.devices_of(nodes, None)? {
        return Ok((devices, false));
    }
    let devices = host.devices_of(nodes, network)?.context(
        "the devices are neither all in the host's network namespace nor all in the container's; \
         move them with `rdma dev set NAME netns NS` before the container is created",
    )?;
    Ok((devices, true))
}

/// The names in an annotation, between commas or spaces.
pub fn annotated(config: &Config, key: &str) -> Vec<String> {
    let text = config.annotation(key).unwrap_or_default();
    let names = text.split([',', ' ', '\t', '\r', '\n']);
    let mut names: Vec<_> = names
        .filter(|name| !name.is_empty())
        .map(str::to_owned)
        .collect();
    names.sort();
    names.dedup();
    names
}

pub fn check_allowed(
    names: &[String],
    allowed: &Patterns,
    annotation: &str,
    key: &str,
) -> anyhow::Result<()> {
    match names.iter().find(|name| !allowed.matches(name)) {
        None => Ok(()),
        Some(name) => bail!(
            "the annotation {annotation} asks for {name:?}, which this node does not allow; \
             add it to `{key}` under [allow] in runtime.toml"
        ),
    }
}
