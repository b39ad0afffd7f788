//! Finds the sandbox's threads in a procfs, in which the parser can read what any user can.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use common::task::{Task, TaskCache, reread};
use parking_lot::Mutex;
use proxycore::{Caller, Errno, Failure, Image};
use rustix::fs::{Access, AtFlags, accessat};

use crate::error::cannot;
use crate::pool::ProcessTable;

/// The procfs, and the directories of the threads that have made requests lately.
pub struct Threads {
    /// The root of the procfs.
    pub proc: OwnedFd,
    cache: TaskCache<Thread>,
    next_key: AtomicU64,
}

/// One thread of the sandbox, with the files that are read at its calls.
pub struct Thread {
    /// Its directory.
    pub task: Task,
    /// A number for its process. Unlike a process id, it is never used again.
    pub process_key: u64,
    /// Its [`Task::labels`].
    pub labels: Vec<File>,
    /// Its file `limits`.
    pub limits: File,
    /// The program that it ran when it last sent this nonce.
    pub image: Mutex<Option<(NonZeroU64, Image)>>,
}

impl Thread {
    /// Whether the freezer of cgroups v1 can freeze the thread. Not even a tracer can stop a task that it holds.
    pub fn has_old_freezer(&self) -> bool {
        let cgroups = self
            .labels
            .first()
            .and_then(|file| reread(file).ok())
            .unwrap_or_default();
        // A line has a hierarchy's number, its controllers, and the cgroup. The root cannot be frozen.
        String::from_utf8_lossy(&cgroups).lines().any(|line| {
            let fields: Vec<_> = line.splitn(3, ':').collect();
            matches!(fields[..], [_, controllers, path] if controllers.contains("freezer") && path != "/")
        })
    }
}

impl AsRef<Task> for Thread {
    fn as_ref(&self) -> &Task {
        &self.task
    }
}

impl Threads {
    /// Starts with an empty cache.
    pub fn new(proc: OwnedFd) -> Arc<Threads> {
        Arc::new(Threads {
            proc,
            cache: TaskCache::default(),
            next_key: AtomicU64::new(0),
        })
    }

    /// Opens the directory of any task.
    pub fn open(&self, tid: u32) -> io::Result<Task> {
        Task::open(&self.proc, tid)
    }

    /// Returns the thread that made a request.
    pub fn of(&self, caller: Caller) -> Result<Arc<Thread>, Failure> {
        self.get(id_of(caller)?)
            .map_err(cannot("find the caller in /proc"))
    }

    fn get(&self, tid: u32) -> io::Result<Arc<Thread>> {
        self.cache.get(tid, || {
            let task = self.open(tid)?;
            Ok(Thread {
                // A process's main thread stays, if only as a zombie, for as long as any other does.
                process_key: match task.process == tid {
                    true => self.next_key.fetch_add(1, Ordering::Relaxed),
                    false => self.get(task.process)?.process_key,
                },
                labels: task.labels(),
                limits: task.file("limits")?,
                image: Mutex::default(),
                task,
            })
        })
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
