//! Identifies a process in a way that can be stored in a file, and that is safe against the reuse of pids.

use std::fmt;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Context;
use procfs::FromRead;
use procfs::process::Stat;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

/// A process, identified by its pid and its start time, so that a later process with the same pid is not taken for
/// it. It displays as `PID-STARTED`. That form and the field names are stored formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// The process id, in the pid namespace of this process.
    pub pid: u32,
    /// The start time, in clock ticks since boot.
    started: u64,
}

impl Process {
    /// Identifies the process that has `pid` now. Fails if there is none.
    pub fn of(pid: u32) -> anyhow::Result<Process> {
        let stat = Stat::from_file(format!("/proc/{pid}/stat")).ok();
        let stat = stat.with_context(|| format!("process {pid} has ended"))?;
        let started = stat.starttime;
        Ok(Process { pid, started })
    }

    /// Parses the `PID-STARTED` form that `Display` writes.
    pub fn parse(text: &str) -> Option<Process> {
        let (pid, started) = text.split_once('-')?;
        Some(Process {
            pid: pid.parse().ok()?,
            started: started.parse().ok()?,
        })
    }

    /// Returns whether the process is still running. A zombie is not.
    pub fn is_running(&self) -> bool {
        !self.ends_within(Some(Duration::ZERO))
    }

    /// Waits until the process has ended. It need not be a child, and is not reaped.
    pub fn wait(&self) {
        self.ends_within(None);
    }

    /// Waits for the process to end, and returns false if `timeout` passes first. `None` waits without limit. A process
    /// for which no pidfd can be opened, for whatever reason, counts as ended.
    pub fn ends_within(&self, timeout: Option<Duration>) -> bool {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        self.pidfd().is_none_or(|pidfd| {
            let mut polled = [PollFd::new(&pidfd, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut polled, timeout.as_ref())) != Ok(0)
        })
    }

    /// Sends a signal to the process, if it still exists. A failure is ignored.
    pub fn signal(&self, signal: Signal) {
        if let Some(pidfd) = self.pidfd() {
            let _ = pidfd_send_signal(pidfd, signal);
        }
    }

    /// Opens a pidfd, or returns `None` if the process is gone. The start time is compared after the open, which
    /// proves that the pidfd refers to this process.
    fn pidfd(&self) -> Option<OwnedFd> {
        let pid = Pid::from_raw(self.pid.try_into().ok()?)?;
        let pidfd = pidfd_open(pid, PidfdFlags::empty()).ok()?;
        (Process::of(self.pid).ok()? == *self).then_some(pidfd)
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.pid, self.started)
    }
}

/// Returns whether a process's first argument is `name`. This reads the file itself, since the `procfs` crate fails on
/// any argument that is not UTF-8.
pub fn has_argv0(pid: u32, name: &str) -> bool {
    std::fs::read(format!("/proc/{pid}/cmdline"))
        .is_ok_and(|words| words.starts_with(format!("{name}\0").as_bytes()))
}

/// Returns whether a process has the name that runsc gives a sentry, the process that runs gVisor's kernel. Once a
/// container's program has started, it can give itself that name too, so the name alone proves nothing.
pub fn is_sentry(pid: u32) -> bool {
    has_argv0(pid, "runsc-sandbox")
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_zombie_has_ended_and_a_reused_pid_is_another_process() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let process = Process::of(child.id()).unwrap();
        assert_eq!(Process::parse(&process.to_string()), Some(process));
        assert!(process.is_running());
        let predecessor = Process {
            started: process.started - 1,
            ..process
        };
        assert!(!predecessor.is_running());
        drop(child.stdin.take());
        process.wait();
        assert!(!process.is_running());
        child.wait().unwrap();
    }
}
