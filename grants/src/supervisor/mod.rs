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

use crate::fork::Fork;
use crate::{holders, served};
use cgroup::Cgroups;

/// A process that closes a node waits for the worker, and cannot be killed meanwhile.
const LONGEST_STOP: Duration = Duration::from_secs(10);

/// Standard input is the worker's socket, and standard output the launcher's lifeline.
#[derive(clap::Args)]
pub struct Args {
    pub instance: String,
    #[arg(long)]
    pub grant: String,
    /// End the worker when the lifeline closes
    #[arg(long)]
    pub held: bool,
    /// Clear the grant's directory when it has no holder left
    #[arg(long)]
    pub used: bool,
    /// Leave the launcher's cgroup
    #[arg(long)]
    pub own_cgroup: bool,
    /// Write to the grant's log, and not to standard error
    #[arg(long)]
    pub log: bool,
    /// The most that the worker's cgroup may hold
    #[arg(long, value_name = "BYTES")]
    pub memory: u64,
}

impl Args {
    /// As a command line.
    pub fn words(&self) -> Vec<String> {
        let flags = [
            ("--held", self.held),
            ("--used", self.used),
            ("--own-cgroup", self.own_cgroup),
            ("--log", self.log),
        ];
        let set = flags.into_iter().filter(|(_, is_set)| *is_set);
        [
            self.instance.clone(),
            format!("--grant={}", self.grant),
            format!("--memory={}", self.memory),
        ]
        .into_iter()
        .chain(set.map(|(flag, _)| flag.to_owned()))
        .collect()
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let cgroups = args.own_cgroup.then(Cgroups::of_host);
    // Changing cgroups waits for the kernel's next grace period. Under a runtime that overlaps with the
    // container's start. Any other launcher may exit, and have its cgroup emptied, as soon as it has its answer.
    if !args.used
        && let Some(cgroups) = &cgroups
    {
        let _ = cgroups.move_this_process();
    }
    let log = args.log.then(|| redirect_stderr(&args.grant)).transpose()?;

    let null = File::options().read(true).write(true).open("/dev/null")?;
    let legacy = ended::legacy_file()?;
    let copy = Fork {
        role: "worker",
        stdin: rustix::stdio::stdin(),
        stdout: legacy.as_fd(),
        stderr: rustix::stdio::stderr(),
    };
    // The worker inherits the directory, to resolve the spec's paths. Neither may keep it busy after that.
    let worker = copy.child(worker::run)?;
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
    if args.held {
        let mut lifeline = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
        kill_after(&handle, move || lifeline.read(&mut [0]).is_ok())?;
    }
    if let Some(cgroups) = &cgroups {
        let moved = cgroups.move_process(worker.as_raw_pid() as u32, &args.instance);
        warn_of(moved.and_then(|()| cgroups.move_this_process()));
        warn_of(cgroups.bound(&args.instance, args.memory));
    }
    if args.used {
        let (grant, instance) = (args.grant.clone(), args.instance.clone());
        spawn(move || warn_of(holders::outlast(&grant, &instance)))?;
    }

    let status = wait_for_end(worker, &handle.pidfd)?;
    let failure = failure_in(status).filter(|_| !handle.is_dismissed.load(Ordering::SeqCst));
    if let Some(failure) = &failure {
        tracing::error!("{}: {failure}", args.grant);
    }
    // Without a log of its own, whoever started it has seen its refusals.
    if failure.is_some() || args.log {
        warn_of(ended::record(
            &args.grant,
            &args.instance,
            worker.as_raw_pid() as u32,
            failure,
            &legacy,
        ));
    }
    if args.used {
        warn_of(sentries::end_those_in_use(&args.grant, &args.instance));
    }
    warn_of(served::unmount_all(&args.instance));
    worker::status::sockets::clear_stale();
    if args.used {
        warn_of(holders::abandon(&args.grant, &args.instance));
    }
    cgroups.iter().for_each(Cgroups::sweep);
    if let Some(copier) = copier {
        rustix::stdio::dup2_stderr(&null)?;
        let _ = copier.join();
        logs::prune();
    }
    Ok(())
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
