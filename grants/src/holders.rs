//! The processes that keep a container's grant in its directory: a runtime that is creating a container,
//! and a container that a sibling may yet join. The supervisor clears the grant when the last has ended,
//! so nothing depends on a runtime's getting to its clean-up.

use std::fmt;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use common::files::{self, make_directories};
use procfs::FromRead;
use procfs::process::Stat;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};

use crate::record::Record;
use crate::{clear, lock, served};

/// One process, and never a later one with its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    /// In clock ticks since boot.
    started: u64,
}

impl Process {
    pub fn of(pid: u32) -> anyhow::Result<Process> {
        let stat = Stat::from_file(format!("/proc/{pid}/stat")).ok();
        let started = stat
            .with_context(|| format!("process {pid} has ended"))?
            .starttime;
        Ok(Process { pid, started })
    }

    /// Reads what `Display` wrote.
    pub fn parse(text: &str) -> Option<Process> {
        let (pid, started) = text.split_once('-')?;
        Some(Process {
            pid: pid.parse().ok()?,
            started: started.parse().ok()?,
        })
    }

    pub fn is_running(&self) -> bool {
        self.pidfd()
            .is_some_and(|pidfd| !ends_within(&pidfd, Some(&Timespec::default())))
    }

    pub fn wait(&self) {
        if let Some(pidfd) = self.pidfd() {
            ends_within(&pidfd, None);
        }
    }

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

    pub fn kill(&self) {
        if let Some(pidfd) = self.pidfd() {
            let _ = rustix::process::pidfd_send_signal(pidfd, rustix::process::Signal::KILL);
        }
    }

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

fn ends_within(pidfd: &OwnedFd, timeout: Option<&Timespec>) -> bool {
    let mut polled = [PollFd::new(pidfd, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut polled, timeout)) != Ok(0)
}

/// Adds a holder to a grant that has one already.
pub fn add(name: &str, holder: Process) -> anyhow::Result<()> {
    let _lock = lock(name)?;
    ensure!(
        Record::read(name)?.is_some(),
        "the worker of {name} has ended; start the container again"
    );
    register(name, holder)
}

/// The caller holds the grant's lock.
pub(super) fn register(name: &str, holder: Process) -> anyhow::Result<()> {
    make_directories(&directory(name))?;
    let path = directory(name).join(holder.to_string());
    fs::write(&path, "").with_context(|| format!("cannot create {}", path.display()))
}

/// The holders of a grant, unless another worker than `instance` serves it by now.
pub fn all(name: &str, instance: &str) -> anyhow::Result<Vec<Process>> {
    if has_successor(name, instance) {
        return Ok(Vec::new());
    }
    let entries = files::names_in(&directory(name))?;
    Ok(entries
        .iter()
        .filter_map(|entry| Process::parse(entry))
        .collect())
}

/// Waits until no holder is left, and clears the grant.
pub fn outlast(name: &str, instance: &str) -> anyhow::Result<()> {
    loop {
        let lock = lock(name)?;
        if has_successor(name, instance) {
            return Ok(());
        }
        let Some(holder) = any_running(name)? else {
            return clear(name);
        };
        drop(lock);
        // Those that come meanwhile are found afterwards.
        holder.wait();
    }
}

/// Clears the grant of a worker that has ended.
pub fn abandon(name: &str, instance: &str) -> anyhow::Result<()> {
    let _lock = lock(name)?;
    if has_successor(name, instance) {
        return Ok(());
    }
    clear(name)
}

fn has_successor(name: &str, instance: &str) -> bool {
    Record::read(name).map_or(true, |record| {
        record.is_some_and(|record| record.manifest.instance != instance)
    })
}

fn any_running(name: &str) -> anyhow::Result<Option<Process>> {
    let mut running = None;
    for entry in files::names_in(&directory(name))? {
        match Process::parse(&entry).filter(Process::is_running) {
            Some(holder) => running = Some(holder),
            None => files::remove(&directory(name).join(entry))?,
        }
    }
    Ok(running)
}

fn directory(name: &str) -> PathBuf {
    served(name).directory.join("holders")
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_process_has_ended_before_it_is_reaped_and_is_not_its_successor() {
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
