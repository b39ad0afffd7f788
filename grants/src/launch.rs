//! Launches a worker, the process that serves a sandbox's RDMA devices (its grant), under a supervisor that cleans up
//! after it.
//!
//! The supervisor is a detached fork of the calling process (the launcher), so both can outlive the launcher.

use std::fs::File;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, anyhow};
use common::fork::Fork;
use common::handshake;
use worker::{Manifest, Mounts, Spec};

use crate::supervisor;
pub use crate::supervisor::{Lifetime, LogTarget};

/// A worker that has started and is serving.
pub struct Launched {
    /// What the worker serves.
    pub manifest: Manifest,
    /// The worker's mounts, not yet attached anywhere. The worker ends if they are dropped unattached.
    pub mounts: Mounts,
    /// The launcher's connection to the supervisor. Dropping it only matters for [`Lifetime::WhileLifelineOpen`].
    pub lifeline: Lifeline,
}

/// A socket to the supervisor that carries no data. It becomes readable when the supervisor exits, which is after
/// the worker has ended and its mounts are gone.
pub struct Lifeline(pub UnixStream);

impl Lifeline {
    /// Ends a worker that was launched with [`Lifetime::WhileLifelineOpen`], and waits, with no time limit, for the
    /// supervisor's clean-up.
    pub fn release(mut self) {
        let _ = self.0.shutdown(Shutdown::Write);
        let _ = self.0.read_to_end(&mut Vec::new());
    }
}

/// Forks a supervisor, which forks a worker for `spec`, and returns once the worker serves. The wait has no time limit,
/// but fails if the worker dies. This process must have a single thread.
pub fn launch(spec: &Spec, lifetime: Lifetime, log: LogTarget) -> anyhow::Result<Launched> {
    let (ours, theirs) = common::packet::pair()?;
    let (lifeline, their_lifeline) = UnixStream::pair()?;
    let stderr = match log {
        LogTarget::GrantLog => File::options().write(true).open("/dev/null")?.into(),
        LogTarget::Stderr => io::stderr().as_fd().try_clone_to_owned()?,
    };
    let fork = Fork {
        role: "supervisor",
        stdin: theirs.as_fd(),
        stdout: their_lifeline.as_fd(),
        stderr: stderr.as_fd(),
        kept: Vec::new(),
    };
    fork.detached(|| supervisor::run(spec, lifetime, log))
        .context("cannot start a worker")?;
    drop((theirs, their_lifeline));

    let (manifest, descriptors) = handshake::await_answer(ours, "worker")?;
    let [view, nodes, library] = descriptors
        .try_into()
        .map_err(|_| anyhow!("the worker's mounts did not arrive"))?;
    Ok(Launched {
        manifest,
        mounts: Mounts {
            view,
            nodes,
            library,
        },
        lifeline: Lifeline(lifeline),
    })
}
