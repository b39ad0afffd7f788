//! Keeps the addresses of a sandbox's RoCE links on the host's side.
//!
//! With `--network=sandbox`, runsc moves every link's addresses into its own network stack as it starts the
//! sandbox. The kernel then drops the link's GIDs, and the routes that rdma_cm needs. So a short-lived process
//! stops the gofer, without which no program can be loaded, lets runsc take the addresses, puts them back, and
//! continues the gofer once the GIDs are there again. A filter on each link keeps the host's stack from answering
//! the sandbox's packets.

use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use common::namespace;
use common::{handshake, logs};
use grants::helper;
use grants::holders::Process;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use ocispec::host::HostRoot;
use serde::{Deserialize, Serialize};
use sysfsfs::Device;

use super::flags::Flags;
use crate::netdevs::block_on;
use crate::netdevs::link::{Link, Network};
use crate::shadow::{Shadow, hash};

/// How long runsc may take to reach the links.
const RUNSC_PATIENCE: Duration = Duration::from_secs(60);
/// How long the kernel may take to update a GID table, which it does in the background.
const GID_PATIENCE: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// When a root container's addresses have to be put back.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// Straight after its hooks, as for `run`.
    AfterHooks,
    /// At `start`. The hook adds the gofer.
    AtStart { gofer: Option<Process> },
    /// It has been started, so its links may have our filter.
    Started,
}

/// Whether runsc will take addresses, and then open a packet socket on each link, as it does without XDP.
pub fn are_taken(flags: &Flags<'_>) -> anyhow::Result<bool> {
    Ok(flags.config.namespace("network")?.is_some()
        && flags.given("network").is_none_or(|kind| kind == "sandbox")
        && flags
            .given("EXPERIMENTAL-xdp")
            .is_none_or(|mode| mode == "off"))
}

/// From a hook, the gofer of the runsc that called it. A container with nothing to serve has none.
pub fn find_gofer() -> Option<Process> {
    let runsc = std::os::unix::process::parent_id();
    let threads = std::fs::read_dir(format!("/proc/{runsc}/task")).ok()?;
    let lists = threads.flatten().map(|task| task.path().join("children"));
    let lists: Vec<_> = lists.flat_map(std::fs::read_to_string).collect();
    let is_gofer = |pid: &&str| {
        std::fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|words| words.starts_with(b"runsc-gofer\0"))
    };
    let mut children = lists.iter().flat_map(|list| list.split_whitespace());
    Process::of(children.find(is_gofer)?.parse().ok()?).ok()
}

/// Starts the process that runs [`keep`], and returns once `runsc` may go on to start the sandbox.
pub fn start_keeping(shadow: &Shadow, runsc: u32, gofer: Option<Process>) -> anyhow::Result<()> {
    let runsc = Process::of(runsc)?;
    helper::start("addresses", || keep(&shadow.name, runsc, gofer))
        .context("cannot keep the addresses of the RoCE links")
}

/// The process that puts the addresses back.
fn keep(name: &str, runsc: Process, gofer: Option<Process>) -> anyhow::Result<()> {
    let answer = |outcome| handshake::answer(outcome, &[]);
    block_on(async {
        let links = match RoceLinks::prepare(name).await {
            Ok(Some(links)) => links,
            other => return answer(other.map(drop)),
        };
        let _stopped = gofer.map(Stopped::new);
        answer(Ok(()))?;
        let restored = links.restore(runsc).await;
        restored.inspect_err(|error| {
            logs::note(name, &format!("the sandbox may lack its GIDs: {error:#}"));
        })
    })
}

/// Takes a container's filters off the links of a namespace that outlives it.
pub fn remove_filters(name: &str, network: &Path) -> anyhow::Result<()> {
    block_on(async {
        let Ok(network) = Network::open(network) else {
            return Ok(());
        };
        for link in network.describe_all().await? {
            network.remove_filter(link.index, filter_handle(name)).await;
        }
        Ok(())
    })
}

/// Each container has its own, so the end of one leaves its successor's filter alone.
fn filter_handle(name: &str) -> u32 {
    hash(&[name.as_bytes()]) as u32 | 1
}

/// The links of a sandbox that carry GIDs, as they were before runsc started it.
struct RoceLinks {
    path: PathBuf,
    network: Network,
    links: Vec<Link>,
    devices: Vec<Device>,
    /// The GIDs that come from their addresses.
    gids: Vec<Gid>,
    /// The packet sockets that were there before runsc's.
    sockets: Vec<PacketSocket>,
}

impl RoceLinks {
    /// Finds the links and adds the filters. None if the sandbox has no RoCE link.
    async fn prepare(name: &str) -> anyhow::Result<Option<RoceLinks>> {
        let record = Shadow::named(name)?.record()?;
        let record = record.context("the wrapper has no record of this container")?;
        let Some(path) = record.sandbox.and_then(|sandbox| sandbox.network) else {
            return Ok(None);
        };
        let network = Network::open(&path)?;
        let devices = HostRoot::at(None).sysfs(Some(&path))?.devices()?;
        let mut links = network.describe_all().await?;
        links.retain(|link| link.is_up && link.gids().next().is_some());
        if links.is_empty() {
            return Ok(None);
        }
        let mut gids: Vec<_> = devices.iter().flat_map(Gid::all).collect();
        gids.retain(|gid| links.iter().any(|link| gid.comes_from(link)));
        // A netdev that was lent a moment ago may not have its GIDs yet.
        links.retain(|link| {
            record.netdevs.contains(&link.name) || gids.iter().any(|gid| gid.comes_from(link))
        });
        for link in &links {
            let added = network.add_filter(link.index, filter_handle(name)).await;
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
            network,
            links,
            devices,
            gids,
        }))
    }

    async fn restore(&self, runsc: Process) -> anyhow::Result<()> {
        // runsc opens a link's socket after it has removed the link's addresses.
        let is_done = || {
            let mut sockets = PacketSocket::all(&self.path).unwrap_or_default();
            sockets.retain(|socket| !self.sockets.contains(socket));
            let has_socket = |link: &Link| sockets.iter().any(|socket| socket.link == link.index);
            self.links.iter().all(has_socket)
        };
        let is_in_time = wait_for(RUNSC_PATIENCE, || is_done() || !runsc.is_running());
        // A GID that has yet to go would pass for one that is back. A link-local one stays, since the kernel also
        // makes it from the MAC address.
        let stripped = self.network.describe_all().await?;
        let is_to_go = |gid: &Gid| {
            !gid.address.is_unicast_link_local()
                && !stripped.iter().any(|link| gid.comes_from(link))
                && gid.is_in_its_slot()
        };
        wait_for(GID_PATIENCE, || !self.gids.iter().any(is_to_go));
        for link in &self.links {
            self.network.configure(link.index, link).await?;
        }
        let are_back = wait_for(GID_PATIENCE, || {
            let now: Vec<_> = self.devices.iter().flat_map(Gid::all).collect();
            let copies =
                |gid: &Gid, all: &[Gid]| all.iter().filter(|other| gid.is_like(other)).count();
            // An address has a GID for each version of RoCE.
            (self.gids.iter()).all(|gid| copies(gid, &now) >= copies(gid, &self.gids))
        });
        ensure!(
            is_in_time,
            "runsc did not set up its network within {} s; start the container again",
            RUNSC_PATIENCE.as_secs()
        );
        ensure!(
            are_back,
            "the kernel has not listed them again; see `rdma link` and `dmesg`"
        );
        Ok(())
    }
}

/// Whether the condition came true in time.
fn wait_for(patience: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + patience;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    true
}

/// A filled slot of a GID table.
struct Gid {
    device: Device,
    port: u32,
    index: u32,
    address: Ipv6Addr,
    netdev: String,
}

impl Gid {
    fn all(device: &Device) -> Vec<Gid> {
        let of_port = |port| {
            let table =
                (0..).map_while(move |index| Some((index, Gid::read(device, port, index)?)));
            let filled = table.filter(|(_, address)| !address.is_unspecified());
            filled.filter_map(move |(index, address)| {
                Some(Gid {
                    device: device.clone(),
                    port,
                    index,
                    address,
                    netdev: device.attribute(format!("ports/{port}/gid_attrs/ndevs/{index}"))?,
                })
            })
        };
        let is_roce = |port: &u32| device.link_layer(*port).as_deref() == Some("Ethernet");
        let ports = device.ports().into_iter().filter(is_roce);
        ports.flat_map(of_port).collect()
    }

    /// None past the end of the table.
    fn read(device: &Device, port: u32, index: u32) -> Option<Ipv6Addr> {
        let text = device.attribute(format!("ports/{port}/gids/{index}"))?;
        text.parse().ok()
    }

    fn comes_from(&self, link: &Link) -> bool {
        self.netdev == link.name && link.gids().any(|address| address == self.address)
    }

    fn is_in_its_slot(&self) -> bool {
        Gid::read(&self.device, self.port, self.index) == Some(self.address)
    }

    /// Whether it is the same address on the same netdev and port, in any slot.
    fn is_like(&self, other: &Gid) -> bool {
        (&self.device, self.port, self.address, &self.netdev)
            == (&other.device, other.port, other.address, &other.netdev)
    }
}

/// A line of `/proc/net/packet`.
#[derive(PartialEq)]
struct PacketSocket {
    /// The index of the link that it is bound to.
    link: u32,
    inode: u64,
}

impl PacketSocket {
    fn all(network: &Path) -> anyhow::Result<Vec<PacketSocket>> {
        // The file is missing until the first such socket has loaded the kernel's module.
        let table = namespace::enter(network, || {
            Ok(std::fs::read_to_string("/proc/thread-self/net/packet").unwrap_or_default())
        })?;
        let parse = |line: &str| {
            let columns: Vec<_> = line.split_whitespace().collect();
            Some(PacketSocket {
                link: columns.get(4)?.parse().ok()?,
                inode: columns.get(8)?.parse().ok()?,
            })
        };
        Ok(table.lines().filter_map(parse).collect())
    }
}

/// A process that is stopped until this is dropped.
struct Stopped(Process);

impl Stopped {
    fn new(process: Process) -> Stopped {
        let stopped = Stopped(process);
        stopped.signal(Signal::SIGSTOP);
        stopped
    }

    fn signal(&self, signal: Signal) {
        if self.0.is_running() {
            let _ = kill(Pid::from_raw(self.0.pid as i32), signal);
        }
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        self.signal(Signal::SIGCONT);
    }
}
