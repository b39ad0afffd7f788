//! Decides whether a task that the parser names belongs to the grant, and pins it by its directory in `/proc`.
//!
//! The broker does not see the sandbox's requests, so it looks for proof in the task itself. To have its memory or its
//! descriptors touched, a task must have one of the grant's nodes open. Being in the sandbox's namespaces is not enough:
//! a container runtime and an administrator's shell enter those too.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use common::task::{Task, TaskCache, pid, reread};
use rustix::fs::{AtFlags, Mode, OFlags, openat, readlinkat_raw, statat};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use rustix::thread::capabilities;

use crate::host::stat_behind;
use crate::{Config, Error};

/// What a request does to a task, which decides the proof that it takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// It uses only the task's network namespace or container. The task must see one of the grant's mounts.
    Mounts,
    /// It reaches into a program on the host's kernel. The task must have one of the grant's nodes open.
    Program,
    /// It reaches into one of gVisor's processes, which share their descriptors. The proof is the same.
    Stub,
}

/// The tasks that the parser has named lately.
pub struct Tasks {
    config: Arc<Config>,
    cache: TaskCache<Member>,
    /// The descriptor number under which a node was last found. It is tried first, since a task may have thousands.
    last_node: AtomicU32,
}

/// One task, with the proofs that were found for it. They hold until it leaves the cache.
///
/// The files that [`Member::credentials`] reads stay open, since it runs for each of a delegate's verbs calls.
pub struct Member {
    pub task: Task,
    sees_mounts: AtomicBool,
    has_node: AtomicBool,
    /// The links `ns/user` and `ns/net`. Reading a link is cheaper than following it.
    namespaces: [OwnedFd; 2],
    /// The files with the task's cgroups and its security label.
    labels: Vec<File>,
}

/// The properties of the calling task, besides its user and group, that the kernel checks in a verbs call.
#[derive(PartialEq, Eq)]
pub struct Credentials {
    effective_capabilities: u64,
    /// The text of each link in [`Member::namespaces`], padded with zeros.
    namespaces: [[u8; 32]; 2],
    labels: Vec<Vec<u8>>,
}

impl Tasks {
    pub fn new(config: &Arc<Config>) -> Tasks {
        Tasks {
            config: Arc::clone(config),
            cache: TaskCache::default(),
            last_node: AtomicU32::new(0),
        }
    }

    /// Returns the task `tid`, if it belongs to the grant as `access` requires.
    pub fn get(&self, tid: u32, access: Access) -> Result<Arc<Member>, Error> {
        let member = self.open(tid)?;
        let is_proven = |flag: &AtomicBool, prove: fn(&Tasks, &Task) -> bool| {
            let is_proven = flag.load(Relaxed) || prove(self, &member.task);
            flag.fetch_or(is_proven, Relaxed);
            is_proven
        };
        let belongs = match access {
            Access::Mounts => is_proven(&member.sees_mounts, Tasks::sees_mounts),
            _ => {
                self.config.is_gvisor == (access == Access::Stub)
                    && is_proven(&member.has_node, Tasks::has_node)
            }
        };
        belongs.then_some(member).ok_or_else(|| outsider(tid))
    }

    /// Returns the task `tid` if it has lately passed as one that sees the grant's mounts, and still exists.
    pub fn recent_user(&self, tid: u32) -> Result<Arc<Member>, Error> {
        let member = self.cache.cached(tid);
        member
            .filter(|member| member.sees_mounts.load(Relaxed))
            .ok_or_else(|| outsider(tid))
    }

    /// Returns the task `tid` with no proof, for a caller that has one of its own.
    pub fn open(&self, tid: u32) -> io::Result<Arc<Member>> {
        self.cache.get(tid, || Member::open(&self.config, tid))
    }

    /// Closes the descriptors of the tasks that have gone.
    pub fn prune(&self) {
        self.cache.prune();
    }

    /// Whether the task's mount table has one of the grant's mounts. Another sandbox can fake that only about itself.
    fn sees_mounts(&self, task: &Task) -> bool {
        let start = format!("{} ", self.config.mount_source);
        let lines = task
            .file("mounts")
            .map(|table| BufReader::new(table).split(b'\n'));
        lines.is_ok_and(|lines| {
            lines
                .map_while(Result::ok)
                .any(|line| line.starts_with(start.as_bytes()))
        })
    }

    /// Whether the task has one of the grant's nodes open. The broker itself does not count, though it passes such
    /// descriptors on, and nor does `O_PATH`, with which a runtime mounts a node.
    fn has_node(&self, task: &Task) -> bool {
        let is_node = |number: &u32| {
            let link = format!("fd/{number}");
            // The link's own mode shows whether its file is open for reading or writing.
            let is_open = || {
                statat(task, &link, AtFlags::SYMLINK_NOFOLLOW)
                    .is_ok_and(|it| it.st_mode & 0o600 != 0)
            };
            stat_behind(task, &link)
                .is_ok_and(|file| self.config.served_nodes.contains(&file.device))
                && is_open()
        };
        let found = Some(self.last_node.load(Relaxed)).filter(is_node);
        let found = found.or_else(|| task.numbers_in("fd").find(is_node));
        found
            .inspect(|number| self.last_node.store(*number, Relaxed))
            .is_some()
            && task.process != std::process::id()
    }
}

fn outsider(tid: u32) -> Error {
    Error::refused(
        libc::EPERM,
        format!("task {tid} is not one of this grant's"),
    )
}

impl Member {
    /// Opens the task `tid`, with no proof yet.
    pub fn open(config: &Config, tid: u32) -> io::Result<Member> {
        let task = Task::open(&config.proc, tid)?;
        let link = |name| {
            openat(
                &task,
                name,
                OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
            )
        };
        Ok(Member {
            namespaces: [link("ns/user")?, link("ns/net")?],
            labels: task.labels(),
            sees_mounts: AtomicBool::new(false),
            has_node: AtomicBool::new(false),
            task,
        })
    }

    /// Reads the task's current credentials.
    pub fn credentials(&self) -> io::Result<Credentials> {
        let mut namespaces = [[0; 32]; 2];
        for (link, text) in self.namespaces.iter().zip(&mut namespaces) {
            readlinkat_raw(link, c"", text)?;
        }
        Ok(Credentials {
            effective_capabilities: capabilities(Some(pid(self.task.tid)?))?.effective.bits(),
            namespaces,
            labels: self.labels.iter().map(reread).collect::<io::Result<_>>()?,
        })
    }

    /// Opens a pidfd for the task. Before Linux 6.9 only a main thread has one, so this falls back to that.
    pub fn pidfd(&self) -> io::Result<OwnedFd> {
        let (tid, process) = (pid(self.task.tid)?, pid(self.task.process)?);
        let of_thread = pidfd_open(tid, PidfdFlags::from_bits_retain(libc::PIDFD_THREAD));
        let pidfd = of_thread.or_else(|_| pidfd_open(process, PidfdFlags::empty()))?;
        // The id may have gone to another task before the pidfd was opened.
        self.task
            .exists()
            .then_some(pidfd)
            .ok_or(io::Error::from_raw_os_error(libc::ESRCH))
    }

    /// Copies one of the task's descriptors.
    pub fn descriptor(&self, number: u32) -> io::Result<OwnedFd> {
        Ok(pidfd_getfd(
            self.pidfd()?,
            number.cast_signed(),
            PidfdGetfdFlags::empty(),
        )?)
    }
}

impl AsRef<Task> for Member {
    fn as_ref(&self) -> &Task {
        &self.task
    }
}
