//! The worker's parent. However the worker ends, this removes its mounts; and it ends one that is stopped.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};
use rustix::process::{Pid, PidfdFlags, WaitOptions, pidfd_open, pidfd_send_signal, waitpid};

use crate::launch::this_program;
use crate::served;

/// A process that closes a node waits for the worker, and cannot be killed meanwhile.
const LONGEST_STOP: Duration = Duration::from_secs(10);

/// Standard input is the worker's socket, and standard output the launcher's lifeline.
#[derive(clap::Args)]
pub struct Args {
    instance: String,
    /// End the worker when the lifeline closes
    #[arg(long)]
    held: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    // The worker inherits the directory, to resolve the spec's paths. Neither may keep it busy after that.
    let worker = Pid::from_child(&this_program("worker").stdout(Stdio::null()).spawn()?);
    std::env::set_current_dir("/")?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    let pidfd = Arc::new(pidfd_open(worker, PidfdFlags::empty())?);

    let endings: SigSet = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]
        .into_iter()
        .collect();
    endings.thread_block()?;
    kill_after(&pidfd, move || endings.wait().is_ok())?;
    if args.held {
        let mut lifeline = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
        kill_after(&pidfd, move || lifeline.read(&mut [0]).is_ok())?;
    }

    wait_for_end(worker, &pidfd)?;
    served::unmount_all(&args.instance)
}

fn kill_after(
    worker: &Arc<OwnedFd>,
    event: impl FnOnce() -> bool + Send + 'static,
) -> anyhow::Result<()> {
    let worker = Arc::clone(worker);
    std::thread::Builder::new()
        .stack_size(64 << 10)
        .spawn(move || {
            event();
            kill(&worker);
        })?;
    Ok(())
}

/// A worker has nothing to save: the kernel removes its nodes, kills its delegates and fails its calls.
fn kill(worker: &OwnedFd) {
    let _ = pidfd_send_signal(worker, rustix::process::Signal::KILL);
}

fn wait_for_end(worker: Pid, pidfd: &OwnedFd) -> anyhow::Result<()> {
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
            Some(_) => return Ok(()),
            None if stopped_since.is_some_and(|since| since.elapsed() > LONGEST_STOP) => {
                tracing::warn!(
                    "the worker has been stopped for {LONGEST_STOP:?}; ending it, so that its sandbox can exit"
                );
                kill(pidfd);
                stopped_since = None;
            }
            None => std::thread::sleep(Duration::from_millis(100)),
        }
    }
}
