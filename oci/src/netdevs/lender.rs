//! Moves network interfaces (netdevs) from the host into a container, with their addresses and routes, and back when it
//! ends.
//!
//! A helper process, the lender, does both. It holds the container's network namespace open, and waits for the
//! container's first process to exit. A `poststop` hook could not do the job: a runtime that fails or is killed runs
//! no hook, and the kernel destroys a virtual netdev along with its namespace.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use common::files::Lock;
use common::{handshake, logs};
use grants::helper;
use grants::holders::Process;
use grants::supervisor::cgroup::Cgroups;

use super::config::NetdevConfig;
use super::namespace::NetNamespace;

/// How long to wait for a netdev's lock. The lender of a container that has just ended may still hold it.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// Starts a lender, and waits until it has moved `netdevs` into the namespace at `network`. It moves them back when
/// `container` exits, and reports a failure to do so in the log called `log_name`.
///
/// Returns the lender's process, or `None` if all of the netdevs were in the namespace already.
pub fn start(
    log_name: &str,
    container: Process,
    network: &Path,
    netdevs: &[String],
) -> anyhow::Result<Option<Process>> {
    helper::start("lender", || {
        // Leave the runtime's cgroup, which systemd or a kubelet may kill while the container still runs. A failure to
        // leave is ignored.
        let _ = Cgroups::of_host().move_this_process();
        let mut lender = Lender::new(network)?;
        let moved = netdevs.iter().try_for_each(|name| {
            let moved = lender.move_to_container(name);
            moved.with_context(|| format!("cannot move the netdev {name:?} into the container"))
        });
        if moved.is_ok() {
            if lender.moved.is_empty() {
                return handshake::answer(Ok(None::<Process>), &[]);
            }
            // The answer fails only if the hook that started us has died. The container then ends too, and its
            // netdevs must still be moved back.
            let _ = handshake::answer(Process::of(std::process::id()).map(Some), &[]);
            container.wait();
        }
        lender.move_all_back(log_name);
        moved
    })
}

/// The two network namespaces, and the netdevs that have been moved from one to the other.
struct Lender {
    host: NetNamespace,
    container: NetNamespace,
    moved: Vec<MovedNetdev>,
}

/// A netdev of the host's that is now in the container.
struct MovedNetdev {
    /// The netdev's configuration on the host, before the move.
    config: NetdevConfig,
    /// The netdev's index in the container. The name cannot identify it, since the container may rename it.
    index: u32,
    /// Keeps other lenders from taking the netdev until it is back on the host and configured.
    _lock: Lock,
}

impl Lender {
    fn new(network: &Path) -> anyhow::Result<Lender> {
        Ok(Lender {
            host: NetNamespace::open("/proc/self/ns/net".as_ref())?,
            container: NetNamespace::open(network)?,
            moved: Vec::new(),
        })
    }

    /// Moves one netdev into the container and configures it there, unless the container has it already.
    fn move_to_container(&mut self, name: &str) -> anyhow::Result<()> {
        ensure!(
            name.len() < libc::IFNAMSIZ && !name.contains('/'),
            "that is no netdev's name"
        );
        if self.container.index_of(name)?.is_some() {
            ensure!(
                self.host.index_of(name)?.is_none(),
                "the container has another of that name; rename one of them"
            );
            return Ok(());
        }
        let lock = Lock::take_within(&format!("netdev-{name}"), LOCK_TIMEOUT)
            .map_err(|_| anyhow!("another container has it; stop that one first"))?;
        let config = NetdevConfig::read(&self.host, name)?;
        let config = config.context("the host has none of that name; see `ip link`")?;
        let index = self.host.move_link(config.index, name, &self.container)?;
        self.moved.push(MovedNetdev {
            config: config.clone(),
            index,
            _lock: lock,
        });
        config.apply(&self.container, index)
    }

    /// Moves every netdev back to the host, under its old name, and restores its configuration. A failure is
    /// logged, and does not stop the others.
    fn move_all_back(self, log_name: &str) {
        for netdev in self.moved {
            let name = &netdev.config.name;
            let moved = self.container.move_link(netdev.index, name, &self.host);
            if let Err(error) = moved.and_then(|index| netdev.config.apply(&self.host, index)) {
                let text = format!("cannot give {name} back to the host: {error:#}");
                logs::note(log_name, &text);
            }
        }
    }
}
