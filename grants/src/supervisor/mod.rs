//! The worker's parent. It gives the worker its cgroup and log.
//! However the worker ends, this removes its mounts and records a failure. It continues one that is stopped.

pub mod cgroup;
mod sentries;

use std::fs::File;
use std::io::{PipeReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use common::logs;
use nix::sys::signal::{SigSet, Signal};
use rustix::process::{
    Pid, PidfdFlags, WaitOptions, WaitStatus, pidfd_open, pidfd_send_signal, waitpid,
};
use worker::status::ended;
use worker::{Spec, memory_bound};

use crate::fork::Fork;
use crate::{holders, served};
use cgroup::Cgroups;

/// A process that closes a node waits for the worker, and cannot be killed meanwhile.
const LONGEST_STOP: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    /// Until the last mount of its view is gone.
    WhileMounted,
    /// The same, or until its [`Lifeline`] is dropped, also by a crash.
    WhileHeld,
    /// As the first, and its grant's directory is cleared when the grant has no holder left.
    WhileUsed,
}

/// Where a worker's messages go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Log {
    /// To the launcher's standard error.
    Shared,
    /// To the bounded file that [`common::logs::path`] names.
    OfGrant,
}

/// Supervises a new worker until it ends. Standard input is the worker's socket, and standard output the
/// launcher's lifeline.
pub fn run(spec: &Spec, lifetime: Lifetime, log: Log) -> anyhow::Result<()> {
    let Spec {
        grant, instance, ..
    } = spec;
    let (has_holders, has_log) = (lifetime == Lifetime::WhileUsed, log == Log::OfGrant);
    let cgroups = (!spec.sysfs_only).then(Cgroups::of_host);
    // Changing cgroups waits for the kernel's next grace period. Under a runtime that overlaps with the
    // container's start. Any other launcher may exit, and have its cgroup emptied, as soon as it has its answer.
    if !has_holders && let Some(cgroups) = &cgroups {
        let _ = cgroups.move_this_process();
    }
    let log = has_log.then(|| redirect_stderr(grant)).transpose()?;

    let null = File::options().read(true).write(true).open("/dev/null")?;
    let legacy = ended::legacy_file()?;
    let copy = Fork {
        role: "worker",
        stdin: rustix::stdio::stdin(),
        stdout: legacy.as_fd(),
        stderr: rustix::stdio::stderr(),
    };
    // The worker inherits the directory, to resolve the spec's paths. Neither may keep it busy after that.
    let worker = copy.child(|| worker::run(spec.clone()))?;
    std::env::set_current_dir("/")?;
    rustix::stdio::dup2_stdin(&null)?;
    let handle = Arc::new(Worker {
        pidfd: pidfd_open(worker, PidfdFlags::empty())?,
        is_dismissed: AtomicBool::new(false),
    });

    let endings: SigSet = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]
        .into_iter()
        .collect();
    endings.thread_block()?;
    let copier = log
        .map(|(file, pipe)| spawn(move || file.follow(pipe)))
        .transpose()?;
    kill_after(&handle, move || endings.wait().is_ok())?;
    if lifetime == Lifetime::WhileHeld {
        let mut lifeline = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
        kill_after(&handle, move || lifeline.read(&mut [0]).is_ok())?;
    }
    if let Some(cgroups) = &cgroups {
        let moved = cgroups.move_process(worker.as_raw_pid() as u32, instance);
        warn_of(moved.and_then(|()| cgroups.move_this_process()));
        warn_of(cgroups.bound(instance, memory_of(spec)));
    }
    if has_holders {
        let (grant, instance) = (grant.clone(), instance.clone());
        spawn(move || warn_of(holders::outlast(&grant, &instance)))?;
    }

    let status = wait_for_end(worker, &handle.pidfd)?;
    let failure = failure_in(status).filter(|_| !handle.is_dismissed.load(Ordering::SeqCst));
    if let Some(failure) = &failure {
        tracing::error!("{grant}: {failure}");
    }
    // Without a log of its own, whoever started it has seen its refusals.
    if failure.is_some() || has_log {
        warn_of(ended::record(
            grant,
            instance,
            worker.as_raw_pid() as u32,
            failure,
            &legacy,
        ));
    }
    if has_holders {
        warn_of(sentries::end_those_in_use(grant, instance));
    }
    warn_of(served::unmount_all(instance));
    worker::status::sockets::clear_stale();
    if has_holders {
        warn_of(holders::abandon(grant, instance));
    }
    cgroups.iter().for_each(Cgroups::sweep);
    if let Some(copier) = copier {
        rustix::stdio::dup2_stderr(&null)?;
        let _ = copier.join();
        logs::prune();
    }
    Ok(())
}

/// What the worker's cgroup may hold: twice its own, for what the kernel keeps on its behalf.
fn memory_of(spec: &Spec) -> u64 {
    /// For a grant of all the host's devices, which only the worker counts.
    const MOST_DEVICES: usize = 64;
    let devices = Some(spec.devices.len()).filter(|count| *count > 0);
    2 * memory_bound(
        &spec.policy.limits,
        devices.unwrap_or(MOST_DEVICES),
        spec.gvisor.is_some(),
    )
}

/// Makes standard error a pipe. Returns the grant's log, and the end to copy into it.
fn redirect_stderr(grant: &str) -> anyhow::Result<(logs::LogFile, PipeReader)> {
    let file = logs::LogFile::open(logs::path(grant))?;
    let (reader, writer) = std::io::pipe()?;
    rustix::stdio::dup2_stderr(writer)?;
    Ok((file, reader))
}

fn warn_of(result: anyhow::Result<()>) {
    if let Err(error) = result {
        tracing::warn!("{error:#}");
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    std::thread::Builder::new()
        .stack_size(256 << 10)
        .spawn(work)
}

struct Worker {
    pidfd: OwnedFd,
    /// Whether we have killed it ourselves.
    is_dismissed: AtomicBool,
}

/// A worker has nothing to save: the kernel removes its nodes, kills its delegates and fails its calls.
fn kill_after(
    worker: &Arc<Worker>,
    event: impl FnOnce() -> bool + Send + 'static,
) -> anyhow::Result<()> {
    let worker = Arc::clone(worker);
    spawn(move || {
        event();
        worker.is_dismissed.store(true, Ordering::SeqCst);
        let _ = pidfd_send_signal(&worker.pidfd, rustix::process::Signal::KILL);
    })?;
    Ok(())
}

fn wait_for_end(worker: Pid, pidfd: &OwnedFd) -> anyhow::Result<WaitStatus> {
    let changes = WaitOptions::UNTRACED | WaitOptions::CONTINUED;
    let mut stopped_since = None;
    loop {
        let options = if stopped_since.is_some() {
            changes | WaitOptions::NOHANG
        } else {
            changes
        };
        match rustix::io::retry_on_intr(|| waitpid(Some(worker), options))? {
            Some((_, status)) if status.stopped() => stopped_since = Some(Instant::now()),
            Some((_, status)) if status.continued() => stopped_since = None,
            Some((_, status)) => return Ok(status),
            None if stopped_since.is_some_and(|since| since.elapsed() > LONGEST_STOP) => {
                tracing::warn!(
                    "the worker has been stopped for {LONGEST_STOP:?}; continuing it, since its sandbox waits"
                );
                let _ = pidfd_send_signal(pidfd, rustix::process::Signal::CONT);
                stopped_since = None;
            }
            None => std::thread::sleep(Duration::from_millis(100)),
        }
    }
}

/// The cause and the fix, unless the worker ended well.
fn failure_in(status: WaitStatus) -> Option<String> {
    let cause = match status.terminating_signal() {
        Some(libc::SIGKILL) => {
            "was killed by SIGKILL, which the kernel also sends when memory runs out".to_owned()
        }
        Some(signal) => format!("died of signal {signal}"),
        None => format!(
            "exited with status {}",
            status.exit_status().filter(|status| *status != 0)?
        ),
    };
    Some(format!(
        "the worker {cause}; its containers have no RDMA until they are started again"
    ))
}
