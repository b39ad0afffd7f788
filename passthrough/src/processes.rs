//! How the parser, the process that serves a sandbox's requests, reaches the sandbox's processes: their memory,
//! descriptors and delegates. It has no privilege, so each of these goes through the broker.
//!
//! A *caller* is the thread that made a request. A *delegate* is a traced task that shares the caller's address
//! space, and makes the system calls for which the kernel consults the calling task.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use abi::cast::low_u16;
use broker::Error;
use broker::message::{MAX_PAYLOAD, Request};
use common::packet;
use common::task::Task;
use parking_lot::Mutex;
use proxycore::schema::{CallerNeeds, Role, Verb};
use proxycore::{
    Budget, Call, Caller, Errno, Failure, Image, MmapArgs, ProcessAccess, Programs, SharedMemory,
};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::net::sockopt::socket_domain;
use rustix::net::{AddressFamily, SendFlags};

use crate::channel::{Broker, descriptor_of};
use crate::delegate::WindowGuard;
use crate::delegates::Delegates;
use crate::direct;
use crate::error::{cannot, errno_of, to_io};
use crate::gvisor::{GvisorConfig, GvisorPrograms, GvisorSandbox, Platform};
use crate::ledger::{Entry, Ledger};
use crate::lingering::LingeringFiles;
use crate::shared_file::SharedFile;
use crate::sys::memory::SharedWords;
use crate::threads::{Threads, id_of};
use crate::watcher::EventWatcher;

/// What [`Processes`] is made from.
pub struct ProcessesConfig<'a> {
    /// The socket whose other end the broker was started with.
    pub broker: OwnedFd,
    /// A procfs of the pid namespace in which callers are identified.
    pub proc: OwnedFd,
    /// The file of the ledger, which [`create_ledger`](crate::create_ledger) made.
    pub ledger: &'a File,
    /// What keeps the memory from which the kernel reads a delegate's calls in place.
    pub guard: WindowGuard,
    /// Present if the sandbox is gVisor's.
    pub gvisor: Option<GvisorConfig>,
}

/// The processes of one sandbox, as its parser reaches them. A parser has one of these.
pub struct Processes {
    pub(crate) broker: Arc<Broker>,
    pub(crate) threads: Arc<Threads>,
    pub(crate) delegates: Arc<Delegates>,
    /// The [id](Processes::network_id) of this process's network namespace.
    pub own_network: u64,
    /// The watcher of the host's event files. The parser must call [`EventWatcher::start`] on it.
    pub watcher: Arc<EventWatcher>,
    /// Present if the sandbox is gVisor's.
    gvisor: Option<Arc<GvisorSandbox>>,
    pub(crate) lingering: Arc<LingeringFiles>,
    pub(crate) ledger: Arc<Ledger>,
    /// The entries of the ledger that earlier parsers have left, until their devices take them.
    pub(crate) left_entries: Mutex<Vec<Entry>>,
    /// The thread that was last told that it has no preload. It gets no second line in a row.
    last_told: AtomicU32,
}

impl Processes {
    /// Sets up access to a sandbox whose delegates count against the limit in `budget`.
    pub fn new(budget: &Arc<Budget>, config: ProcessesConfig<'_>) -> io::Result<Arc<Processes>> {
        let (broker, threads) = (
            Arc::new(Broker::new(config.broker)),
            Threads::new(config.proc),
        );
        let (watcher, is_gvisor) = (EventWatcher::new()?, config.gvisor.is_some());
        let delegates =
            Delegates::new(budget, &broker, &threads, &watcher, config.guard, is_gvisor);
        let lingering = Arc::<LingeringFiles>::default();
        let files = Arc::downgrade(&lingering);
        budget.reclaim_with(move || _ = files.upgrade().map(|files| files.reclaim()));
        let (ledger, left_entries) = Ledger::open(config.ledger)?;
        let mut processes = Processes {
            gvisor: (config.gvisor).map(|gvisor| GvisorSandbox::new(gvisor, &delegates, &threads)),
            broker,
            threads,
            delegates,
            own_network: 0,
            watcher,
            lingering,
            ledger,
            left_entries: Mutex::new(left_entries),
            last_told: AtomicU32::new(0),
        };
        processes.own_network = processes.network_id("self")?;
        Ok(Arc::new(processes))
    }

    /// Access to the programs inside the sandbox, if the sandbox is gVisor's.
    pub fn programs(&self) -> Option<Arc<dyn Programs>> {
        Some(Arc::new(GvisorPrograms(self.gvisor.clone()?)))
    }

    /// Opens the directory in `/proc` of the thread `tid`.
    pub fn thread(&self, tid: u32) -> io::Result<Task> {
        self.threads.open(tid)
    }

    /// Returns what the broker's check says of the caller's container.
    pub fn check_container(&self, caller: Caller) -> Result<Vec<u8>, Failure> {
        let checked = self.broker.ask(Request::CheckContainer {
            task: id_of(caller)?,
        });
        Ok(checked
            .map_err(cannot("check the caller's container"))?
            .bytes)
    }

    /// Removes the node of the broker's device `index` from the sandbox.
    pub fn remove_node(&self, index: u16) -> io::Result<()> {
        self.broker
            .ask(Request::RemoveNode { device: index })
            .map(drop)
            .map_err(to_io)
    }

    /// Returns the number of the character device that a caller's descriptor has open, or 0 for another kind of file.
    pub fn device_behind(&self, caller: Caller, descriptor: i32) -> Result<u64, Errno> {
        let request = Request::DeviceOfDescriptor {
            task: caller.tid,
            number: descriptor.cast_unsigned(),
        };
        Ok(self.broker.ask(request).map_err(to_io)?.values[0])
    }

    /// The thread whose network namespace counts as the caller's, or 0 for the one that the broker was given. Under
    /// gVisor, a caller's namespace on the host says nothing about the sandbox.
    pub(crate) fn network_task(&self, caller: Caller) -> Result<u32, Failure> {
        if self.gvisor.is_some() {
            Ok(0)
        } else {
            id_of(caller)
        }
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
            return self
                .delegates
                .in_stub(stub, |delegate| delegate.call(&stub.thread, file, call));
        }
        let thread = self.threads.of(caller)?;
        self.delegates
            .for_caller(caller, &thread, call.caller_needs(), |delegate| {
                delegate.call(&thread.task, file, call)
            })
    }

    /// Has one of the caller's delegates map `shared` into the caller's address space. Returns the address.
    pub(crate) fn map(
        &self,
        caller: Caller,
        shared: &SharedFile,
        mapping: MmapArgs,
    ) -> Result<u64, Failure> {
        let file = &shared.file;
        if let Some(sandbox) = &self.gvisor {
            let program = sandbox.program_of(caller)?;
            let stub = &program.stub;
            let mapping = into_placeholder(mapping, stub.reserved.start)?;
            shared.add_mapper(Arc::downgrade(&program) as _);
            return self
                .delegates
                .in_stub(stub, |delegate| delegate.map(&stub.thread, file, mapping));
        }
        let thread = self.threads.of(caller)?;
        let map = |needs| {
            (self.delegates).for_caller(caller, &thread, needs, |it| {
                it.map(&thread.task, file, mapping)
            })
        };
        // A locked mapping counts against `RLIMIT_MEMLOCK`, and one at a very low address takes a capability.
        if mapping.flags & (libc::MAP_LOCKED | libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE) != 0 {
            return map(CallerNeeds::PINNING);
        }
        match map(CallerNeeds::MEMORY) {
            // After `mlockall` every mapping is locked.
            Err(Failure::Kernel(Errno::EAGAIN)) => map(CallerNeeds::PINNING),
            result => result,
        }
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
        let task = id_of(caller)?;
        for (start, buffer) in parts {
            for (address, piece) in pieces_from(*start).zip(buffer.chunks_mut(MAX_PAYLOAD)) {
                let len = low_u16(piece.len() as u64);
                let read = self.broker.ask(Request::ReadMemory { task, address, len });
                piece.copy_from_slice(&read.map_err(copy_failure)?.bytes);
            }
        }
        Ok(())
    }

    fn write(&self, caller: Caller, parts: &[(u64, &[u8])]) -> Result<(), Failure> {
        let task = id_of(caller)?;
        for (start, bytes) in parts {
            for (address, piece) in pieces_from(*start).zip(bytes.chunks(MAX_PAYLOAD)) {
                let written =
                    self.broker
                        .ask_with(Request::WriteMemory { task, address }, piece, None);
                written.map_err(copy_failure)?;
            }
        }
        Ok(())
    }

    fn descriptor(&self, caller: Caller, number: i32) -> Result<Option<OwnedFd>, Failure> {
        let request = Request::CopyDescriptor {
            task: id_of(caller)?,
            number: number.cast_unsigned(),
        };
        match self.broker.ask(request).and_then(descriptor_of) {
            Ok(descriptor) => Ok(Some(descriptor)),
            Err(Error::Kernel(libc::EBADF)) => Ok(None),
            Err(error) => Err(cannot("take the caller's descriptor")(error)),
        }
    }

    fn fd_socket(&self, caller: Caller, number: i32) -> Result<OwnedFd, Failure> {
        let process = self.threads.of(caller)?.task.process;
        // A message from the parser carries its credentials, so it must reach nobody but the caller.
        let is_own_pair = |socket: &OwnedFd| {
            socket_domain(socket) == Ok(AddressFamily::UNIX)
                && packet::peer(socket) == Some(process)
        };
        let socket = self.descriptor(caller, number)?.filter(is_own_pair);
        socket.ok_or_else(|| {
            let reason = format!("descriptor {number} is no socket pair of the caller's");
            Failure::refused(Errno::EBADF, reason)
        })
    }

    fn post(&self, fd_socket: BorrowedFd<'_>, descriptor: BorrowedFd<'_>) -> Result<(), Failure> {
        packet::send(fd_socket, &[], &[descriptor], SendFlags::DONTWAIT)
            .map_err(|error| errno_of(error).into())
    }

    fn share(&self, fd_socket: BorrowedFd<'_>, size: usize) -> Result<SharedMemory, Failure> {
        let create = || {
            let memfd = memfd_create(
                "rdmaproxy-mailbox",
                MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
            )?;
            ftruncate(&memfd, size as u64)?;
            fcntl_add_seals(
                &memfd,
                SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL,
            )?;
            io::Result::Ok((
                SharedWords::map(memfd.as_fd(), size / size_of::<AtomicU32>())?,
                memfd,
            ))
        };
        let (words, memfd) = create().map_err(cannot("create a mailbox"))?;
        self.post(fd_socket, memfd.as_fd())?;
        Ok(Box::new(words))
    }

    /// Identifies the program by its auxiliary vector, which the kernel writes at `exec` and which holds
    /// randomised addresses.
    fn image(&self, caller: Caller) -> Result<Image, Failure> {
        let thread = self.threads.of(caller)?;
        let mut known = thread.image.lock();
        if let Some((_, image)) = known
            .as_ref()
            .filter(|(nonce, _)| Some(*nonce) == caller.nonce)
        {
            return Ok(image.clone());
        }
        let vector = self.broker.ask(Request::ReadAuxv { task: caller.tid });
        let image = Image(
            vector
                .map_err(cannot("identify the caller's program"))?
                .bytes,
        );
        *known = caller.nonce.map(|nonce| (nonce, image.clone()));
        Ok(image)
    }

    fn adopt(&self, caller: Caller, pid: u64) -> Result<u64, Failure> {
        self.delegates
            .adopt(caller, &*self.threads.of(caller)?, pid)
    }

    fn tell_no_preload(&self, caller: Caller) {
        if self.last_told.swap(caller.tid, Ordering::Relaxed) != caller.tid {
            let _ = self.broker.ask(Request::TellNoPreload { task: caller.tid });
        }
    }
}

/// The addresses of the pieces in which the broker copies a buffer that starts at `start`.
fn pieces_from(start: u64) -> impl Iterator<Item = u64> {
    (0..)
        .step_by(MAX_PAYLOAD)
        .map(move |offset| start.wrapping_add(offset))
}

/// Converts the failure of a copy from or to a caller's memory.
fn copy_failure(error: Error) -> Failure {
    match error {
        Error::Kernel(libc::EFAULT | libc::EINVAL) => {
            Failure::refused(Errno::EFAULT, "a pointer in the request is not valid")
        }
        other => cannot("reach the caller's memory")(other),
    }
}
