//! Identifies a process in a way that can be stored in a file, and that is safe against the reuse of pids.

use std::fmt;
use std::os::fd::OwnedFd;

use anyhow::Context;
use procfs::FromRead;
use procfs::process::Stat;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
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
        let started = stat
            .with_context(|| format!("process {pid} has ended"))?
            .starttime;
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
        self.pidfd()
            .is_some_and(|pidfd| !ends_within(&pidfd, Some(&Timespec::default())))
    }

    /// Waits until the process has ended. It need not be a child, and is not reaped.
    pub fn wait(&self) {
        if let Some(pidfd) = self.pidfd() {
            ends_within(&pidfd, None);
        }
    }

    /// Waits until the process has ended or `seconds` have passed.
    pub fn wait_at_most(&self, seconds: i64) {
        if let Some(pidfd) = self.pidfd() {
            ends_within(
                &pidfd,
                Some(&Timespec {
                    tv_sec: seconds,
                    tv_nsec: 0,
                }),
            );
        }
    }

    /// Sends `SIGKILL` to the process, if it still exists.
    pub(crate) fn kill(&self) {
        if let Some(pidfd) = self.pidfd() {
            let _ = rustix::process::pidfd_send_signal(pidfd, rustix::process::Signal::KILL);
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

/// Waits for a process to end, and returns false if `timeout` passes first. `None` waits without limit.
fn ends_within(pidfd: &OwnedFd, timeout: Option<&Timespec>) -> bool {
    let mut polled = [PollFd::new(pidfd, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut polled, timeout)) != Ok(0)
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
