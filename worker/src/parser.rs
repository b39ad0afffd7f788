//! The parser: the process that reads and checks a sandbox's requests. It gives up all privilege before it reads one.
//!
//! It serves the view (the grant's filtered sysfs) on one thread, and each device node on threads of its own.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use common::handshake;
use cusedev::CuseChannel;
use proxycore::policy::Feature;
use sysfsfs::{Endpoint, View, ViewOptions};

use crate::addresses::ViewNetwork;
use crate::components::Components;
use crate::setup::Setup;
use crate::status::Crashes;
use crate::status_server::StatusServer;
use crate::{cm, harden, hotplug, uverbs};

/// What each parser is given anew.
pub struct ParserStart {
    /// The CUSE device of each of the [`Setup::nodes`].
    pub channels: Vec<Arc<CuseChannel>>,
    /// The parser's end of the view's FUSE connection.
    pub view: Endpoint,
    /// The socket to the broker, the privileged process that acts on the sandbox's tasks.
    pub broker: OwnedFd,
    /// The broker's process id.
    pub broker_pid: u32,
    /// The crashes of earlier parsers and brokers.
    pub crashes: Crashes,
}

impl ParserStart {
    /// The descriptors that the parser must keep.
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let channels = self.channels.iter().map(|channel| channel.as_fd());
        channels
            .chain(self.view.descriptors())
            .chain([self.broker.as_fd()])
            .collect()
    }
}

/// Makes this process, a fork of the worker, its parser. It tells the worker on standard input once it serves, and
/// returns when the last mount of the view is gone.
pub fn run(setup: &Setup, start: ParserStart) -> anyhow::Result<()> {
    let threads = harden::max_threads(&setup.spec, setup.devices.len());
    harden::confine_parser(
        &setup.parser_root,
        threads,
        common::task::pid(setup.worker_pid)?,
    )?;

    let components = Components::new(setup, start.broker, start.crashes)?;
    let mut channels = start.channels.into_iter();
    // Every device must have charged what earlier parsers left before any node is served.
    let nodes = uverbs::nodes(setup, &components)?;
    Arc::clone(&components.processes.watcher).start()?;
    for (node, channel) in nodes.into_iter().zip(&mut channels) {
        components.serve(channel, node)?;
    }
    if let Some((host, channel)) = setup.rdma_cm.iter().zip(&mut channels).next() {
        let node = cm::node(&components, host, channel.minor());
        components.serve(channel, node)?;
    }
    if let Some((events, channel)) = components.events.clone().zip(channels.next()) {
        cusedev::serve(channel, events)?;
    }
    if !setup.uverbs.is_empty() {
        hotplug::watch(
            setup.devices.clone(),
            setup.uevents.try_clone()?,
            &components.processes,
        )?;
    }

    let options = ViewOptions {
        hide_counters: !components.grant.features.has(Feature::Counters),
        reader: Some(Arc::new(ViewNetwork {
            addresses: Arc::clone(&components.addresses),
            processes: Arc::clone(&components.processes),
            // The netdevs of a captured sysfs, a saved copy, are in no namespace of this host.
            filters_gids: setup.spec.sysfs_root.is_none(),
        })),
    };
    let view = View::new(setup.sysfs.clone(), setup.devices.clone(), options)?;
    let reporter = Arc::clone(&components.reporter);
    StatusServer::start(setup, components, start.broker_pid)?;
    // The worker waits only for its first parser's answer.
    let _ = handshake::answer(Ok(()), &[]);
    let served = sysfsfs::serve(view, start.view);
    reporter.save_counts();
    Ok(served?)
}
