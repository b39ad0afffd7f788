//! Opens, once and as root, all that a grant (some RDMA devices and a policy) needs. It outlives each parser, the
//! unprivileged process that serves the sandbox, and each parser inherits its share of it by `fork`.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;

use abi::notices::{NO_GPU_DMA_BUF, lacks};
use anyhow::Context;
use broker::HostNode;
use cusedev::CuseChannel;
use ocispec::admission::Breach;
use ocispec::host::HostRoot;
use passthrough::WindowGuard;
use proxycore::policy::Feature;
use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::MountAttrFlags;
use sysfsfs::{Connection, Device, Sysfs, View, ViewOptions};

use crate::addresses::NetlinkClient;
use crate::host_nodes::{self, HostUverbs};
use crate::manifest::{MANIFEST_FILE, Manifest, NodeNumber, PRELOAD_FILE};
use crate::mounts::{Mounts, create_file};
use crate::spec::{SeccompSource, Spec};
use crate::status::{origin, sockets, waived};
use crate::{conditions, gpus, gvisor, harden, hotplug, reporter};

/// What one worker has opened.
pub struct Setup {
    /// What the worker was asked to serve.
    pub spec: Spec,
    /// The worker's process id.
    pub worker_pid: u32,
    /// What keeps the sandbox's windows, the memory from which the kernel reads its checked calls, in place.
    pub guard: WindowGuard,
    /// The sysfs that the view is made from.
    pub sysfs: Sysfs,
    /// The FUSE connection of the view.
    pub view: Connection,
    /// The granted devices.
    pub devices: Vec<Device>,
    /// The kernel's index of each of `devices`, which it does not reuse. `None` if RDMA netlink did not tell it.
    pub indexes: Vec<Option<u32>>,
    /// The host's node of each of `devices`. Empty if the worker serves only sysfs.
    pub uverbs: Vec<HostUverbs>,
    /// The host's rdma_cm node, if the sandbox gets one.
    pub rdma_cm: Option<HostNode>,
    /// The sandbox's nodes: one for each of `uverbs`, then any for `rdma_cm`, and under gVisor the events node.
    pub nodes: Vec<NodeNumber>,
    /// The directory of those nodes.
    pub nodes_directory: OwnedFd,
    /// A procfs with nothing but the host's processes.
    pub proc: OwnedFd,
    /// The parser's root directory.
    pub parser_root: OwnedFd,
    /// The network namespace that the spec names, or else the worker's own.
    pub network: File,
    /// The namespaces in which a tenant's link may have its lower link: the worker's, and that of pid 1.
    pub host_networks: Vec<File>,
    /// The device and inode number of the marker file, by which gVisor's programs are found.
    pub marker: Option<(u64, u64)>,
    /// The file in which the sandbox reads why its calls failed.
    pub notices: File,
    /// The record of what each open file is charged.
    pub ledger: File,
    /// The socket on which the kernel announces that devices come and go.
    pub uevents: OwnedFd,
    /// The socket of `rdmaproxy status`, unless that could not be made.
    pub status_socket: Option<UnixListener>,
}

impl Setup {
    /// Checks the host, and opens everything. Also returns the sandbox's mounts, and the CUSE device of each node.
    pub fn new(spec: Spec) -> anyhow::Result<(Setup, Mounts, Vec<Arc<CuseChannel>>)> {
        let (guard, breaches) = check_conditions(&spec)?;
        let sysfs = match spec.network.as_deref() {
            Some(network) => HostRoot::at(None).sysfs(Some(network))?,
            None => Sysfs::at_or_host(spec.sysfs_root.as_deref())?,
        };
        let (mounts, fuse) = Mounts::new(&spec.instance)?;
        let mut devices = sysfs.select(&spec.devices)?;
        if spec.policy.stable_names {
            devices = sysfsfs::with_stable_names(devices);
        }
        let (uverbs, rdma_cm) = match spec.sysfs_only {
            true => (Vec::new(), None),
            false => (
                host_nodes::uverbs(&spec, &mut devices)?,
                host_nodes::rdma_cm(&spec),
            ),
        };
        let sysfs = sysfs.detached()?;
        let devices = find_again(&devices, &sysfs)?;
        let hosts = uverbs.iter().map(|uverbs| &uverbs.host).chain(&rdma_cm);
        let names = hosts
            .map(host_nodes::name)
            .chain(spec.gvisor.as_ref().map(|_| abi::tunnel::EVENTS_NODE));
        let (nodes, channels) = names
            .map(|name| create_node(&mounts, name))
            .collect::<anyhow::Result<_>>()?;

        let path = spec
            .network
            .as_deref()
            .unwrap_or(Path::new("/proc/self/ns/net"));
        let network =
            File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let status_socket = sockets::listen(&spec.instance).and_then(|socket| {
            let source = spec.policy_source.as_ref();
            origin::create(
                &spec.instance,
                &spec.grant,
                &spec.workload,
                &spec.policy,
                source,
            )?;
            Ok(socket)
        });
        waived::report(&spec.instance, &breaches)?;
        let setup = Setup {
            worker_pid: std::process::id(),
            guard,
            view: Connection::new(fuse)?,
            indexes: query_netlink(&spec, &network, &devices, &mounts)?,
            nodes_directory: openat(
                &mounts.nodes,
                ".",
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
            )?,
            proc: common::mount::create(
                "proc",
                &[("subset", "pid")],
                MountAttrFlags::MOUNT_ATTR_RDONLY,
            )
            .context("cannot mount a procfs")?,
            parser_root: harden::create_root(rdma_cm.as_ref())
                .context("cannot make the parser's root")?,
            host_networks: ["/proc/self/ns/net", "/proc/1/ns/net"]
                .into_iter()
                .flat_map(File::open)
                .collect(),
            marker: gvisor::create_marker(&spec, &mounts)?,
            notices: reporter::create_notices(&mounts, find_lacks(&spec, &uverbs))?,
            ledger: passthrough::create_ledger()?,
            uevents: hotplug::listen()?,
            // The sandbox does not depend on this socket.
            status_socket: status_socket
                .inspect_err(|error| {
                    tracing::warn!("`rdmaproxy status` will not show this grant: {error:#}")
                })
                .ok(),
            spec,
            sysfs,
            devices,
            uverbs,
            rdma_cm,
            nodes,
            network,
        };
        Ok((setup, mounts, channels))
    }

    /// Puts the preload (our library in the sandbox) and the manifest into the `library` mount, and returns the latter.
    pub fn publish(&self, mounts: &Mounts) -> anyhow::Result<Manifest> {
        let view = View::new(
            self.sysfs.clone(),
            self.devices.clone(),
            ViewOptions::default(),
        )?;
        let manifest = Manifest {
            version: Manifest::VERSION,
            instance: self.spec.instance.clone(),
            worker_pid: self.worker_pid,
            devices: self
                .devices
                .iter()
                .map(|device| device.name().to_owned())
                .collect(),
            stable_names: (self.devices.iter())
                .filter_map(|device| Some(device.stable_name()?.to_owned()))
                .collect(),
            nodes: self.nodes.clone(),
            covers: view.covers(),
            runsc_covers: view.covers_for_runsc(),
            shows_netlink: self.spec.policy.features.has(Feature::RdmaNetlink),
            has_low_windows: self.guard == WindowGuard::LowAddresses,
        };
        create_file(&mounts.library, PRELOAD_FILE, cusedev::PRELOAD)?;
        create_file(
            &mounts.library,
            MANIFEST_FILE,
            &serde_json::to_vec(&manifest)?,
        )?;
        Ok(manifest)
    }

    /// Makes the nodes' CUSE devices again, under the same numbers. The kernel removed them with the last parser.
    pub fn recreate_nodes(&self) -> anyhow::Result<Vec<Arc<CuseChannel>>> {
        let recreate = |node: &NodeNumber| {
            CuseChannel::create_as(node.minor)?
                .with_context(|| format!("the number of {} has been taken", node.name))
        };
        self.nodes.iter().map(recreate).collect()
    }

    /// The descriptors that a parser keeps. None leads to a host path, and none lets it use a privilege.
    pub fn parser_descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let files = [&self.network, &self.notices, &self.ledger]
            .into_iter()
            .chain(&self.host_networks);
        let others = [&self.proc, &self.parser_root, &self.uevents].map(AsFd::as_fd);
        let status_socket = self.status_socket.iter().map(AsFd::as_fd);
        files
            .map(AsFd::as_fd)
            .chain(others)
            .chain(status_socket)
            .chain(self.sysfs.descriptors())
            .collect()
    }
}

/// Fails unless this host can serve `spec`. Returns what is to keep the sandbox's windows in place, and the waived
/// conditions that the host leaves unmet.
fn check_conditions(spec: &Spec) -> anyhow::Result<(WindowGuard, Vec<Breach>)> {
    if !spec.sysfs_only {
        conditions::require_privileges()?;
    }
    // With no device nodes there are no windows, and a gVisor program cannot change its host process's mappings itself.
    if spec.sysfs_only || spec.gvisor.is_some() {
        return Ok((WindowGuard::None, Vec::new()));
    }
    let guard = conditions::window_guard(&spec.policy);
    let breaches = conditions::check_host(&spec.policy)?;
    // The kernel ends such a program with no word of why, so the log has the cause.
    let has_containers = matches!(
        spec.seccomp_source,
        SeccompSource::Verified | SeccompSource::CheckedAtOpen
    );
    if guard == WindowGuard::LowAddresses && has_containers {
        tracing::warn!(
            "this kernel has no mseal, so a 32-bit program in a container ends with SIGSYS; to run one, use Linux \
             6.10 or later, or put `waive = [\"window_guard\"]` in the policy"
        );
    }
    Ok((guard, breaches))
}

/// Finds `devices` in the parser's copy of their sysfs. They are not chosen there, since that copy has no mounts, and so
/// shows any device that one hides.
fn find_again(devices: &[Device], sysfs: &Sysfs) -> anyhow::Result<Vec<Device>> {
    let all = sysfs.devices()?;
    let find = |old: &Device| {
        let is_same = |new: &&Device| (old.name(), old.uverbs()) == (new.name(), new.uverbs());
        let new = all
            .iter()
            .find(is_same)
            .context("a device has just been removed; try again")?;
        Ok(new.clone().with_stable_name(old.stable_name()))
    };
    devices.iter().map(find).collect()
}

/// Returns the bits of [`lacks`] for what the bare device has, and the sandbox has not.
fn find_lacks(spec: &Spec, uverbs: &[HostUverbs]) -> u64 {
    let mut found = 0;
    // DEVX is mlx5's direct firmware commands.
    if uverbs.iter().any(|it| !it.driver.firmware.is_empty())
        && !gvisor::effective_policy(spec).features.has(Feature::Devx)
    {
        found |= lacks::DEVX;
    }
    if !spec.sysfs_only && gpus::has_proprietary_nvidia_module() {
        tracing::warn!("{}: {NO_GPU_DMA_BUF}", spec.grant);
        found |= lacks::GPU_DMA_BUF;
    }
    if spec.policy.stable_names {
        found |= lacks::HOST_NAMES;
    }
    found
}

/// Creates a CUSE device, and its node in the mount that becomes the sandbox's `/dev/infiniband`.
fn create_node(mounts: &Mounts, name: &str) -> anyhow::Result<(NodeNumber, Arc<CuseChannel>)> {
    let channel = CuseChannel::create()?;
    let node = NodeNumber {
        name: name.to_owned(),
        major: abi::NODE_MAJOR,
        minor: channel.minor(),
    };
    mounts.add_node(&node)?;
    Ok((node, channel))
}

/// Asks RDMA netlink for the devices' indexes, and records its answers about them for the preload, which answers in
/// its place. Those are optional: without them libibverbs finds its devices in the view, and knows less about them.
fn query_netlink(
    spec: &Spec,
    network: &File,
    devices: &[Device],
    mounts: &Mounts,
) -> anyhow::Result<Vec<Option<u32>>> {
    // A host that serves a saved copy of another machine's sysfs may have no RDMA netlink.
    let netlink = common::namespace::in_network(network, NetlinkClient::open);
    let index = |device: &Device| netlink.as_ref().ok()?.device_index(device.name()).ok()?;
    let indexes: Vec<_> = devices.iter().map(index).collect();
    if !spec.sysfs_only && spec.gvisor.is_none() && spec.sysfs_root.is_none() {
        let known = (indexes.iter().zip(devices))
            .filter_map(|(index, device)| Some(((*index)?, device.stable_name())));
        match netlink.and_then(|netlink| netlink.record_answers(known)) {
            Ok(answers) => drop(create_file(&mounts.nodes, abi::netlink::FILE, &answers)?),
            Err(error) => tracing::warn!("cannot ask RDMA netlink about the devices: {error}"),
        }
    }
    Ok(indexes)
}
