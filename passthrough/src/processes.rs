//! How the worker, the host process that serves a sandbox, reaches the sandbox's processes: their memory, descriptors,
//! network namespaces and delegates.
//!
//! A *caller* is the thread that made a request. A *delegate* is a traced task that shares the caller's address
//! space, and makes the system calls for which the kernel consults the calling task.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use common::namespace::{self, NamespaceType};
use proxycore::schema::{Role, Verb};
use proxycore::{Budget, Call, Caller, Errno, Failure, Image, MmapArgs, ProcessAccess, Programs};
use rustix::net::AddressFamily;
use rustix::net::sockopt::{socket_domain, socket_peercred};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use crate::delegate::{WindowGuard, send_descriptors};
use crate::delegates::Delegates;
use crate::error::{cannot, errno_of};
use crate::gvisor::{GvisorConfig, GvisorPrograms, GvisorSandbox, Platform};
use crate::lingering::LingeringFiles;
use crate::shared_file::SharedFile;
use crate::thread_cache::ThreadCache;
use crate::watcher::EventWatcher;
use crate::{direct, remote_memory, stderr};

/// The processes of one sandbox, as its worker reaches them. A worker has one of these.
pub struct Processes {
    pub(crate) threads: Arc<ThreadCache>,
    pub(crate) delegates: Arc<Delegates>,
    /// The worker's own network namespace.
    own_network: File,
    /// The watcher of the host's event files. The worker must call [`EventWatcher::start`] on it.
    pub watcher: Arc<EventWatcher>,
    /// Present if the sandbox is gVisor's.
    gvisor: Option<Arc<GvisorSandbox>>,
    pub(crate) lingering: Arc<LingeringFiles>,
    /// The process to whose standard error the worker wrote last. It gets no second line in a row.
    last_told: AtomicU32,
}

impl Processes {
    /// Sets up access to a sandbox whose delegates count against the limit in `budget`.
    ///
    /// Call this before the worker installs its seccomp filter: it starts the thread from which the tracer threads
    /// descend, and those must have none. `guard` keeps the memory from which the kernel reads a delegate's calls
    /// in place.
    pub fn new(
        budget: &Arc<Budget>,
        guard: WindowGuard,
        gvisor: Option<GvisorConfig>,
    ) -> io::Result<Arc<Processes>> {
        let threads = Arc::<ThreadCache>::default();
        let delegates = Delegates::new(budget, guard, gvisor.is_some(), &threads)?;
        let watcher = EventWatcher::new()?;
        let lingering = Arc::<LingeringFiles>::default();
        let files = Arc::downgrade(&lingering);
        budget.reclaim_with(move || _ = files.upgrade().map(|files| files.reclaim()));
        Ok(Arc::new(Processes {
            lingering,
            last_told: AtomicU32::new(0),
            gvisor: gvisor.map(|config| GvisorSandbox::new(config, &delegates, &watcher)),
            threads,
            delegates,
            own_network: File::open("/proc/thread-self/ns/net")?,
            watcher,
        }))
    }

    /// Access to the programs inside the sandbox, if the sandbox is gVisor's.
    pub fn programs(&self) -> Option<Arc<dyn Programs>> {
        Some(Arc::new(GvisorPrograms(self.gvisor.clone()?)))
    }

    /// Wraps an open file of the host's device so that delegates can be given it.
    pub fn share(&self, file: OwnedFd) -> SharedFile {
        SharedFile::new(file, &self.delegates)
    }

    /// Has one of the caller's delegates make a verbs call on `shared`.
    pub(crate) fn call(
        &self,
        caller: Caller,
        shared: &SharedFile,
        call: &mut Call,
    ) -> Result<(), Failure> {
        let file = &shared.file;
        if let Some(sandbox) = &self.gvisor {
            if matches!(sandbox.config.platform, Platform::Other(_)) && is_needed_to_query(call) {
                call.waive_caller_needs();
                return direct::call(file.as_fd(), call);
            }
            let stub = &sandbox.program_of(caller)?.stub;
            let mut delegate = self.delegates.lease_in_stub(stub)?;
            return delegate.call(&stub.thread, file, call);
        }
        let thread = self.threads.get(caller)?;
        let mut delegate = self.delegates.lease(caller, &thread)?;
        delegate.call(&thread, file, call)
    }

    /// Has one of the caller's delegates map `shared` into the caller's address space. Returns the address.
    pub fn map(
        &self,
        caller: Caller,
        shared: &SharedFile,
        mapping: MmapArgs,
    ) -> Result<u64, Failure> {
        if let Some(sandbox) = &self.gvisor {
            let program = sandbox.program_of(caller)?;
            let mapping = into_placeholder(mapping, program.stub.reserved.start)?;
            shared.add_mapper(Arc::downgrade(&program) as _);
            let mut delegate = self.delegates.lease_in_stub(&program.stub)?;
            return delegate.map(&program.stub.thread, &shared.file, mapping);
        }
        let thread = self.threads.get(caller)?;
        let mut delegate = self.delegates.lease(caller, &thread)?;
        delegate.map(&thread, &shared.file, mapping)
    }

    /// Runs `work` on this thread, inside the caller's network namespace.
    pub(crate) fn in_network_of<T>(
        &self,
        caller: Caller,
        work: impl FnOnce() -> T,
    ) -> Result<T, Failure> {
        let failed = cannot("enter the caller's network namespace");
        if let Some(sandbox) = &self.gvisor {
            return self
                .in_network(&sandbox.config.network, work)
                .map_err(failed);
        }
        let network = self.threads.get(caller)?.file("ns/net").map_err(&failed)?;
        self.in_network(&network, work).map_err(failed)
    }

    /// Runs `work` on this thread, inside the network namespace `network`, and then returns to the worker's.
    pub fn in_network<T>(&self, network: &File, work: impl FnOnce() -> T) -> io::Result<T> {
        if network.metadata()?.ino() == self.own_network.metadata()?.ino() {
            return Ok(work());
        }
        namespace::join(network, NamespaceType::Network)?;
        let result = work();
        // A thread that stayed would serve the next caller from this caller's namespace.
        namespace::join(&self.own_network, NamespaceType::Network)
            .expect("a thread can return to the worker's network namespace");
        Ok(result)
    }
}

/// Whether a program must make this call before it can query a device, and the call names no memory. On a
/// gVisor platform that allows no delegate the worker makes such calls, outside the sandbox's rdma cgroup.
fn is_needed_to_query(call: &Call) -> bool {
    matches!(call.routing().verb, Verb::GetContext | Verb::AllocPd)
        && call.find(Role::Address).is_none()
}

/// Restricts a mapping in a gVisor stub, the host process that runs the program, to free addresses below
/// `application_end`. Our library in the sandbox has had gVisor reserve a placeholder there, which the stub has not
/// mapped.
///
/// Replacing memory could remove a delegate's window, or a pinned page without gVisor's knowledge.
fn into_placeholder(mapping: MmapArgs, application_end: u64) -> Result<MmapArgs, Failure> {
    if mapping.address.saturating_add(mapping.length) > application_end {
        return Err(Failure::invalid(
            "the address is not one of the application's",
        ));
    }
    Ok(MmapArgs {
        flags: mapping.flags & !libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE,
        ..mapping
    })
}

impl ProcessAccess for Processes {
    fn read(&self, caller: Caller, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure> {
        let wanted = parts.iter().map(|(_, bytes)| bytes.len()).sum();
        check_copied(remote_memory::read(caller.tid, parts), wanted)
    }

    fn write(&self, caller: Caller, parts: &[(u64, &[u8])]) -> Result<(), Failure> {
        let wanted = parts.iter().map(|(_, bytes)| bytes.len()).sum();
        check_copied(remote_memory::write(caller.tid, parts), wanted)
    }

    fn descriptor(&self, caller: Caller, number: i32) -> Result<Option<OwnedFd>, Failure> {
        let pidfd = self.threads.get(caller)?.pidfd();
        let pidfd = pidfd.map_err(cannot("open the caller's pidfd"))?;
        match pidfd_getfd(pidfd, number, PidfdGetfdFlags::empty()) {
            Ok(descriptor) => Ok(Some(descriptor)),
            Err(rustix::io::Errno::BADF) => Ok(None),
            Err(error) => Err(cannot("take the caller's descriptor")(error)),
        }
    }

    fn fd_socket(&self, caller: Caller, number: i32) -> Result<OwnedFd, Failure> {
        let process = self.threads.get(caller)?.process.cast_signed();
        // A message from the worker carries the worker's credentials, so it must reach nobody but the caller.
        let is_own_pair = |socket: &OwnedFd| {
            socket_domain(socket) == Ok(AddressFamily::UNIX)
                && socket_peercred(socket).is_ok_and(|peer| peer.pid.as_raw_pid() == process)
        };
        let socket = self.descriptor(caller, number)?.filter(is_own_pair);
        socket.ok_or_else(|| {
            let reason = format!("descriptor {number} is no socket pair of the caller's");
            Failure::refused(Errno::EBADF, reason)
        })
    }

    fn post(&self, fd_socket: BorrowedFd<'_>, descriptor: BorrowedFd<'_>) -> Result<(), Failure> {
        send_descriptors(fd_socket, &[descriptor]).map_err(|error| errno_of(error).into())
    }

    /// Identifies the program by its auxiliary vector, which the kernel writes at `exec` and which holds
    /// randomised addresses.
    fn image(&self, caller: Caller) -> Result<Image, Failure> {
        let vector = self.threads.get(caller)?.read("auxv");
        vector
            .map(Image)
            .map_err(cannot("identify the caller's program"))
    }

    fn adopt(&self, caller: Caller, pid: u64) -> Result<u64, Failure> {
        let thread = self.threads.get(caller)?;
        self.delegates.adopt(caller, &thread, pid)
    }

    fn tell(&self, caller: Caller, line: &str) {
        if let Some(thread) = self.threads.cached(caller)
            && self.last_told.swap(thread.process, Ordering::Relaxed) != thread.process
        {
            let _ = stderr::write(&thread, line);
        }
    }
}

/// Turns a copy of fewer than `wanted` bytes into `EFAULT`.
fn check_copied(result: nix::Result<usize>, wanted: usize) -> Result<(), Failure> {
    match result {
        Ok(count) if count == wanted => Ok(()),
        Ok(_) | Err(nix::Error::EFAULT | nix::Error::EINVAL) => Err(Failure::refused(
            Errno::EFAULT,
            "a pointer in the request is not valid",
        )),
        Err(error) => Err(cannot("reach the caller's memory")(error)),
    }
}
