//! Starts a worker that owes nothing to the process that started it.

use std::fs::File;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, anyhow};
use common::handshake;
use worker::{Manifest, Mounts, Spec};

use crate::fork::Fork;
use crate::supervisor;
pub use crate::supervisor::{Lifetime, Log};

pub struct Launched {
    pub manifest: Manifest,
    pub mounts: Mounts,
    pub lifeline: Lifeline,
}

/// A socket to the supervisor, which closes it when the worker has ended and its mounts are gone.
pub struct Lifeline(pub UnixStream);

impl Lifeline {
    /// Ends a worker that lives [`Lifetime::WhileHeld`], and waits for the clean-up.
    pub fn release(mut self) {
        let _ = self.0.shutdown(Shutdown::Write);
        let _ = self.0.read_to_end(&mut Vec::new());
    }
}

/// Starts a supervisor, which starts a worker, and returns once that serves. This process must have one thread.
pub fn launch(spec: &Spec, lifetime: Lifetime, log: Log) -> anyhow::Result<Launched> {
    let (ours, theirs) = handshake::pair()?;
    let (lifeline, their_lifeline) = UnixStream::pair()?;
    let stderr = match log {
        Log::OfGrant => File::options().write(true).open("/dev/null")?.into(),
        Log::Shared => io::stderr().as_fd().try_clone_to_owned()?,
    };
    let fork = Fork {
        role: "supervisor",
        stdin: theirs.as_fd(),
        stdout: their_lifeline.as_fd(),
        stderr: stderr.as_fd(),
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
