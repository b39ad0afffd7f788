//! The supervisor: the parent process of a worker, which serves one grant (a sandbox's set of RDMA devices).
//!
//! The supervisor moves the worker into a cgroup of its own, copies its messages to the grant's log, and continues
//! it if it stays stopped. However the worker ends, the supervisor then records any failure and removes the
//! worker's mounts. If the supervisor itself fails, it kills the worker and does the same. The process that forks the
//! supervisor is called the launcher.

pub mod cgroup;
mod sentries;

use std::fs::File;
use std::io::{PipeReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use anyhow::{Context, anyhow};
use common::children::{describe_failure, next_exit};
use common::fork::Fork;
use common::{handshake, logs};
use nix::sys::signal::Signal;
use rustix::process::{
    Pid, PidfdFlags, WaitStatus, getpid, kill_process, pidfd_open, pidfd_send_signal,
    set_child_subreaper,
};
use worker::status::ended;
use worker::{Spec, memory_bound};

use crate::{holders, served};
use cgroup::Cgroups;

/// What ends a worker. Every worker ends when the last mount of its view (its filtered sysfs) is gone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    /// Only the last unmount ends the worker.
    WhileMounted,
    /// The worker is also killed when the launcher closes its [`Lifeline`](crate::launch::Lifeline), or dies.
    WhileLifelineOpen,
    /// The supervisor also removes the grant's directory, and the mounts in it, once the processes that keep the grant
    /// alive, its [`holders`], have all ended.
    WithHolders,
}

/// Where a worker's messages go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LogTarget {
    /// The launcher's standard error.
    Stderr,
    /// The grant's log file, which [`common::logs::path`] names.
    GrantLog,
}

/// Forks a worker and supervises it until it ends. Standard input is the socket on which the worker answers the
/// launcher. Standard output is the lifeline: a socket whose closing tells each side that the other is done.
pub(crate) fn run(spec: &Spec, lifetime: Lifetime, log: LogTarget) -> anyhow::Result<()> {
    let (grant, instance) = (&spec.grant, &spec.instance);
    let has_holders = lifetime == Lifetime::WithHolders;
    let has_log = log == LogTarget::GrantLog;
    // A worker that serves only sysfs stays in its launcher's cgroup.
    let cgroups = (!spec.sysfs_only).then(Cgroups::of_host);
    // Changing cgroups is slow: it waits for an RCU grace period. Under a container runtime it is put off, to overlap
    // with the container's start. Any other launcher may exit, and have its cgroup killed, as soon as the worker
    // answers, so the move must come first. A failure is reported by the second attempt, below.
    if !has_holders && let Some(cgroups) = &cgroups {
        let _ = cgroups.move_this_process();
    }
    let log = has_log.then(|| redirect_stderr(grant)).transpose()?;

    let null = File::options().read(true).write(true).open("/dev/null")?;
    // The worker keeps its counts of refused calls and crashes in this file, to be recorded after it has ended.
    let counts = ended::counts_file()?;
    // The worker's children come to this process when it dies, and the clean-up must wait for them too.
    set_child_subreaper(Some(getpid()))?;
    let fork = Fork {
        role: "worker",
        stdin: rustix::stdio::stdin(),
        stdout: counts.as_fd(),
        stderr: rustix::stdio::stderr(),
        kept: Vec::new(),
    };
    // The worker inherits the working directory, to resolve the spec's paths. Neither process may keep that
    // directory busy afterwards.
    let worker = fork.child(|| worker::run(spec.clone()))?;
    let worker_pid = worker.as_raw_pid().cast_unsigned();
    let mut copier = None;
    let supervise = || {
        std::env::set_current_dir("/")?;
        let handle = Arc::new(WorkerHandle {
            pidfd: pidfd_open(worker, PidfdFlags::empty())?,
            was_killed_by_us: AtomicBool::new(false),
        });

        let termination_signals = Signal::SIGTERM | Signal::SIGINT | Signal::SIGHUP;
        termination_signals.thread_block()?;
        if let Some((file, pipe)) = log {
            copier = Some(spawn(move || file.follow(pipe))?);
        }
        kill_after(&handle, move || termination_signals.wait().is_ok())?;
        if lifetime == Lifetime::WhileLifelineOpen {
            let mut lifeline = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
            kill_after(&handle, move || lifeline.read(&mut [0]).is_ok())?;
        }
        if let Some(cgroups) = &cgroups {
            let moved = cgroups.move_worker(worker_pid, instance);
            warn_on_error(moved.and_then(|()| cgroups.move_this_process()));
            warn_on_error(cgroups.set_limits(instance, memory_limit(spec)));
        }
        if has_holders {
            let (grant, instance) = (grant.clone(), instance.clone());
            spawn(move || warn_on_error(holders::remove_grant_after_last(&grant, &instance)))?;
        }

        // From here only the worker keeps the socket, so that the launcher notices if the worker dies before it answers.
        rustix::stdio::dup2_stdin(&null)?;
        let failure = describe_failure(wait_for_exit(worker)?).map(|cause| {
            format!("the worker {cause}; its containers have no RDMA until they are started again")
        });
        Ok(failure.filter(|_| !handle.was_killed_by_us.load(Ordering::SeqCst)))
    };
    let failure = supervise().unwrap_or_else(|error| Some(abandon(worker, &error, &null)));
    if let Some(failure) = &failure {
        tracing::error!("{grant}: {failure}");
    }
    // A worker without a log file is recorded only if it failed: the calls that it refused have already shown on its
    // launcher's standard error.
    if failure.is_some() || has_log {
        warn_on_error(ended::record(
            grant,
            &spec.workload,
            instance,
            worker_pid,
            failure,
            &counts,
        ));
    }
    if has_holders {
        warn_on_error(sentries::kill_those_in_use(grant, instance));
    }
    warn_on_error(served::unmount_all(instance));
    worker::status::sockets::clear_stale();
    if has_holders {
        warn_on_error(holders::remove_grant(grant, instance));
    }
    cgroups.iter().for_each(Cgroups::sweep);
    if let Some(copier) = copier {
        // Closing the last writing end of the pipe ends the thread that copies it.
        rustix::stdio::dup2_stderr(&null)?;
        let _ = copier.join();
        logs::prune();
    }
    Ok(())
}

/// Kills and reaps a worker that cannot be supervised because of `error`, and returns the failure to record. A
/// launcher that still waits for the worker's answer gets that failure instead.
fn abandon(worker: Pid, error: &anyhow::Error, null: &File) -> String {
    // The worker has not been reaped, so its pid cannot be another's.
    let _ = kill_process(worker, rustix::process::Signal::KILL);
    let _ = wait_for_exit(worker);
    let failure = format!(
        "the worker was ended, since its supervisor failed: {error:#}; check the limits on tasks, memory and open files"
    );
    let _ = handshake::answer::<()>(Err(anyhow!("{failure}")), &[]);
    // The clean-up takes the grant's lock, which the launcher holds for as long as it waits on this socket.
    let _ = rustix::stdio::dup2_stdin(null);
    failure
}

/// Returns the memory limit of the worker's cgroup, in bytes: what its parser and its broker may each use, and as much
/// again for what the kernel allocates on their behalf.
fn memory_limit(spec: &Spec) -> u64 {
    /// The number of devices assumed for a grant of all the host's devices, since only the worker lists them.
    const ASSUMED_DEVICES: usize = 64;
    let devices = Some(spec.devices.len()).filter(|count| *count > 0);
    3 * memory_bound(
        &spec.policy.limits,
        devices.unwrap_or(ASSUMED_DEVICES),
        spec.gvisor.is_some(),
    )
}

/// Replaces standard error with a pipe. Returns the grant's log and the pipe's reading end, to be copied into the
/// log.
fn redirect_stderr(grant: &str) -> anyhow::Result<(logs::LogFile, PipeReader)> {
    let file = logs::LogFile::open(logs::path(grant))?;
    let (reader, writer) = std::io::pipe()?;
    rustix::stdio::dup2_stderr(writer)?;
    Ok((file, reader))
}

fn warn_on_error(result: anyhow::Result<()>) {
    if let Err(error) = result {
        tracing::warn!("{error:#}");
    }
}

/// Starts a thread with a small stack.
fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    common::threads::small_thread("rdma-supervisor", 256).spawn(work)
}

/// What the supervisor's threads need in order to kill the worker.
struct WorkerHandle {
    pidfd: OwnedFd,
    /// Whether the supervisor has killed the worker, whose death is then not a failure.
    was_killed_by_us: AtomicBool,
}

/// Starts a thread that calls `wait` and then kills the worker, whatever `wait` returns. `SIGKILL` is safe because a
/// worker has nothing to save: the kernel removes its nodes, kills its helper tasks in the sandbox and fails its calls.
fn kill_after(
    worker: &Arc<WorkerHandle>,
    wait: impl FnOnce() -> bool + Send + 'static,
) -> anyhow::Result<()> {
    let worker = Arc::clone(worker);
    spawn(move || {
        wait();
        worker.was_killed_by_us.store(true, Ordering::SeqCst);
        let _ = pidfd_send_signal(&worker.pidfd, rustix::process::Signal::KILL);
    })?;
    Ok(())
}

/// Waits until the worker's main process has ended, and then its children, which die with it. Returns how the main
/// process ended.
fn wait_for_exit(worker: Pid) -> anyhow::Result<WaitStatus> {
    let ended: Vec<_> = std::iter::from_fn(|| next_exit().ok()).collect();
    let status = ended
        .into_iter()
        .find_map(|(child, status)| (child == worker).then_some(status));
    status.context("cannot wait for the worker")
}
