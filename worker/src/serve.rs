//! The worker's main process. It opens what a grant (some RDMA devices and a policy) needs. Then it starts the parser,
//! which serves the sandbox with no privilege, and the broker, which does what takes one. It replaces both after a
//! crash, if that is safe. It reads nothing from the sandbox.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use common::handshake;

use crate::children::Children;
use crate::harden;
use crate::manifest::Manifest;
use crate::mounts::Mounts;
use crate::setup::Setup;
use crate::spec::Spec;
use crate::status::Crashes;

/// How many crashes within [`CRASH_PERIOD`] end the worker. That also bounds a tenant's guesses at an exploit.
const MAX_CRASHES: usize = 64;
const CRASH_PERIOD: Duration = Duration::from_secs(3600);

/// Makes this process the worker for `spec`, and returns when the last mount of its view (its filtered sysfs) is gone.
///
/// The process must have one thread. Its standard input must be one end of a [`handshake`] socket, on
/// which it sends the [`Manifest`] and the [`Mounts`], or the error that kept it from starting. Its standard output
/// must be an [`ended::counts_file`](crate::status::ended::counts_file).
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

    let (setup, manifest, mounts, children) = match start(spec) {
        Ok(started) => started,
        Err(error) => return handshake::answer::<Manifest>(Err(error), &[]),
    };
    let descriptors = [&mounts.view, &mounts.nodes, &mounts.library].map(AsFd::as_fd);
    handshake::answer(Ok(manifest), &descriptors)?;
    // The worker ends with the last mount of its view, so it must not hold one itself.
    drop(mounts);
    keep_serving(&setup, children)
}

/// Opens all that the grant needs, and starts the first parser and broker.
fn start(spec: Spec) -> anyhow::Result<(Setup, Manifest, Mounts, Children)> {
    let (setup, mounts, channels) = Setup::new(spec)?;
    let manifest = setup.publish(&mounts)?;
    // The spec's relative paths have been resolved, and the starter's directory must not stay busy.
    std::env::set_current_dir("/")?;
    harden::set_resource_limits(&setup.spec, setup.devices.len())?;
    let children = Children::start(&setup, channels, &Crashes::default())?;
    Ok((setup, manifest, mounts, children))
}

/// Replaces the parser and the broker after each crash, until the view is gone. Fails if they crash too often, or if
/// a gVisor sandbox's pinned memory could not be released.
fn keep_serving(setup: &Setup, mut children: Children) -> anyhow::Result<()> {
    let (mut crashes, mut recent) = (Crashes::default(), VecDeque::new());
    loop {
        let Some(cause) = children.wait(setup)? else {
            return Ok(());
        };
        recent.retain(|crash: &Instant| crash.elapsed() < CRASH_PERIOD);
        recent.push_back(Instant::now());
        ensure!(
            recent.len() < MAX_CRASHES,
            "{}: {cause}; that makes {MAX_CRASHES} crashes in an hour, so the worker gives up",
            setup.spec.grant
        );
        crashes = Crashes {
            count: crashes.count + 1,
            last_cause: Some(cause.clone()),
        };
        let started = setup
            .recreate_nodes()
            .and_then(|channels| Children::start(setup, channels, &crashes));
        children = started
            .with_context(|| format!("{}: {cause}, and cannot be replaced", setup.spec.grant))?;
        tracing::error!(
            "{}: {cause}, and has been replaced; programs must open their devices again",
            setup.spec.grant
        );
    }
}
