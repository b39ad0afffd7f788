//! Puts a worker together from its spec.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, bail};
use common::handshake;
use cusedev::tunnel::Endpoint;
use cusedev::{Channel, Node, UverbsNode};
use passthrough::Processes;
use proxycore::policy::Feature;
use proxycore::schema::drivers::{self, NoSchema};
use proxycore::{CallFilter, Grant};
use rustix::fs::makedev;
use sysfsfs::{Device, ReaderNetwork, Sysfs, View, ViewOptions};

use crate::addresses::{self, Addresses, GidFilter};
use crate::gvisor::{self, Tunnel};
use crate::reporter::WorkerReporter;
use crate::{
    Manifest, Mounts, NodeNumber, Spec, admission, cm, conditions, harden, hotplug, status,
};

/// Starts threads that serve the tenant. They must come after the worker has confined itself.
pub type Start = Box<dyn FnOnce() -> anyhow::Result<()>>;

/// What the parts of a worker share.
pub struct Serving {
    pub spec: Spec,
    pub grant: Arc<Grant>,
    pub reporter: Arc<WorkerReporter>,
    pub processes: Arc<Processes>,
    pub devices: Vec<Device>,
    pub addresses: Arc<Addresses>,
    /// Set if the sandbox is gVisor's.
    pub(super) tunnel: Option<Tunnel>,
    /// What best-effort isolation leaves unguaranteed here.
    pub waived: Vec<String>,
}

pub fn run(spec: Spec) -> anyhow::Result<()> {
    // A thread that died alone would leave callers waiting, unkillably. With the process gone they get errors.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));

    // A huge page would hold 2 MiB for a stack that needs a few KiB.
    let _ = rustix::thread::disable_transparent_huge_pages(true);

    match start(spec) {
        Ok(Started {
            manifest,
            mounts,
            view,
            fuse,
            reporter,
        }) => {
            let Mounts {
                view: mount,
                nodes,
                library,
            } = mounts;
            handshake::answer(
                Ok(manifest),
                &[mount.as_fd(), nodes.as_fd(), library.as_fd()],
            )?;
            // Holding the view's mount would keep us alive for ever.
            drop((mount, nodes, library));
            let served = sysfsfs::serve(view, fuse);
            status::ended::bequeath(|| reporter.refusals());
            Ok(served?)
        }
        Err(error) => handshake::answer::<Manifest>(Err(error), &[]),
    }
}

struct Started {
    manifest: Manifest,
    mounts: Mounts,
    view: View,
    fuse: OwnedFd,
    reporter: Arc<WorkerReporter>,
}

fn start(spec: Spec) -> anyhow::Result<Started> {
    let waived = if spec.sysfs_only {
        Vec::new()
    } else {
        conditions::require_privileges()?;
        match spec.gvisor {
            // A window in a stub needs no `mseal`.
            Some(_) => Vec::new(),
            None => conditions::waived(spec.policy.isolation)?,
        }
    };
    waived
        .iter()
        .for_each(|lack| tracing::warn!("isolation is best-effort: {lack}"));
    harden::drop_capabilities()?;

    let sysfs = match &spec.network {
        Some(path) => Sysfs::of_network(
            File::open(path)
                .with_context(|| format!("cannot open {}", path.display()))?
                .as_fd(),
        )?,
        None => Sysfs::at_or_host(spec.sysfs_root.as_deref())?,
    };
    let (mounts, fuse) = Mounts::new(&spec.instance)?;
    let reporter = Arc::new(WorkerReporter::new(&spec, &mounts)?);
    let grant = Grant::new(
        &gvisor::narrowed(&spec),
        reporter.clone(),
        rustix::param::page_size() as u64,
    );
    let sandbox = gvisor::sandbox(&spec, &mounts)?;
    let processes = Processes::new(&grant.budget, passthrough::has_mseal(), sandbox)?;
    let devices = sysfs.select(&spec.devices)?;
    let addresses = Addresses::new(&devices, spec.network.as_deref(), &processes)?;
    let mut serving = Serving {
        tunnel: Tunnel::new(&processes, &grant),
        spec,
        grant,
        reporter,
        processes,
        devices,
        addresses,
        waived,
    };

    let (nodes, mut starts): (Vec<_>, Vec<_>) = if serving.spec.sysfs_only {
        Default::default()
    } else {
        let uverbs = uverbs_nodes(&mut serving)?;
        let events = serving
            .tunnel
            .as_ref()
            .map(Tunnel::events_node)
            .transpose()?;
        uverbs
            .into_iter()
            .chain(cm::node(&serving)?)
            .chain(events)
            .unzip()
    };
    nodes.iter().try_for_each(|node| mounts.add_node(node))?;
    starts.push(status::prepare(&serving)?);

    // A capture's netdevs are in no namespace of this host.
    let is_live = serving.spec.sysfs_root.is_none();
    if is_live && serving.tunnel.is_none() && !nodes.is_empty() {
        // Without it libibverbs finds its devices in the view, and knows less of them.
        match serving.addresses.netlink_answers() {
            Ok(answers) => drop(mounts.add_file_beside_nodes(abi::netlink::FILE, &answers)?),
            Err(error) => tracing::warn!("cannot ask RDMA netlink about the devices: {error}"),
        }
    }
    let options = ViewOptions {
        hide_counters: !serving.grant.features.has(Feature::Counters),
        reader: is_live.then(|| serving.addresses.clone() as Arc<dyn ReaderNetwork>),
    };
    let view = View::new(sysfs, serving.devices.clone(), options)?;
    let manifest = Manifest {
        version: Manifest::VERSION,
        instance: serving.spec.instance.clone(),
        worker_pid: std::process::id(),
        devices: serving
            .devices
            .iter()
            .map(|device| device.name().to_owned())
            .collect(),
        nodes,
        covers: view.covers(),
        runsc_covers: view.covers_for_runsc(),
        shows_netlink: serving.grant.features.has(Feature::RdmaNetlink),
    };
    mounts.add_file(crate::PRELOAD_FILE, cusedev::PRELOAD)?;
    mounts.add_file(crate::MANIFEST_FILE, &serde_json::to_vec(&manifest)?)?;

    std::env::set_current_dir("/")?;
    harden::bound_resources(
        serving.grant.budget.limits(),
        serving.devices.len(),
        serving.tunnel.is_some(),
    )?;
    harden::confine()?;
    // From this thread, as the nodes' are, so that all share the credentials that open the host's rdma_cm.
    if !manifest.nodes.is_empty() {
        Arc::clone(serving.processes.watcher()).start()?;
    }
    starts.into_iter().try_for_each(|start| start())?;
    if !manifest.nodes.is_empty() {
        hotplug::watch(serving.devices, mounts.nodes.as_fd())?;
    }
    Ok(Started {
        manifest,
        mounts,
        view,
        fuse,
        reporter: serving.reporter,
    })
}

/// Creates a node for each device. If all were asked for, those without a schema leave the grant.
fn uverbs_nodes(serving: &mut Serving) -> anyhow::Result<Vec<(NodeNumber, Start)>> {
    if serving.devices.is_empty() {
        bail!(
            "this host has no RDMA device; load its driver, or make one with `rdma link add rxe0 type rxe netdev eth0`"
        );
    }
    let mut nodes = Vec::new();
    let mut left_out = Vec::new();
    for device in std::mem::take(&mut serving.devices) {
        match uverbs_node(serving, &device)
            .with_context(|| format!("cannot serve {}", device.name()))
        {
            Ok(node) => {
                nodes.push(node);
                serving.devices.push(device);
            }
            Err(error) if serving.spec.devices.is_empty() && error.is::<NoSchema>() => {
                left_out.push(error)
            }
            Err(error) => return Err(error),
        }
    }
    if nodes.is_empty() {
        return Err(left_out.swap_remove(0));
    }
    left_out
        .iter()
        .for_each(|error| tracing::warn!("{error:#}"));
    Ok(nodes)
}

fn uverbs_node(serving: &Serving, device: &Device) -> anyhow::Result<(NodeNumber, Start)> {
    let Serving {
        spec,
        grant,
        processes,
        addresses,
        ..
    } = serving;
    let uverbs = device
        .uverbs()
        .context("it has no uverbs node; run `modprobe ib_uverbs`")?;
    let backing = (spec.backend)(device, uverbs, processes)?;
    let mut host = admission::guarded(backing.host, spec);
    let mut filters: Vec<Box<dyn CallFilter>> = Vec::new();
    if spec.sysfs_root.is_none() {
        host = addresses::watched(host, addresses, device);
        filters.push(Box::new(GidFilter::new(addresses, device)));
    }
    let driver = drivers::by_id(backing.driver_id)?;
    gvisor::check_driver(spec, driver)?;
    let node = UverbsNode {
        device: Arc::new(proxycore::Device {
            name: device.name().to_owned(),
            driver,
            grant: Arc::clone(grant),
            host,
            filters,
        }),
        sandbox: processes.clone(),
        host_device: makedev(uverbs.major, uverbs.minor),
    };
    Ok(serving.node(&uverbs.name, Channel::create()?, node))
}

impl Serving {
    /// Prepares to serve a node, behind the tunnel if the sandbox is gVisor's.
    pub(super) fn node(
        &self,
        name: &str,
        channel: Arc<Channel>,
        node: impl Node + Endpoint,
    ) -> (NodeNumber, Start) {
        match &self.tunnel {
            Some(tunnel) => on_channel(name, channel, tunnel.node(node)),
            None => on_channel(name, channel, node),
        }
    }
}

/// Prepares to serve a node as it is.
pub(super) fn on_channel(
    name: &str,
    channel: Arc<Channel>,
    node: impl Node,
) -> (NodeNumber, Start) {
    let number = NodeNumber {
        name: name.to_owned(),
        major: channel.major(),
        minor: channel.minor(),
    };
    (number, Box::new(move || Ok(cusedev::serve(channel, node)?)))
}
