//! Forks the worker's two children, and waits for their end.
//!
//! The *parser* serves the sandbox with no privilege. The *broker* does for it what takes one. They are a pair: the
//! broker's state is of no use to another parser.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;

use anyhow::{Context, bail};
use common::children::{describe_failure, next_exit};
use common::fork::Fork;
use common::{handshake, packet};
use cusedev::CuseChannel;
use rustix::process::{Pid, Signal, WaitStatus, getpid, kill_process};
use rustix::stdio::{stderr, stdout};

use crate::parser::{self, ParserStart};
use crate::setup::Setup;
use crate::status::Crashes;
use crate::{admission, harden};

/// A running parser and its broker.
pub struct Children {
    parser: Pid,
    broker: Pid,
    /// A copy of the parser's end of the broker's socket. The broker cleans up once that is closed, which must be after
    /// the parser's last file has been released.
    broker_socket: OwnedFd,
}

impl Children {
    /// Starts a parser that serves the nodes whose CUSE devices are `channels`, and its broker.
    pub fn start(
        setup: &Setup,
        channels: Vec<Arc<CuseChannel>>,
        crashes: &Crashes,
    ) -> anyhow::Result<Children> {
        let (broker_socket, brokers_end) = packet::pair()?;
        let broker = start_broker(setup, brokers_end).context("cannot start the broker")?;
        let start = ParserStart {
            channels,
            view: setup.view.endpoint()?,
            broker: broker_socket.try_clone()?,
            broker_pid: broker.as_raw_pid().cast_unsigned(),
            crashes: crashes.clone(),
        };
        let (ours, theirs) = packet::pair()?;
        let fork = Fork {
            role: "parser",
            stdin: theirs.as_fd(),
            stdout: stdout(),
            stderr: stderr(),
            kept: numbers([setup.parser_descriptors(), start.descriptors()].concat()),
        };
        // This process drops `start` with the closure, so the parser alone keeps the nodes and the view's requests.
        let parser = fork
            .child(move || parser::run(setup, start))
            .context("cannot start the parser")?;
        drop(theirs);
        // The first parser answers before any sandbox can reach it. A later one's answer could be a tenant's work.
        if crashes.count == 0 {
            handshake::await_answer::<()>(ours, "parser")?;
        }
        Ok(Children {
            parser,
            broker,
            broker_socket,
        })
    }

    /// Waits until the parser has ended, and kills it if the broker ends first. Returns which of them crashed and how,
    /// or `None` if the view is gone. Fails if a new parser would not be safe.
    pub fn wait(self, setup: &Setup) -> anyhow::Result<Option<String>> {
        let (first, status) = wait_for_any(&[self.parser, self.broker])?;
        if first == self.broker {
            kill_process(self.parser, Signal::KILL)?;
            wait_for_any(&[self.parser])?;
        }
        if setup.view.is_gone() {
            return Ok(None);
        }
        let role = if first == self.broker {
            "broker"
        } else {
            "parser"
        };
        let cause = format!(
            "the {role} {}",
            describe_failure(status).as_deref().unwrap_or("has exited")
        );
        drop(self.broker_socket);
        // Under gVisor the broker must first unpin the programs' pages, since nobody watches those any more.
        if setup.spec.gvisor.is_some()
            && (first == self.broker || wait_for_any(&[self.broker])?.1.exit_status() != Some(0))
        {
            bail!(
                "{}: {cause}, and the sandbox's pinned memory could not be released",
                setup.spec.grant
            );
        }
        Ok(Some(cause))
    }
}

/// Waits until one of `children` has ended. Earlier brokers that end meanwhile are reaped too.
fn wait_for_any(children: &[Pid]) -> io::Result<(Pid, WaitStatus)> {
    loop {
        let (child, status) = next_exit()?;
        if children.contains(&child) {
            return Ok((child, status));
        }
    }
}

/// Forks the broker, which serves `socket`.
fn start_broker(setup: &Setup, socket: OwnedFd) -> anyhow::Result<Pid> {
    let (spec, worker) = (&setup.spec, getpid());
    let config = broker::Config {
        proc: setup.proc.try_clone()?,
        mount_source: spec.instance.clone(),
        served_nodes: setup
            .nodes
            .iter()
            .map(|node| rustix::fs::makedev(node.major, node.minor))
            .collect(),
        nodes_directory: setup.nodes_directory.try_clone()?,
        devices: setup
            .uverbs
            .iter()
            .map(|uverbs| uverbs.host.clone())
            .collect(),
        rdma_cm: setup.rdma_cm.clone(),
        network: setup.network.try_clone()?,
        is_gvisor: spec.gvisor.is_some(),
        memlock: spec.delegate_memlock(),
        max_channels: harden::max_threads(spec, setup.devices.len()).try_into()?,
        no_preload: cusedev::NO_PRELOAD,
        check_container: admission::checker(spec),
    };
    let null = File::options().read(true).write(true).open("/dev/null")?;
    let kept = vec![
        socket.as_fd(),
        config.proc.as_fd(),
        config.nodes_directory.as_fd(),
        config.network.as_fd(),
    ];
    let fork = Fork {
        role: "broker",
        stdin: null.as_fd(),
        stdout: null.as_fd(),
        stderr: stderr(),
        kept: numbers(kept),
    };
    Ok(fork.child(move || {
        harden::confine_broker(worker)?;
        Ok(broker::run(config, socket)?)
    })?)
}

fn numbers(descriptors: Vec<BorrowedFd<'_>>) -> Vec<RawFd> {
    descriptors.iter().map(AsRawFd::as_raw_fd).collect()
}
