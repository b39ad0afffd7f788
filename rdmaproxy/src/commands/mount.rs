//! `rdmaproxy mount`: serves a grant (some RDMA devices, and a policy) in a directory until it is interrupted, for
//! trying the proxy by hand. Programs use the directory through `rdmaproxy exec --mount`.

use std::io::Write;
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use common::shell::quoted;
use grants::launch::{Lifetime, LogTarget, launch};
use grants::served::Served;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use proxycore::policy::Feature;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::thread::{CapabilitySet, capabilities};
use sysfsfs::{Sysfs, View, ViewOptions};
use worker::{SeccompSource, Spec};

use super::options::GrantOptions;

/// Serve DIR/sys and DIR/dev/infiniband until a signal
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo rdmaproxy mount /tmp/rdma --device mlx5_0 --trace
  rdmaproxy mount /tmp/rdma --sysfs-root capture.tar.gz --sysfs-only")]
pub struct Args {
    /// The directory to mount in. It is created if necessary
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    #[command(flatten)]
    grant: GrantOptions,
    /// Serve a capture (a directory or .tar.gz that holds sys/) instead of this machine's /sys
    #[arg(long, value_name = "ROOT")]
    sysfs_root: Option<PathBuf>,
    /// Serve no devices. This needs no CUSE, and with fusermount3 no root
    #[arg(long)]
    sysfs_only: bool,
}

/// Serves the directory, and removes the mount points afterwards.
pub fn run(args: Args) -> anyhow::Result<()> {
    let spec = Spec {
        sysfs_root: args.sysfs_root,
        sysfs_only: args.sysfs_only,
        ..args.grant.spec("mount", SeccompSource::Manual)?
    };
    let served = Served::at(std::path::absolute(&args.directory)?);
    served.check_mount_points()?;
    let may_mount = capabilities(None)?
        .effective
        .contains(CapabilitySet::SYS_ADMIN);
    // A worker runs its parser as a separate user, whose id a user namespace may not map. The host's namespace maps
    // every id, so its `uid_map` has a count of `u32::MAX`.
    let is_on_host = std::fs::read_to_string("/proc/self/uid_map")
        .is_ok_and(|map| map.contains(&u32::MAX.to_string()));
    let result = if spec.sysfs_only && !(may_mount && is_on_host) {
        serve_unprivileged(&spec, &served)
    } else {
        serve(&spec, &served)
    };
    served.remove_mount_points();
    result
}

/// Launches a worker, the process that serves the grant, and attaches its mounts, then waits for a termination
/// signal. Fails if the worker ends first.
fn serve(spec: &Spec, served: &Served) -> anyhow::Result<()> {
    let worker = launch(spec, Lifetime::WhileLifelineOpen, LogTarget::Stderr)?;
    let signals = SignalFd::new(&block_termination_signals()?)?;
    let outcome = served.attach(worker.mounts).and_then(|()| {
        print_instructions(spec, served, worker.manifest.sandbox_names());
        // The lifeline is a socket that becomes readable once the worker has ended.
        let mut polled = [signals.as_fd(), worker.lifeline.0.as_fd()]
            .map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut polled, None))?;
        ensure!(
            !polled[0].revents().is_empty(),
            "the worker has ended: it was killed, or its view was unmounted"
        );
        Ok(())
    });
    worker.lifeline.release();
    outcome
}

/// Serves only the filtered sysfs, from this process, until a termination signal. It is for when no worker can start:
/// without `CAP_SYS_ADMIN`, or in a user namespace. Users other than root need fusermount3.
fn serve_unprivileged(spec: &Spec, served: &Served) -> anyhow::Result<()> {
    let sysfs = Sysfs::at_or_host(spec.sysfs_root.as_deref())?;
    let mut devices = sysfs.select(&spec.devices)?;
    if spec.policy.stable_names {
        devices = sysfsfs::with_stable_names(devices);
    }
    let names: Vec<_> = devices
        .iter()
        .map(|device| device.sandbox_name().to_owned())
        .collect();
    let options = ViewOptions {
        hide_counters: !spec.policy.features.has(Feature::Counters),
        ..ViewOptions::default()
    };
    std::fs::create_dir_all(served.view())
        .with_context(|| format!("cannot create {}", served.view().display()))?;
    let signals = block_termination_signals()?;
    let _mounted = sysfsfs::mount(View::new(sysfs, devices, options)?, &served.view())?;
    print_instructions(spec, served, &names);
    signals.wait()?;
    Ok(())
}

/// Blocks the signals that end the command, and returns them for the caller to wait for.
fn block_termination_signals() -> anyhow::Result<SigSet> {
    let signals = Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP | Signal::SIGQUIT;
    signals.thread_block()?;
    Ok(signals)
}

/// Prints what is being served, and a command that uses it.
fn print_instructions(spec: &Spec, served: &Served, devices: &[String]) {
    let directory = quoted(&served.directory.to_string_lossy());
    let devices = if devices.is_empty() {
        "no RDMA device".to_owned()
    } else {
        devices.join(", ")
    };
    let example = if spec.sysfs_only {
        format!("rdmaproxy topology --sysfs-root {directory}")
    } else {
        let sudo = std::env::var_os("SUDO_USER").map_or("", |_| "sudo ");
        let program = std::env::current_exe().unwrap_or_else(|_| "rdmaproxy".into());
        format!(
            "{sudo}{} exec --mount {directory} -- ibv_devinfo",
            quoted(&program.to_string_lossy())
        )
    };
    // The mount is useful even if standard output is closed, so an error is ignored.
    let _ = writeln!(
        std::io::stdout(),
        "Serving {devices} at {directory} until Ctrl-C. Run a program against it from another terminal:\n\n  {example}\n"
    );
}
