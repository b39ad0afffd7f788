//! Reads a task's files in `/proc`, through a descriptor of its directory.
//!
//! The `procfs` crate is not used: it needs the path `/proc`, which a process with an empty root lacks. All ids are
//! those of the procfs's pid namespace.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{Access, AtFlags, Dir, Mode, OFlags, accessat, openat};
use rustix::process::Pid;

use crate::proc_status::ProcStatus;

/// A task's open directory. Reads through it fail once the task has gone, even if its id is reused.
#[derive(Debug)]
pub struct Task {
    /// The task's id.
    pub tid: u32,
    /// The id of the task's process.
    pub process: u32,
    directory: OwnedFd,
}

/// Converts an id to rustix's type. A number that cannot be an id gives `ESRCH`.
pub fn pid(number: u32) -> io::Result<Pid> {
    let pid = i32::try_from(number).ok().and_then(Pid::from_raw);
    pid.ok_or_else(|| io::Error::from_raw_os_error(libc::ESRCH))
}

/// Reads a small open file from its start, with one system call. Anything past 8 KiB is cut off.
pub fn reread(file: &File) -> io::Result<Vec<u8>> {
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let (bytes, _) = rustix::io::pread(file, &mut buffer, 0)?;
    Ok(bytes.to_vec())
}

impl Task {
    /// Opens the directory of the task `tid` in the procfs `proc`.
    pub fn open(proc: impl AsFd, tid: u32) -> io::Result<Task> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let mut task = Task {
            tid,
            process: 0,
            directory: openat(proc, tid.to_string(), flags, Mode::empty())?,
        };
        task.process = task.status("Tgid")?.parse().map_err(io::Error::other)?;
        Ok(task)
    }

    /// Whether the task that was opened still exists, if only as a zombie.
    pub fn exists(&self) -> bool {
        accessat(self, "stat", Access::EXISTS, AtFlags::empty()).is_ok()
    }

    /// Opens a file of the task's directory for reading.
    pub fn file(&self, name: &str) -> io::Result<File> {
        Ok(openat(self, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    /// Opens the files with the task's cgroups and its security label, in that order, for [`reread`].
    pub fn labels(&self) -> Vec<File> {
        // Without a security module `attr/current` exists, but reading it fails.
        let files = ["cgroup", "attr/current"]
            .into_iter()
            .flat_map(|name| self.file(name));
        files.filter(|file| reread(file).is_ok()).collect()
    }

    /// Reads a whole file of the task's directory.
    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(2048);
        // `take` avoids the system calls with which `File` would ask for a size, which these files lack.
        self.file(name)?.take(u64::MAX).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Reads the value of one field of the task's `status` file.
    pub fn status(&self, field: &str) -> io::Result<String> {
        let status = ProcStatus::new(&self.read("status")?);
        Ok(status.field(field).ok_or(io::ErrorKind::NotFound)?.into())
    }

    /// Whether the task has a fatal signal pending, or is exiting. Either way it may still be blocked in a call.
    pub fn is_dying(&self) -> bool {
        let pending = self.status("SigPnd").ok();
        let pending = pending.and_then(|mask| u64::from_str_radix(&mask, 16).ok());
        // An exiting task gives up its memory, and with it the `Vm` fields, before it closes its files.
        pending.is_none_or(|mask| mask & 1 << (libc::SIGKILL - 1) != 0)
            || self.status("VmSize").is_err()
    }

    /// Lists the numbers that name the entries of a subdirectory, such as `task` or `fd`. Errors end the list.
    pub fn numbers_in(&self, name: &str) -> impl Iterator<Item = u32> + use<> {
        let directory = self.file(name).ok().and_then(|file| Dir::new(file).ok());
        let entries = directory.into_iter().flatten().map_while(Result::ok);
        entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok())
    }

    /// Lists the children of the thread `tid` of this task's process, oldest first. A thread that has gone has none.
    pub fn children_of(&self, tid: u32) -> Vec<u32> {
        let listed = self.read(&format!("task/{tid}/children"));
        let listed = String::from_utf8(listed.unwrap_or_default()).unwrap_or_default();
        listed.split_whitespace().flat_map(str::parse).collect()
    }

    /// Lists the children of every thread of this task's process.
    pub fn children(&self) -> Vec<u32> {
        let threads = self.numbers_in("task");
        threads.flat_map(|tid| self.children_of(tid)).collect()
    }

    /// Lists the task's id in each pid namespace that it is in, from the procfs's down to its own.
    pub fn nested_ids(&self) -> io::Result<Vec<u32>> {
        let ids = self.status("NSpid")?;
        Ok(ids.split_whitespace().flat_map(str::parse).collect())
    }
}

impl AsFd for Task {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

/// Keeps what was opened for recent tasks, by their ids, so that each of their calls need not open it again.
pub struct TaskCache<T>(Mutex<HashMap<u32, Arc<T>>>);

impl<T> Default for TaskCache<T> {
    fn default() -> Self {
        TaskCache(Mutex::default())
    }
}

impl<T: AsRef<Task>> TaskCache<T> {
    /// How many tasks the cache holds. It is emptied when it is full.
    const CAPACITY: usize = 128;

    /// Returns the entry of the task `tid`, which `open` makes if there is none.
    pub fn get(&self, tid: u32, open: impl FnOnce() -> io::Result<T>) -> io::Result<Arc<T>> {
        if let Some(entry) = self.cached(tid) {
            return Ok(entry);
        }
        let (entry, mut entries) = (Arc::new(open()?), self.0.lock());
        if entries.len() >= Self::CAPACITY {
            entries.clear();
        }
        entries.insert(tid, Arc::clone(&entry));
        Ok(entry)
    }

    /// Returns the entry of the task `tid`, if there is one and that task has not gone.
    pub fn cached(&self, tid: u32) -> Option<Arc<T>> {
        let entry = self.0.lock().get(&tid).cloned();
        entry.filter(|entry| T::as_ref(entry).exists())
    }

    /// Closes the descriptors of the tasks that have gone.
    pub fn prune(&self) {
        (self.0.lock()).retain(|_, entry| T::as_ref(entry).exists());
    }
}

impl AsRef<Task> for Task {
    fn as_ref(&self) -> &Task {
        self
    }
}
