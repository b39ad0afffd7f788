//! Reads what the worker, the host process that serves a sandbox, needs to know about one thread of the sandbox from
//! `/proc`.
//!
//! All ids are those of the worker's pid namespace, unless a comment says otherwise.

use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use common::proc_status::ProcStatus;
use procfs::process::Process;
use rustix::fs::{Mode, OFlags, open, openat, readlinkat_raw};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use rustix::thread::capabilities;

/// The properties of the calling task, besides its user and group, that the kernel checks in a verbs call. A delegate,
/// our task in the thread's address space, makes calls for a thread only while the two have equal credentials.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskCredentials {
    /// The effective set.
    capabilities: u64,
    /// The user namespace and the network namespace.
    namespaces: [NamespaceId; 2],
    cgroups: Vec<u8>,
    security_label: Vec<u8>,
}

/// The text of a link such as `ns/net`, which holds the namespace's inode number, padded with zeros.
type NamespaceId = [u8; 32];

/// A thread's open `/proc` directory. Reads through it fail once the thread has gone, even if its id is reused.
///
/// The files that [`Thread::credentials`] reads stay open, since it runs for each delegated call.
#[derive(Debug)]
pub struct Thread {
    /// The thread's id.
    pub tid: u32,
    /// The id of the thread's process.
    pub process: u32,
    directory: OwnedFd,
    /// The links `ns/user` and `ns/net`. Reading a link is cheaper than following it.
    namespaces: [OwnedFd; 2],
    cgroups: Option<File>,
    security_label: Option<File>,
}

/// Converts an id to rustix's type. A number that cannot be an id gives `ESRCH`.
pub fn pid(number: u32) -> io::Result<Pid> {
    i32::try_from(number)
        .ok()
        .and_then(Pid::from_raw)
        .ok_or_else(|| io::Error::from_raw_os_error(libc::ESRCH))
}

/// Lists the ids of a process's threads. The list is empty if the process has gone.
pub fn threads_of(process: u32) -> impl Iterator<Item = u32> {
    let tasks = Process::new(process.cast_signed()).and_then(|process| process.tasks());
    let tasks = tasks.into_iter().flatten().flatten();
    tasks.map(|task| task.tid.cast_unsigned())
}

impl Thread {
    /// Opens `/proc/TID`.
    pub fn open(tid: u32) -> io::Result<Thread> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let directory = open(format!("/proc/{tid}"), flags, Mode::empty())?;
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let link = |name| openat(&directory, name, flags, Mode::empty());
        let mut thread = Thread {
            namespaces: [link("ns/user")?, link("ns/net")?],
            tid,
            process: 0,
            directory,
            cgroups: None,
            security_label: None,
        };
        thread.process = thread.status("Tgid")?.parse().map_err(io::Error::other)?;
        thread.cgroups = thread.file("cgroup").ok();
        // Without a security module this file exists, but reading it fails.
        thread.security_label = thread
            .file("attr/current")
            .ok()
            .filter(|file| reread(file).is_ok());
        Ok(thread)
    }

    /// Whether the thread that was opened still exists.
    pub fn exists(&self) -> bool {
        namespace_id(&self.namespaces[0]).is_ok()
    }

    /// Opens a file of the thread's directory for reading.
    pub fn file(&self, name: &str) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        Ok(openat(&self.directory, name, flags, Mode::empty())?.into())
    }

    /// Reads a whole file of the thread's directory.
    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(2048);
        // `take` avoids the system calls with which `File` would ask for a size, which these files lack.
        self.file(name)?.take(u64::MAX).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Reads the value of one field of the thread's `status` file.
    pub fn status(&self, field: &str) -> io::Result<String> {
        let status = ProcStatus::new(&self.read("status")?);
        let value = status.field(field).ok_or(io::ErrorKind::NotFound)?;
        Ok(value.to_owned())
    }

    /// Whether the thread has a fatal signal pending, or is exiting. Either way it may still be blocked on a
    /// reply from the worker.
    pub fn is_dying(&self) -> bool {
        let pending = self
            .status("SigPnd")
            .ok()
            .and_then(|mask| u64::from_str_radix(&mask, 16).ok());
        // An exiting thread gives up its memory, and with it the `Vm` fields, before it closes its files.
        pending.is_none_or(|mask| mask & 1 << (libc::SIGKILL - 1) != 0)
            || self.status("VmSize").is_err()
    }

    /// Reads the thread's current credentials.
    pub fn credentials(&self) -> io::Result<TaskCredentials> {
        let optional = |file: &Option<File>| file.as_ref().map_or(Ok(Vec::new()), reread);
        let [user, network] = &self.namespaces;
        Ok(TaskCredentials {
            capabilities: capabilities(Some(pid(self.tid)?))?.effective.bits(),
            namespaces: [namespace_id(user)?, namespace_id(network)?],
            cgroups: optional(&self.cgroups)?,
            security_label: optional(&self.security_label)?,
        })
    }

    /// Opens a pidfd for the thread. Before Linux 6.9 only a main thread has one, so this falls back to that.
    pub fn pidfd(&self) -> io::Result<OwnedFd> {
        let of_thread = PidfdFlags::from_bits_retain(libc::PIDFD_THREAD);
        let process = pid(self.process)?;
        Ok(pidfd_open(pid(self.tid)?, of_thread)
            .or_else(|_| pidfd_open(process, PidfdFlags::empty()))?)
    }

    /// Copies the thread's descriptor `number` into the worker.
    pub fn descriptor(&self, number: i32) -> io::Result<OwnedFd> {
        let flags = PidfdGetfdFlags::empty();
        Ok(pidfd_getfd(self.pidfd()?, number, flags)?)
    }

    /// Lists the children of every thread of this thread's process. Each thread's children come oldest first.
    pub fn children(&self) -> io::Result<Vec<u32>> {
        let tasks = Process::new(self.process.cast_signed()).and_then(|process| process.tasks());
        let mut children = Vec::new();
        for task in tasks.map_err(io::Error::other)? {
            // A thread that ends meanwhile counts as having none.
            let listed = task.map_err(io::Error::other)?.children();
            children.extend(listed.unwrap_or_default());
        }
        Ok(children)
    }

    /// Counts the pid namespaces in which the thread has an id, from the worker's down to its own.
    pub fn pid_namespace_depth(&self) -> io::Result<usize> {
        Ok(self.status("NSpid")?.split_whitespace().count())
    }

    /// The thread's id in the pid namespace at `depth`, where the worker's has depth 1.
    pub fn id_at_depth(&self, depth: usize) -> Option<u64> {
        let ids = self.status("NSpid").ok()?;
        let id = ids.split_whitespace().nth(depth.saturating_sub(1))?;
        id.parse().ok()
    }

    /// Finds the new child that has the id `sandbox_pid` in this thread's pid namespace, and returns the
    /// worker's id for it. Only the thread's own children are searched, so it cannot name any other process.
    pub fn find_child(&self, sandbox_pid: u64) -> io::Result<Option<u32>> {
        /// How many children are examined. The one sought was cloned a moment ago, and the newest come last.
        const NEWEST: usize = 8;
        let depth = self.pid_namespace_depth()?;
        let children = self.read(&format!("task/{}/children", self.tid))?;
        let has_that_id = |child: &u32| {
            Thread::open(*child).is_ok_and(|child| child.id_at_depth(depth) == Some(sandbox_pid))
        };
        Ok(String::from_utf8_lossy(&children)
            .split_whitespace()
            .rev()
            .take(NEWEST)
            .filter_map(|child| child.parse().ok())
            .find(has_that_id))
    }
}

fn namespace_id(link: &OwnedFd) -> io::Result<NamespaceId> {
    let mut text = NamespaceId::default();
    readlinkat_raw(link, c"", &mut text)?;
    Ok(text)
}

/// Reads a small open file from its start, with one system call. Anything past 8 KiB is cut off.
fn reread(file: &File) -> io::Result<Vec<u8>> {
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let (bytes, _) = rustix::io::pread(file, &mut buffer, 0)?;
    Ok(bytes.to_vec())
}
