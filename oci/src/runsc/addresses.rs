//! Restores, in the host's kernel, the IP addresses that runsc takes from a sandbox's RoCE links.
//!
//! With `--network=sandbox`, runsc moves every link's addresses into its own network stack as it starts the sandbox.
//! The kernel then drops the link's GIDs (the RDMA addresses that it derives from the IP ones), and the routes that the
//! RDMA connection manager needs. So a short-lived helper process saves the addresses and stops the gofer (runsc's file
//! server, without which no program can be loaded). It waits for runsc to take the addresses, adds them again, and
//! continues the gofer once the GIDs are back. A packet (tc) filter on each link keeps the host's stack from answering
//! the sandbox's packets.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use abi::cast::low_u32;
use anyhow::{Context, ensure};
use common::{handshake, logs};
use grants::helper;
use grants::holders::Process;
use ocispec::host::HostRoot;
use sysfsfs::Device;

use super::flags::ContainerFlags;
use super::gid_table::GidEntry;
use super::packet_sockets::PacketSocket;
use super::processes::StoppedProcess;
use crate::names::stable_hash;
use crate::netdevs::config::NetdevConfig;
use crate::netdevs::filter;
use crate::netdevs::namespace::NetNamespace;
use crate::shadow::Shadow;

/// How long runsc may take to set up the sandbox's network.
const RUNSC_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the kernel may take to update a GID table, which it does in the background.
const GID_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Whether runsc will take the addresses of this container's links, and then open a packet socket on each. It does
/// with `--network=sandbox`, in a network namespace that the spec names, unless it uses XDP.
pub fn are_taken(flags: &ContainerFlags<'_>) -> anyhow::Result<bool> {
    Ok(flags.config.namespace("network")?.is_some()
        && flags.given("network").is_none_or(|kind| kind == "sandbox")
        && flags
            .given("EXPERIMENTAL-xdp")
            .is_none_or(|mode| mode == "off"))
}

/// Starts the helper process for a sandbox's root container. Returns once the helper has saved the addresses and
/// stopped the gofer, so that the process `runsc` may go on to start the sandbox.
pub fn start_helper(shadow: &Shadow, runsc: u32, gofer: Option<Process>) -> anyhow::Result<()> {
    let runsc = Process::of(runsc)?;
    helper::start("addresses", || run_helper(&shadow.name, runsc, gofer))
        .context("cannot keep the addresses of the RoCE links")
}

/// The main function of the helper process. `name` is that of the container's shadow bundle, the wrapper's copy of its
/// bundle. The helper answers its starter before it restores anything, so a later failure only goes to the log.
fn run_helper(name: &str, runsc: Process, gofer: Option<Process>) -> anyhow::Result<()> {
    let Some(links) = RoceLinks::prepare(name)? else {
        return handshake::answer(Ok(()), &[]);
    };
    let _stopped = gofer.map(StoppedProcess::new);
    handshake::answer(Ok(()), &[])?;
    links.restore(runsc).inspect_err(|error| {
        logs::note(name, &format!("the sandbox may lack its GIDs: {error:#}"));
    })
}

/// Removes the tc filters of the container `name` from the links of the namespace at `network`, which may outlive
/// the container. A namespace that is gone, or a link without the filter, is no error.
pub fn remove_filters(name: &str, network: &Path) -> anyhow::Result<()> {
    let Ok(namespace) = NetNamespace::open(network) else {
        return Ok(());
    };
    for link in NetdevConfig::read_all(&namespace)? {
        let _ = filter::remove(&namespace, link.index, filter_handle(name));
    }
    Ok(())
}

/// Derives a nonzero tc filter handle from a container's name. Each container has its own handle, so that its
/// clean-up does not remove the filter of the next container in the same namespace.
fn filter_handle(name: &str) -> u32 {
    low_u32(stable_hash(&[name.as_bytes()])) | 1
}

/// The links of a sandbox that have GIDs, as they were before runsc started the sandbox.
struct RoceLinks {
    /// The path of the sandbox's network namespace.
    path: PathBuf,
    namespace: NetNamespace,
    links: Vec<NetdevConfig>,
    /// The RDMA devices that are visible from that namespace.
    devices: Vec<Device>,
    /// The entries in those devices' GID tables that come from the links' addresses.
    gids: Vec<GidEntry>,
    /// The packet sockets that the namespace had before runsc opened its own.
    sockets: Vec<PacketSocket>,
}

impl RoceLinks {
    /// Saves the RoCE links of the container `name`, and adds the tc filter to each. Returns `None` if there are
    /// none.
    fn prepare(name: &str) -> anyhow::Result<Option<RoceLinks>> {
        let record = Shadow::named(name)?.required_record()?;
        let Some(path) = record.sandbox.and_then(|sandbox| sandbox.network) else {
            return Ok(None);
        };
        let namespace = NetNamespace::open(&path)?;
        let devices = HostRoot::at(None).sysfs(Some(&path))?.devices()?;
        let mut links = NetdevConfig::read_all(&namespace)?;
        links.retain(|link| link.is_up && link.gids().next().is_some());
        if links.is_empty() {
            return Ok(None);
        }
        let mut gids: Vec<_> = devices.iter().flat_map(GidEntry::all).collect();
        gids.retain(|gid| links.iter().any(|link| gid.comes_from(link)));
        // A netdev that has just been moved into the container may not have its GIDs yet, so it is taken for a RoCE
        // link even if it has none.
        links.retain(|link| {
            record.netdevs.contains(&link.name) || gids.iter().any(|gid| gid.comes_from(link))
        });
        for link in &links {
            let added = filter::add(&namespace, link.index, filter_handle(name));
            added.with_context(|| {
                format!(
                    "cannot add a tc filter to {}; run `modprobe -a sch_ingress cls_bpf`, or use --network=host",
                    link.name
                )
            })?;
        }
        Ok((!links.is_empty()).then_some(RoceLinks {
            sockets: PacketSocket::all(&path)?,
            path,
            namespace,
            links,
            devices,
            gids,
        }))
    }

    /// Waits for `runsc` to take the addresses or to exit, adds them again, and waits for their GIDs. The addresses
    /// are added even after a timeout.
    fn restore(&self, runsc: Process) -> anyhow::Result<()> {
        // runsc opens a link's socket after it has removed the link's addresses.
        let is_done = || {
            let mut sockets = PacketSocket::all(&self.path).unwrap_or_default();
            sockets.retain(|socket| !self.sockets.contains(socket));
            let has_socket =
                |link: &NetdevConfig| sockets.iter().any(|socket| socket.link_index == link.index);
            self.links.iter().all(has_socket)
        };
        let is_in_time = wait_for(RUNSC_TIMEOUT, || is_done() || !runsc.is_running());
        // Wait for the kernel to delete the GIDs of the removed addresses, or a stale entry would be mistaken for a
        // restored one. A link-local GID is never deleted, since the kernel also derives it from the MAC address. If
        // this wait times out, the addresses are added all the same.
        let stripped = NetdevConfig::read_all(&self.namespace)?;
        let is_stale = |gid: &GidEntry| {
            !gid.address.is_unicast_link_local()
                && !stripped.iter().any(|link| gid.comes_from(link))
                && gid.is_still_in_table()
        };
        wait_for(GID_TIMEOUT, || !self.gids.iter().any(is_stale));
        for link in &self.links {
            link.apply(&self.namespace, link.index)?;
        }
        let are_back = wait_for(GID_TIMEOUT, || {
            let now: Vec<_> = self.devices.iter().flat_map(GidEntry::all).collect();
            let copies = |gid: &GidEntry, all: &[GidEntry]| {
                all.iter().filter(|other| gid.is_same_gid(other)).count()
            };
            // Entries are counted, because an address has one for each version of RoCE.
            (self.gids.iter()).all(|gid| copies(gid, &now) >= copies(gid, &self.gids))
        });
        ensure!(
            is_in_time,
            "runsc did not set up its network within {} s; start the container again",
            RUNSC_TIMEOUT.as_secs()
        );
        ensure!(
            are_back,
            "the kernel has not listed them again; see `rdma link` and `dmesg`"
        );
        Ok(())
    }
}

/// Polls `condition`, and returns whether it became true within `timeout`.
fn wait_for(timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + timeout;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    true
}
