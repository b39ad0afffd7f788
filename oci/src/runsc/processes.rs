//! Recognises runsc's processes on the host, and pauses one.
//!
//! A sandbox has a process that runs gVisor's kernel, the sentry. Each container may also have a gofer: the process
//! that serves its files to the sentry.

use std::os::unix::process::parent_id;

use grants::holders::Process;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Whether a container's first process is a runsc sandbox. Call this only before the container's program has
/// started, since a program can give itself any name.
pub fn is_sandbox(pid: u32) -> bool {
    has_argv0(pid, "runsc-sandbox")
}

/// Finds the gofer among the children of this process's parent. Call this from a hook, whose parent is runsc.
/// A container with no files to serve has no gofer.
pub fn find_gofer() -> Option<Process> {
    let runsc = procfs::process::Process::new(parent_id().cast_signed()).ok()?;
    let threads = runsc.tasks().ok()?.flatten();
    let mut children = threads.flat_map(|thread| thread.children().unwrap_or_default());
    Process::of(children.find(|pid| has_argv0(*pid, "runsc-gofer"))?).ok()
}

/// Whether a process's first argument is `name`. `procfs` is not used, since it fails if any argument is not UTF-8.
fn has_argv0(pid: u32, name: &str) -> bool {
    std::fs::read(format!("/proc/{pid}/cmdline"))
        .is_ok_and(|words| words.starts_with(format!("{name}\0").as_bytes()))
}

/// A guard that keeps a process stopped, and sends it `SIGCONT` when dropped.
pub struct StoppedProcess(Process);

impl StoppedProcess {
    /// Sends the process `SIGSTOP`.
    pub fn new(process: Process) -> StoppedProcess {
        let stopped = StoppedProcess(process);
        stopped.signal(Signal::SIGSTOP);
        stopped
    }

    /// Sends a signal, unless the process has ended and its pid may be another's.
    fn signal(&self, signal: Signal) {
        if self.0.is_running() {
            let _ = kill(Pid::from_raw(self.0.pid.cast_signed()), signal);
        }
    }
}

impl Drop for StoppedProcess {
    fn drop(&mut self) {
        self.signal(Signal::SIGCONT);
    }
}
