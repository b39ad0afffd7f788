//! The worker's reach into the sandbox's processes: memory, descriptors, namespaces and delegates.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use parking_lot::Mutex;
use proxycore::doorbells::{Ringer, Start};
use proxycore::schema::{Driver, Place, Role, Verb};
use proxycore::{Budget, Call, Caller, Errno, Failure, Image, Mapping, ProcessAccess, Programs};
use rustix::net::AddressFamily;
use rustix::net::sockopt::{socket_domain, socket_peercred};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::delegate::{self, Pool, Shared};
use crate::gvisor::{self, Gvisor, Platform};
use crate::lingering::Lingering;
use crate::thread::Thread;
use crate::{Watcher, direct, errno_of, stderr, trouble};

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
        if let Some(thread) = self.known(caller) {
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

    /// A thread that has called, and has not ended since.
    fn known(&self, caller: Caller) -> Option<Arc<Thread>> {
        let known = self.0.lock().get(&caller.tid).cloned();
        known.filter(|thread| thread.exists())
    }

    pub fn forget(&self) {
        self.0.lock().clear();
    }
}

pub struct Processes {
    threads: Arc<Threads>,
    pool: Arc<Pool>,
    own_network: File,
    watcher: Arc<Watcher>,
    gvisor: Option<Arc<gvisor::Sandbox>>,
    pub(crate) lingering: Arc<Lingering>,
    /// The process to whose standard error the worker wrote last.
    last_told: AtomicU32,
}

impl Processes {
    /// Call this before any seccomp filter is installed: it starts the thread that the tracers descend from.
    /// Without `seals`, which needs `mseal`, a racing thread of the tenant can replace the window.
    pub fn new(
        budget: &Arc<Budget>,
        seals: bool,
        gvisor: Option<Gvisor>,
    ) -> io::Result<Arc<Processes>> {
        let threads = Arc::<Threads>::default();
        let pool = Pool::new(budget, seals, gvisor.is_some(), &threads)?;
        let watcher = Watcher::new()?;
        let lingering = Arc::<Lingering>::default();
        let known = Arc::downgrade(&lingering);
        budget.reclaim_with(move || _ = known.upgrade().map(|lingering| lingering.reclaim()));
        Ok(Arc::new(Processes {
            lingering,
            last_told: AtomicU32::new(0),
            gvisor: gvisor.map(|config| gvisor::Sandbox::new(config, &pool, &watcher)),
            threads,
            pool,
            own_network: File::open("/proc/thread-self/ns/net")?,
            watcher,
        }))
    }

    /// What waits for the host's event files. Its thread must be started.
    pub fn watcher(&self) -> &Arc<Watcher> {
        &self.watcher
    }

    /// The sandbox's programs, if it is gVisor's.
    pub fn programs(&self) -> Option<Arc<dyn Programs>> {
        Some(Arc::new(gvisor::Handle(self.gvisor.clone()?)))
    }

    /// Makes a file one that delegates can be given.
    pub fn share(&self, file: OwnedFd) -> Shared {
        Shared::new(file, &self.pool)
    }

    /// Makes a call on `file` from a task that stands in for the caller.
    pub fn call(&self, caller: Caller, file: &Shared, call: &mut Call) -> Result<(), Failure> {
        if let Some(sandbox) = &self.gvisor {
            if matches!(sandbox.config.platform, Platform::Other(_)) && serves_queries(call) {
                call.place = Place::Worker;
                return direct::call(file.as_fd(), call);
            }
            let stub = &sandbox.program_of(caller)?.stub;
            return (self.pool)
                .with_stub_delegate(stub, |delegate| delegate.call(&stub.thread, file, call));
        }
        let thread = self.threads.get(caller)?;
        self.pool.with_delegate(caller, &thread, |delegate| {
            delegate.call(&thread, file, call)
        })
    }

    /// Maps `file` into the caller.
    pub fn map(&self, caller: Caller, file: &Shared, mapping: Mapping) -> Result<u64, Failure> {
        if let Some(sandbox) = &self.gvisor {
            let program = sandbox.program_of(caller)?;
            let (stub, mapping) = (
                &program.stub,
                into_placeholder(mapping, program.stub.reserved.start)?,
            );
            file.add_mapper(Arc::downgrade(&program) as _);
            return (self.pool)
                .with_stub_delegate(stub, |delegate| delegate.map(&stub.thread, file, mapping));
        }
        let thread = self.threads.get(caller)?;
        self.pool.with_delegate(caller, &thread, |delegate| {
            delegate.map(&thread, file, mapping)
        })
    }

    pub(crate) fn ringer(
        &self,
        caller: Caller,
        file: &Shared,
        driver: &'static Driver,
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
        if let Some(sandbox) = &self.gvisor {
            return self
                .in_network(&sandbox.config.network, work)
                .map_err(failed);
        }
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

/// Whether a call is one that a program must make before it can query a device, and names no memory. Where
/// there can be no delegate the worker makes these, outside the sandbox's rdma cgroup.
fn serves_queries(call: &Call) -> bool {
    matches!(call.routing().verb, Verb::GetContext | Verb::AllocPd)
        && call.find(Role::Address).is_none()
}

/// Places a mapping where the preload has had the sentry reserve room, and where the stub has nothing.
/// Replacing memory could take a window, or a pinned page without the sentry's knowledge.
fn into_placeholder(mapping: Mapping, application_end: u64) -> Result<Mapping, Failure> {
    if mapping.address.saturating_add(mapping.length) > application_end {
        return Err(Failure::invalid(
            "the address is not one of the application's",
        ));
    }
    Ok(Mapping {
        flags: mapping.flags & !libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE,
        ..mapping
    })
}

impl ProcessAccess for Processes {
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

    fn fd_socket(&self, caller: Caller, number: i32) -> Result<OwnedFd, Failure> {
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

    fn post(&self, fd_socket: BorrowedFd<'_>, descriptor: BorrowedFd<'_>) -> Result<(), Failure> {
        delegate::send_descriptors(fd_socket, &[descriptor]).map_err(|error| errno_of(error).into())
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

    fn tell(&self, caller: Caller, line: &str) {
        if let Some(thread) = self.threads.known(caller)
            && self.last_told.swap(thread.process, Ordering::Relaxed) != thread.process
        {
            let _ = stderr::write(&thread, line);
        }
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
