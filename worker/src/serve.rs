//! The main function of a worker, the host process that serves one grant (some RDMA devices and a policy). It sets
//! everything up, confines itself, answers its starter, and then serves the view (the grant's filtered sysfs) on the
//! main thread. Each device node is served by threads of its own.

use std::os::fd::AsFd;
use std::sync::Arc;

use common::handshake;
use ocispec::admission::Breach;
use ocispec::host::HostRoot;
use passthrough::WindowGuard;
use proxycore::policy::Feature;
use sysfsfs::{ReaderNetwork, Sysfs, View, ViewOptions};

use crate::components::Components;
use crate::manifest::{MANIFEST_FILE, Manifest, PRELOAD_FILE};
use crate::mounts::{Mounts, create_file};
use crate::node::PendingNode;
use crate::spec::{SeccompSource, Spec};
use crate::status::{ended, waived};
use crate::status_server::StatusServer;
use crate::{cm, conditions, gpus, harden, hotplug, uverbs};

/// Makes this process the worker for `spec`, and returns when the last mount of its view is gone.
///
/// The process must have one thread. Its standard input must be the helper's end of a [`handshake`] socket, on
/// which it sends the [`Manifest`] and the [`Mounts`], or the error that kept it from starting. Its standard output
/// must be an [`ended::refusals_file`].
pub fn run(spec: Spec) -> anyhow::Result<()> {
    // A panic ends the whole process, so that callers get errors. If only one thread died, the callers that wait
    // for it could not even be killed.
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print_panic(panic);
        std::process::abort();
    }));

    // A transparent huge page would hold 2 MiB for a thread's stack that needs a few KiB.
    let _ = rustix::thread::disable_transparent_huge_pages(true);

    let (manifest, mounts, serve_view) = match start(spec) {
        Ok(started) => started,
        Err(error) => return handshake::answer::<Manifest>(Err(error), &[]),
    };
    let descriptors = [&mounts.view, &mounts.nodes, &mounts.library].map(AsFd::as_fd);
    handshake::answer(Ok(manifest), &descriptors)?;
    // The worker ends with the last mount of its view, so it must not hold one itself.
    drop(mounts);
    serve_view()
}

/// Opens all that the worker needs, confines the process, and only then starts the threads that serve the sandbox.
///
/// The function that it returns serves the view until its last mount is gone, and then saves the counts of refusals.
fn start(spec: Spec) -> anyhow::Result<(Manifest, Mounts, impl FnOnce() -> anyhow::Result<()>)> {
    let (guard, breaches) = check_conditions(&spec)?;
    harden::drop_capabilities()?;

    let sysfs = match spec.network.as_deref() {
        Some(network) => HostRoot::at(None).sysfs(Some(network))?,
        None => Sysfs::at_or_host(spec.sysfs_root.as_deref())?,
    };
    let (mounts, fuse) = Mounts::new(&spec.instance)?;
    let mut components = Components::new(spec, guard, &sysfs, &mounts)?;
    let has_nodes = !components.spec.sysfs_only;
    if has_nodes && gpus::has_proprietary_nvidia_module() {
        components.reporter.warn_of_gpu_module()?;
    }
    let nodes = match has_nodes {
        true => create_nodes(&mut components, &mounts)?,
        false => Vec::new(),
    };
    let status_server = StatusServer::bind(&components.spec);
    waived::report(&components.spec.instance, &breaches)?;
    let view = create_view(&components, sysfs)?;
    let manifest = describe(&components, guard, &nodes, &view);
    create_file(&mounts.library, PRELOAD_FILE, cusedev::PRELOAD)?;
    let json = serde_json::to_vec(&manifest)?;
    create_file(&mounts.library, MANIFEST_FILE, &json)?;

    // The spec's relative paths have been resolved, and the starter's directory must not stay busy.
    std::env::set_current_dir("/")?;
    harden::set_resource_limits(
        components.grant.budget.limits(),
        components.devices.len(),
        components.spec.gvisor.is_some(),
    )?;
    harden::confine()?;

    if has_nodes {
        // The watcher and the nodes' threads all start from this thread, so that they share its credentials: the
        // kernel accepts a write to the host's rdma_cm file only with the credentials that opened it.
        Arc::clone(&components.processes.watcher).start()?;
        nodes.into_iter().try_for_each(PendingNode::start)?;
        hotplug::watch(components.devices.clone(), mounts.nodes.as_fd())?;
    }
    let reporter = Arc::clone(&components.reporter);
    if let Some(server) = status_server {
        server.start(components)?;
    }
    let serve_view = move || {
        let served = sysfsfs::serve(view, fuse);
        ended::save_refusals(|| reporter.refusals());
        Ok(served?)
    };
    Ok((manifest, mounts, serve_view))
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

/// Creates the grant's device nodes, and fills the mount that becomes the sandbox's `/dev/infiniband`.
fn create_nodes(components: &mut Components, mounts: &Mounts) -> anyhow::Result<Vec<PendingNode>> {
    let mut nodes = uverbs::nodes(components)?;
    nodes.extend(cm::node(components)?);
    if let Some(events) = components.events.clone() {
        let channel = cusedev::CuseChannel::create()?;
        nodes.push(PendingNode::new(abi::tunnel::EVENTS_NODE, channel, events));
    } else if components.spec.sysfs_root.is_none() {
        // The preload, our library in the sandbox, answers RDMA netlink queries from this file. It is optional: without
        // it libibverbs finds its devices in the view, and knows less about them.
        match components.addresses.netlink_answers() {
            Ok(answers) => drop(create_file(&mounts.nodes, abi::netlink::FILE, &answers)?),
            Err(error) => tracing::warn!("cannot ask RDMA netlink about the devices: {error}"),
        }
    }
    for node in &nodes {
        mounts.add_node(&node.number)?;
    }
    Ok(nodes)
}

/// Builds the view of `sysfs` that shows only the granted devices, and to each reader only its own GIDs.
fn create_view(components: &Components, sysfs: Sysfs) -> anyhow::Result<View> {
    // The netdevs of a captured sysfs, a saved copy, are in no namespace of this host, so its GIDs are not filtered.
    let is_live = components.spec.sysfs_root.is_none();
    let options = ViewOptions {
        hide_counters: !components.grant.features.has(Feature::Counters),
        reader: is_live.then(|| components.addresses.clone() as Arc<dyn ReaderNetwork>),
    };
    Ok(View::new(sysfs, components.devices.clone(), options)?)
}

/// The manifest of this worker.
fn describe(
    components: &Components,
    guard: WindowGuard,
    nodes: &[PendingNode],
    view: &View,
) -> Manifest {
    let devices = components.devices.iter();
    Manifest {
        version: Manifest::VERSION,
        instance: components.spec.instance.clone(),
        worker_pid: std::process::id(),
        devices: devices.map(|device| device.name().to_owned()).collect(),
        nodes: nodes.iter().map(|node| node.number.clone()).collect(),
        covers: view.covers(),
        runsc_covers: view.covers_for_runsc(),
        shows_netlink: components.grant.features.has(Feature::RdmaNetlink),
        has_low_windows: guard == WindowGuard::LowAddresses,
    }
}
