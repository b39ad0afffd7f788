//! Lends netdevs to a container, with their addresses and routes.
//!
//! A process of its own, the lender, holds the container's network namespace open and gives them back when
//! the container ends. A hook could not: a runtime that fails or is killed runs none, and the kernel
//! destroys a virtual netdev with its namespace.

mod filter;
pub mod link;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use common::files::Lock;
use common::{handshake, logs};
use grants::helper;
use grants::holders::Process;
use grants::supervisor::cgroup::Cgroups;

use link::{Link, Network};

/// For the lender of a container that has just ended.
const PATIENCE: Duration = Duration::from_secs(5);

/// Returns once the netdevs are in `network`, with the lender, unless they were all there already.
pub fn start_lender(
    name: &str,
    container: Process,
    network: &Path,
    netdevs: &[String],
) -> anyhow::Result<Option<Process>> {
    helper::start("lender", || lend(name, container, network, netdevs))
}

/// Runs `work` in a tokio runtime on this thread, as the netlink library needs.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_io().build()?.block_on(work)
}

/// The lender.
fn lend(name: &str, container: Process, network: &Path, netdevs: &[String]) -> anyhow::Result<()> {
    let _ = Cgroups::of_host().move_this_process();
    let answer = |lender| handshake::answer::<Option<Process>>(lender, &[]);
    block_on(async {
        let mut lending = match Lending::new(network) {
            Ok(lending) => lending,
            Err(error) => return answer(Err(error)),
        };
        match lending.move_in(netdevs).await {
            Ok(()) if lending.loans.is_empty() => answer(Ok(None)),
            Ok(()) => {
                // With the hook gone, the container is about to go too.
                let _ = answer(Process::of(std::process::id()).map(Some));
                container.wait();
                lending.give_back(name).await;
                Ok(())
            }
            Err(error) => {
                lending.give_back(name).await;
                answer(Err(error))
            }
        }
    })
}

struct Lending {
    host: Network,
    container: Network,
    loans: Vec<Loan>,
}

struct Loan {
    /// As it was on the host.
    link: Link,
    /// In the container, which may rename it.
    index: u32,
    _lock: Lock,
}

impl Lending {
    fn new(network: &Path) -> anyhow::Result<Lending> {
        Ok(Lending {
            host: Network::open("/proc/self/ns/net".as_ref())?,
            container: Network::open(network)?,
            loans: Vec::new(),
        })
    }

    async fn move_in(&mut self, names: &[String]) -> anyhow::Result<()> {
        for name in names {
            let moved = self.move_one(name).await;
            moved.with_context(|| format!("cannot move the netdev {name:?} into the container"))?;
        }
        Ok(())
    }

    async fn move_one(&mut self, name: &str) -> anyhow::Result<()> {
        ensure!(
            name.len() < libc::IFNAMSIZ && !name.contains('/'),
            "that is no netdev's name"
        );
        if self.container.index_of(name).await?.is_some() {
            ensure!(
                self.host.index_of(name).await?.is_none(),
                "the container has another of that name; rename one of them"
            );
            return Ok(());
        }
        let lock = Lock::take_within(&format!("netdev-{name}"), PATIENCE)
            .map_err(|_| anyhow!("another container has it; stop that one first"))?;
        let link = self.host.describe(name).await?;
        let link = link.context("the host has none of that name; see `ip link`")?;
        self.host.send(link.index, &link, &self.container).await?;
        let index = self
            .container
            .index_of(name)
            .await?
            .context("it did not arrive")?;
        self.loans.push(Loan {
            link: link.clone(),
            index,
            _lock: lock,
        });
        self.container.configure(index, &link).await
    }

    async fn give_back(&mut self, container: &str) {
        for Loan { link, index, _lock } in std::mem::take(&mut self.loans) {
            let returned = async {
                self.container.send(index, &link, &self.host).await?;
                let index = self
                    .host
                    .index_of(&link.name)
                    .await?
                    .context("it did not arrive")?;
                self.host.configure(index, &link).await
            };
            if let Err(error) = returned.await {
                logs::note(
                    container,
                    &format!("cannot give {} back to the host: {error:#}", link.name),
                );
            }
        }
    }
}
