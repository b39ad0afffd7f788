//! A task of the sandbox, seen through `/proc`.

use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, Mode, OFlags, open, openat, readlinkat_raw, statat};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::thread::capabilities;

/// What the kernel consults in `current` when it judges a verbs call. A delegate stands in for a caller
/// only while these are equal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Standing {
    capabilities: u64,
    namespaces: [Namespace; 2],
    cgroups: Vec<u8>,
    security_label: Vec<u8>,
}

/// The text of a link such as `ns/net`, which holds the namespace's number.
type Namespace = [u8; 32];

/// Its descriptors stay with the task, and fail once that is gone, even if the number is used again.
#[derive(Debug)]
pub struct Thread {
    pub tid: u32,
    pub process: u32,
    directory: OwnedFd,
    /// The links to its user and network namespaces. Reading one is cheaper than following it.
    namespaces: [OwnedFd; 2],
    cgroups: Option<File>,
    security_label: Option<File>,
}

pub fn pid(number: u32) -> io::Result<Pid> {
    i32::try_from(number)
        .ok()
        .and_then(Pid::from_raw)
        .ok_or_else(|| io::Error::from_raw_os_error(libc::ESRCH))
}

/// The ids of a process's threads.
pub fn threads_of(process: u32) -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir(format!("/proc/{process}/task"))
        .into_iter()
        .flatten()
        .flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

impl Thread {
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
        // With no security module the file exists, and cannot be read.
        thread.security_label = thread
            .file("attr/current")
            .ok()
            .filter(|file| contents(file).is_ok());
        Ok(thread)
    }

    pub fn exists(&self) -> bool {
        text_of(&self.namespaces[0]).is_ok()
    }

    pub fn file(&self, name: &str) -> io::Result<File> {
        Ok(openat(
            &self.directory,
            name,
            OFlags::RDONLY | OFlags::CLOEXEC,
            Mode::empty(),
        )?
        .into())
    }

    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(2048);
        // `take` spares the calls with which `File` would look for a size that these files lack.
        self.file(name)?.take(u64::MAX).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// One line of `status`, without its name.
    pub fn status(&self, name: &str) -> io::Result<String> {
        let status = self.read("status")?;
        let status = String::from_utf8_lossy(&status);
        let value = status
            .split('\n')
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value
            .map(|value| value.trim().to_owned())
            .ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    /// Whether it has a fatal signal, or is exiting. Either way it may be waiting for a reply of ours.
    pub fn is_dying(&self) -> bool {
        let pending = self
            .status("SigPnd")
            .ok()
            .and_then(|mask| u64::from_str_radix(&mask, 16).ok());
        pending.is_none_or(|mask| mask & 1 << (libc::SIGKILL - 1) != 0)
            || self.status("VmSize").is_err()
    }

    /// The inode number of a namespace, such as `ns/net`.
    pub fn namespace(&self, link: &str) -> io::Result<u64> {
        Ok(statat(&self.directory, link, AtFlags::empty())?.st_ino)
    }

    pub fn standing(&self) -> io::Result<Standing> {
        let optional = |file: &Option<File>| file.as_ref().map_or(Ok(Vec::new()), contents);
        Ok(Standing {
            capabilities: capabilities(Some(pid(self.tid)?))?.effective.bits(),
            namespaces: [text_of(&self.namespaces[0])?, text_of(&self.namespaces[1])?],
            cgroups: optional(&self.cgroups)?,
            security_label: optional(&self.security_label)?,
        })
    }

    /// A pidfd for this thread's descriptor table. Before Linux 6.9 only the main thread's can be had.
    pub fn pidfd(&self) -> io::Result<OwnedFd> {
        const PIDFD_THREAD: PidfdFlags = PidfdFlags::from_bits_retain(libc::O_EXCL as u32);
        let process = pid(self.process)?;
        Ok(pidfd_open(pid(self.tid)?, PIDFD_THREAD)
            .or_else(|_| pidfd_open(process, PidfdFlags::empty()))?)
    }

    /// The children of all threads of its process. Each thread's come oldest first.
    pub fn children(&self) -> io::Result<Vec<u32>> {
        let mut children = Vec::new();
        for task in std::fs::read_dir(format!("/proc/{}/task", self.process))? {
            // A thread may end meanwhile.
            let listing =
                std::fs::read_to_string(task?.path().join("children")).unwrap_or_default();
            children.extend(
                listing
                    .split_whitespace()
                    .filter_map(|pid| pid.parse::<u32>().ok()),
            );
        }
        Ok(children)
    }

    /// Our number for the child that this thread knows as `theirs`. No other process can be named.
    pub fn child(&self, theirs: u64) -> io::Result<Option<u32>> {
        /// It was cloned a moment ago, and the newest come last.
        const NEWEST: usize = 8;
        let depth = self.status("NSpid")?.split_whitespace().count();
        let children = String::from_utf8_lossy(&self.read(&format!("task/{}/children", self.tid))?)
            .into_owned();
        let is_it = |child: &u32| {
            let numbers = Thread::open(*child)
                .and_then(|child| child.status("NSpid"))
                .unwrap_or_default();
            numbers
                .split_whitespace()
                .nth(depth.saturating_sub(1))
                .is_some_and(|number| number.parse() == Ok(theirs))
        };
        Ok(children
            .split_whitespace()
            .rev()
            .take(NEWEST)
            .filter_map(|child| child.parse().ok())
            .find(is_it))
    }
}

fn text_of(link: &OwnedFd) -> io::Result<Namespace> {
    let mut text = Namespace::default();
    readlinkat_raw(link, c"", &mut text)?;
    Ok(text)
}

fn contents(file: &File) -> io::Result<Vec<u8>> {
    let mut room = [MaybeUninit::uninit(); 8192];
    let (bytes, _) = rustix::io::pread(file, &mut room, 0)?;
    Ok(bytes.to_vec())
}
