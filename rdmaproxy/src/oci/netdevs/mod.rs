//! Lends netdevs to a container, with their addresses and routes.
//!
//! A process of its own, the lender, holds the container's network namespace open and gives them back when
//! the container ends. A hook could not: a runtime that fails or is killed runs none, and the kernel
//! destroys a virtual netdev with its namespace.

mod link;

use std::fs::File;
use std::io::{Read, Write};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};

use crate::grants::files::Lock;
use crate::grants::holders::Process;
use crate::grants::logs;
use crate::launch::{detach, this_program};
use crate::supervisor::cgroup::Cgroups;
use link::{Link, Network};

/// For the lender of a container that has just ended.
const PATIENCE: Duration = Duration::from_secs(5);

/// The lender's answer: itself, unless the netdevs were all there already.
type Answer = Result<Option<Process>, String>;

/// Returns once the netdevs are in place.
pub fn start_lender(
    name: &str,
    container: Process,
    netdevs: &[String],
) -> anyhow::Result<Option<Process>> {
    let (mut answers, theirs) = std::io::pipe()?;
    let mut lender = this_program("oci");
    lender
        .args(["lend", "--", name, &container.to_string()])
        .args(netdevs);
    lender
        .stdin(Stdio::null())
        .stdout(theirs)
        .stderr(Stdio::null())
        .current_dir("/");
    detach(&mut lender);
    lender.status().context("cannot start a lender")?;
    drop(lender);
    let mut text = Vec::new();
    answers.read_to_end(&mut text)?;
    let answer: Answer = serde_json::from_slice(&text).context("the lender of the netdevs died")?;
    answer.map_err(|message| anyhow!(message))
}

/// The lender.
pub fn lend(name: &str, container: &str, netdevs: &[String]) -> anyhow::Result<()> {
    let container = Process::parse(container).context("no container is named")?;
    let _ = Cgroups::of_host().move_this_process();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    runtime.block_on(async {
        let mut lending = match Lending::new(container) {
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

/// Closes standard output too, which the hook waits for.
fn answer(outcome: anyhow::Result<Option<Process>>) -> anyhow::Result<()> {
    let answer: Answer = outcome.map_err(|error| format!("{error:#}"));
    let mut output = std::io::stdout();
    output.write_all(&serde_json::to_vec(&answer)?)?;
    output.flush()?;
    Ok(rustix::stdio::dup2_stdout(File::open("/dev/null")?)?)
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
    fn new(container: Process) -> anyhow::Result<Lending> {
        Ok(Lending {
            host: Network::open("/proc/self/ns/net".as_ref())?,
            container: Network::open(format!("/proc/{}/ns/net", container.pid).as_ref())?,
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
