//! Starts a worker that owes nothing to the process that started it.

use std::fs::File;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, anyhow};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use worker::{Manifest, Mounts, Spec, handshake, memory_bound};

use crate::fork::{self, Fork};
use crate::supervisor;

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

pub fn launch(spec: &Spec, lifetime: Lifetime, log: Log) -> anyhow::Result<Launched> {
    let (ours, theirs) = socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?;
    let (lifeline, their_lifeline) = UnixStream::pair()?;
    let args = supervisor::Args {
        instance: spec.instance.clone(),
        grant: spec.grant.clone(),
        held: lifetime == Lifetime::WhileHeld,
        used: lifetime == Lifetime::WhileUsed,
        own_cgroup: !spec.sysfs_only,
        log: log == Log::OfGrant,
        memory: memory_of(spec),
    };
    start_supervisor(args, theirs, their_lifeline.into()).context("cannot start a worker")?;

    handshake::send(&ours, spec, &[])?;
    let (answer, descriptors) = handshake::receive::<Result<Manifest, String>>(&ours)
        .context("the worker did not start")?;
    let manifest = answer.map_err(|message| anyhow!(message))?;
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

fn start_supervisor(args: supervisor::Args, stdin: OwnedFd, stdout: OwnedFd) -> io::Result<()> {
    let stderr = match args.log {
        true => File::options().write(true).open("/dev/null")?.into(),
        false => io::stderr().as_fd().try_clone_to_owned()?,
    };
    if fork::is_possible() {
        let copy = Fork {
            role: "supervisor",
            stdin: stdin.as_fd(),
            stdout: stdout.as_fd(),
            stderr: stderr.as_fd(),
        };
        return copy.detached(|| supervisor::run(args));
    }
    let mut command = this_program("supervisor");
    command.args(args.words());
    detach(command.stdin(stdin).stdout(stdout).stderr(stderr));
    command.status().map(drop)
}

/// A hidden command of this very binary, even if an upgrade has replaced its file.
pub fn this_program(command: &str) -> Command {
    let mut program = Command::new("/proc/self/exe");
    program
        .arg0("rdmaproxy")
        .arg(command)
        .env_remove("LD_PRELOAD");
    program
}

/// Makes the command a grandchild in a session of its own, with no descriptor but its standard ones.
/// `exec` becomes the sandboxed program, whose `wait` must find no child of ours.
#[allow(unsafe_code)]
pub fn detach(command: &mut Command) {
    let in_child = || {
        rustix::process::setsid()?;
        // SAFETY: these are async-signal-safe, and take no pointer.
        unsafe {
            libc::syscall(
                libc::SYS_close_range,
                3,
                u32::MAX,
                libc::CLOSE_RANGE_CLOEXEC,
            );
            match libc::fork() {
                -1 => Err(io::Error::last_os_error()),
                0 => Ok(()),
                _ => libc::_exit(0),
            }
        }
    };
    // SAFETY: the closure allocates nothing and takes no lock.
    unsafe { command.pre_exec(in_child) };
}
