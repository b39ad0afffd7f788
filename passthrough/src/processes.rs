//! The worker's reach into the sandbox's processes: memory, descriptors, namespaces and delegates.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use parking_lot::Mutex;
use proxycore::doorbells::{Ringer, Start};
use proxycore::schema::Driver;
use proxycore::{Budget, Call, Caller, Errno, Failure, Image, Mapping, Sandbox};
use rustix::net::AddressFamily;
use rustix::net::sockopt::{socket_domain, socket_peercred};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::delegate::{self, Pool, Shared};
use crate::thread::Thread;
use crate::{errno_of, trouble};

/// The threads that called last, so that `/proc` is not searched on every call.
#[derive(Default)]
pub(crate) struct Threads(Mutex<HashMap<u32, Arc<Thread>>>);

impl Threads {
    const KEPT: usize = 128;

    fn get(&self, caller: Caller) -> Result<Arc<Thread>, Failure> {
        if caller.tid == 0 {
            let reason =
                "the caller is outside the worker's pid namespace; start the worker in the host's";
            return Err(Failure::refused(Errno::EPERM, reason));
        }
        let known = self.0.lock().get(&caller.tid).cloned();
        if let Some(thread) = known.filter(|thread| thread.exists()) {
            return Ok(thread);
        }
        let thread =
            Arc::new(Thread::open(caller.tid).map_err(trouble("find the caller in /proc"))?);
        let mut threads = self.0.lock();
        if threads.len() >= Threads::KEPT {
            threads.clear();
        }
        threads.insert(caller.tid, Arc::clone(&thread));
        Ok(thread)
    }

    pub fn forget(&self) {
        self.0.lock().clear();
    }
}

pub struct Processes {
    threads: Arc<Threads>,
    pool: Arc<Pool>,
    own_network: File,
}

impl Processes {
    /// Call this before any seccomp filter is installed: it starts the thread that the tracers descend from.
    /// Without `seals`, which needs `mseal`, a racing thread of the tenant can replace the window.
    pub fn new(budget: &Arc<Budget>, seals: bool) -> io::Result<Arc<Processes>> {
        let threads = Arc::<Threads>::default();
        let pool = Pool::new(budget, seals, &threads)?;
        Ok(Arc::new(Processes {
            threads,
            pool,
            own_network: File::open("/proc/thread-self/ns/net")?,
        }))
    }

    /// Makes a file one that delegates can be given.
    pub fn share(&self, file: OwnedFd) -> Shared {
        Shared::new(file, &self.pool)
    }

    /// Makes a call on `file` from a task that stands in for the caller.
    pub fn call(&self, caller: Caller, file: &Shared, call: &mut Call) -> Result<(), Failure> {
        let thread = self.threads.get(caller)?;
        self.pool.with_delegate(caller, &thread, |delegate| {
            delegate.call(&thread, file, call)
        })
    }

    /// Maps `file` into the caller.
    pub fn map(&self, caller: Caller, file: &Shared, mapping: Mapping) -> Result<u64, Failure> {
        let thread = self.threads.get(caller)?;
        self.pool.with_delegate(caller, &thread, |delegate| {
            delegate.map(&thread, file, mapping)
        })
    }

    pub(crate) fn ringer(
        &self,
        caller: Caller,
        file: &Shared,
        driver: &Driver,
        start: Start,
    ) -> Result<Ringer, Failure> {
        self.pool
            .add_ringer(caller, &*self.threads.get(caller)?, file, driver, start)
    }

    /// One line of the caller's `/proc/PID/status`.
    pub fn status(&self, caller: Caller, name: &str) -> Result<String, Failure> {
        self.threads
            .get(caller)?
            .status(name)
            .map_err(trouble("read the caller's status"))
    }

    /// The inode number of the caller's network namespace.
    pub fn network_of(&self, caller: Caller) -> Result<u64, Failure> {
        self.threads
            .get(caller)?
            .namespace("ns/net")
            .map_err(trouble("find the caller's network namespace"))
    }

    /// Runs `work` with this thread in the caller's network namespace.
    pub fn in_network_of<T>(&self, caller: Caller, work: impl FnOnce() -> T) -> Result<T, Failure> {
        let failed = trouble("enter the caller's network namespace");
        let theirs = self.threads.get(caller)?.file("ns/net").map_err(&failed)?;
        self.in_network(&theirs, work).map_err(failed)
    }

    /// Runs `work` with this thread in a network namespace.
    pub fn in_network<T>(&self, namespace: &File, work: impl FnOnce() -> T) -> io::Result<T> {
        if namespace.metadata()?.ino() == self.own_network.metadata()?.ino() {
            return Ok(work());
        }
        let enter = |namespace: &File| {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
        };
        enter(namespace)?;
        let result = work();
        // Going on would serve the next caller from this one's namespace.
        enter(&self.own_network).expect("a thread can return to the worker's network namespace");
        Ok(result)
    }
}

impl Sandbox for Processes {
    fn read(&self, caller: Caller, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure> {
        let remote: Vec<_> = parts
            .iter()
            .map(|(address, bytes)| remote(*address, bytes))
            .collect();
        let mut local: Vec<_> = parts
            .iter_mut()
            .map(|(_, bytes)| IoSliceMut::new(bytes))
            .collect();
        transferred(process_vm_readv(task(caller), &mut local, &remote), &remote)
    }

    fn write(&self, caller: Caller, parts: &[(u64, &[u8])]) -> Result<(), Failure> {
        let remote: Vec<_> = parts
            .iter()
            .map(|(address, bytes)| remote(*address, bytes))
            .collect();
        let local: Vec<_> = parts.iter().map(|(_, bytes)| IoSlice::new(bytes)).collect();
        transferred(process_vm_writev(task(caller), &local, &remote), &remote)
    }

    fn descriptor(&self, caller: Caller, number: i32) -> Result<Option<OwnedFd>, Failure> {
        let pidfd = self
            .threads
            .get(caller)?
            .pidfd()
            .map_err(trouble("open the caller's pidfd"))?;
        match pidfd_getfd(pidfd, number, PidfdGetfdFlags::empty()) {
            Ok(descriptor) => Ok(Some(descriptor)),
            Err(rustix::io::Errno::BADF) => Ok(None),
            Err(error) => Err(trouble("take the caller's descriptor")(error)),
        }
    }

    fn mailbox(&self, caller: Caller, number: i32) -> Result<OwnedFd, Failure> {
        let process = self.threads.get(caller)?.process;
        // What we send carries our credentials, so it must reach nobody but the caller.
        let is_own_pair = |socket: &OwnedFd| {
            socket_domain(socket) == Ok(AddressFamily::UNIX)
                && socket_peercred(socket).is_ok_and(|peer| peer.pid.as_raw_pid() as u32 == process)
        };
        let socket = self.descriptor(caller, number)?.filter(is_own_pair);
        socket.ok_or_else(|| {
            Failure::refused(
                Errno::EBADF,
                format!("descriptor {number} is no socket pair of the caller's"),
            )
        })
    }

    fn post(&self, mailbox: BorrowedFd<'_>, descriptor: BorrowedFd<'_>) -> Result<(), Failure> {
        delegate::send_descriptors(mailbox, &[descriptor]).map_err(|error| errno_of(error).into())
    }

    /// The auxiliary vector: the kernel writes it at `exec`, with randomised addresses in it.
    fn image(&self, caller: Caller) -> Result<Image, Failure> {
        self.threads
            .get(caller)?
            .read("auxv")
            .map(Image)
            .map_err(trouble("identify the caller's program"))
    }

    fn adopt(&self, caller: Caller, pid: u64) -> Result<u64, Failure> {
        self.pool.adopt(caller, &*self.threads.get(caller)?, pid)
    }
}

fn task(caller: Caller) -> nix::unistd::Pid {
    nix::unistd::Pid::from_raw(caller.tid as i32)
}

fn remote(address: u64, bytes: &[u8]) -> RemoteIoVec {
    RemoteIoVec {
        base: address as usize,
        len: bytes.len(),
    }
}

fn transferred(result: nix::Result<usize>, wanted: &[RemoteIoVec]) -> Result<(), Failure> {
    match result {
        Ok(count) if count == wanted.iter().map(|part| part.len).sum() => Ok(()),
        Ok(_) | Err(nix::Error::EFAULT | nix::Error::EINVAL) => Err(Failure::refused(
            Errno::EFAULT,
            "a pointer in the request is not valid",
        )),
        Err(error) => Err(trouble("reach the caller's memory")(error)),
    }
}
