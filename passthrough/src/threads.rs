//! Finds the sandbox's threads in a procfs, in which the parser can read what any user can.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use common::task::{Task, TaskCache};
use proxycore::{Caller, Errno, Failure};
use rustix::fs::{Access, AtFlags, accessat};

use crate::error::cannot;
use crate::pool::ProcessTable;

/// The procfs, and the directories of the threads that have made requests lately.
pub struct Threads {
    /// The root of the procfs.
    pub proc: OwnedFd,
    cache: TaskCache<Task>,
}

impl Threads {
    /// Starts with an empty cache.
    pub fn new(proc: OwnedFd) -> Arc<Threads> {
        Arc::new(Threads {
            proc,
            cache: TaskCache::default(),
        })
    }

    /// Opens the directory of any task.
    pub fn open(&self, tid: u32) -> io::Result<Task> {
        Task::open(&self.proc, tid)
    }

    /// Returns the thread that made a request.
    pub fn of(&self, caller: Caller) -> Result<Arc<Task>, Failure> {
        let tid = id_of(caller)?;
        self.cache
            .get(tid, || self.open(tid))
            .map_err(cannot("find the caller in /proc"))
    }
}

impl ProcessTable for Threads {
    fn exists(&self, process: u32) -> bool {
        accessat(
            &self.proc,
            process.to_string(),
            Access::EXISTS,
            AtFlags::empty(),
        )
        .is_ok()
    }

    fn prune(&self) {
        self.cache.prune();
    }
}

/// Returns the id of the thread that made a request.
pub fn id_of(caller: Caller) -> Result<u32, Failure> {
    // CUSE reports 0 for a thread that has no id in the worker's pid namespace.
    let reason = "the caller is outside the worker's pid namespace; start the worker in the host's";
    Some(caller.tid)
        .filter(|tid| *tid != 0)
        .ok_or_else(|| Failure::refused(Errno::EPERM, reason))
}
