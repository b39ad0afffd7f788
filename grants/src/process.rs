//! Identifies a process in a way that can be stored in a file, and that is safe against the reuse of pids.

use std::fmt;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Context;
use procfs::FromRead;
use procfs::process::Stat;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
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
    /// that cannot be watched, for instance for lack of descriptors, does not count as ended.
    pub fn ends_within(&self, timeout: Option<Duration>) -> bool {
        let limit = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        loop {
            let ready = self.pidfd().and_then(|pidfd| {
                let mut polled = [PollFd::new(&pidfd, PollFlags::IN)];
                rustix::io::retry_on_intr(|| poll(&mut polled, limit.as_ref()))
            });
            match ready {
                Ok(count) => return count > 0,
                Err(Errno::SRCH) => return true,
                Err(_) if timeout.is_some() => return false,
                Err(_) => std::thread::sleep(Duration::from_secs(1)),
            }
        }
    }

    /// Sends a signal to the process, if it still exists. A failure is ignored.
    pub fn signal(&self, signal: Signal) {
        let _ = self.pidfd().map(|pidfd| pidfd_send_signal(pidfd, signal));
    }

    /// Opens a pidfd. Fails with ESRCH if the process is gone. The start time is compared after the open, which proves
    /// that the pidfd refers to this process.
    fn pidfd(&self) -> rustix::io::Result<OwnedFd> {
        let pid = i32::try_from(self.pid).ok().and_then(Pid::from_raw);
        let opened = pidfd_open(pid.ok_or(Errno::SRCH)?, PidfdFlags::empty()).and_then(|pidfd| {
            let stat = std::fs::read(format!("/proc/{}/stat", self.pid));
            let stat = stat.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
            let is_same =
                Stat::from_read(&stat[..]).is_ok_and(|stat| stat.starttime == self.started);
            is_same.then_some(pidfd).ok_or(Errno::SRCH)
        });
        // The kernel also says these of a pid that has just been freed, or has been given to a thread.
        opened.map_err(|errno| match errno {
            Errno::NOENT | Errno::INVAL => Errno::SRCH,
            other => other,
        })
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
