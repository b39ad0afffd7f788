//! A delegate: a task that shares an application's address space, and makes only the system calls that the worker, the
//! host process that serves the sandbox, dictates.
//!
//! The kernel pins the memory of the task that makes a verbs call, and charges that task's cgroup. The sandbox must
//! never hold the real device's open file, so a delegate makes such calls for it. A [`Delegate`] has three parts:
//!
//! - a [`Tracer`], which replaces each system call that the task enters, by ptrace;
//! - an [`FdTable`], which tracks the task's private descriptors;
//! - a [`Window`], the memory from which the kernel reads each request, and which the sandbox cannot write.

mod fd_table;
mod file;
mod guard;
mod inject;
mod ringer;
mod spawner;
mod stub;
mod task_handle;
#[cfg(test)]
mod tests;
mod tracee;
mod tracer;
mod tracer_loop;
mod window;
mod zombies;

use std::ops::Range;
use std::sync::Arc;

use abi::verbs::RDMA_VERBS_IOCTL;
use linux_raw_sys::general::{
    __user_cap_data_struct, __user_cap_header_struct, _LINUX_CAPABILITY_VERSION_3,
};
use proxycore::schema::Role;
use proxycore::schema::rules::ACCESS_ON_DEMAND;
use proxycore::{Call, Caller, Errno, Failure, IoctlFrame, MmapArgs};
use rustix::process::{Resource, Rlimit, prlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use fd_table::FdTable;
pub use fd_table::send_descriptors;
pub use file::DelegatedFile;
pub use guard::WindowGuard;
pub use spawner::TracerSpawner;
pub use stub::{Stub, unknown_layout};
pub use tracee::{clone_failed, not_a_seed};
use tracer::RemoteTask;
pub use tracer::{Origin, Tracer, inject_in_stub};
pub use window::Window;

use crate::error::cannot;
use crate::pool::PoolMember;
use crate::sys::calls::{memlock_limit, share_memory};
use crate::sys::word;
use crate::thread::{TaskCredentials, Thread, pid};

/// The bytes of address space that a [`Window`] takes: one half for inputs, and one for outputs.
const WINDOW_SIZE: u64 = 2 * IoctlFrame::HALF as u64;

/// A delegate that is ready for calls. Dropping it kills the task.
pub struct Delegate {
    tracer: Tracer,
    table: FdTable,
    window: Window,
    guard: WindowGuard,
    /// The user and group of the caller that it was made for, and its own credentials at that time. A delegate in a
    /// stub, the host process of a gVisor program, has none, since a stub's never change.
    credentials: Option<((u32, u32), TaskCredentials)>,
    /// The task's `RLIMIT_MEMLOCK`, once it has been set.
    memlock: Option<u64>,
    /// The task's CPU affinity, once it has been set.
    cpus: Option<CpuSet>,
    /// The `RLIMIT_MEMLOCK` to use in place of the caller's.
    memlock_override: Option<u64>,
}

/// How a new delegate is set up.
pub struct DelegateOptions {
    /// What keeps the window in place.
    pub guard: WindowGuard,
    /// The policy's limit on pinned memory, which replaces the caller's `RLIMIT_MEMLOCK`.
    pub pinned_bytes: Option<u64>,
    /// Under gVisor, the host process that runs the application.
    pub stub: Option<Arc<Stub>>,
}

/// What a delegate must have in common with a calling thread to make calls for it.
pub struct CallerIdentity {
    /// The thread, whose address space the delegate must share.
    pub tid: u32,
    /// The thread's file system user and group.
    pub ids: (u32, u32),
    /// The thread's other credentials. They are not read under gVisor.
    pub credentials: Option<TaskCredentials>,
}

impl Delegate {
    /// Sets up a newly cloned task as a delegate for the process of `thread`, which made the request `caller`.
    ///
    /// `spare` is the window of a dead delegate of that process, if it has one. It is reused if it is still in place,
    /// since a guarded window can never be unmapped. After a failure, `spare` has the window that is left over.
    pub fn new(
        caller: Caller,
        thread: &Thread,
        tracer: Tracer,
        options: DelegateOptions,
        spare: &mut Option<Window>,
    ) -> Result<Delegate, Failure> {
        let task = tracer.remote(Some(thread));
        let own = task.with_pid(Thread::open);
        let own = own.map_err(cannot("find a delegate in /proc"))?;
        // The application's limit may be low, and the delegate's descriptors are not the application's.
        set_limit(task, Resource::Nofile, fd_table::NOFILE_LIMIT)?;
        // The first descriptor, the last, and no flags.
        let all = [0, u32::MAX.into(), 0];
        task.require(libc::SYS_close_range, &all, "close its descriptors")?;
        // A process group of its own hides it from job control. `setsid` would too, but the kernel's autogroups would
        // then schedule it apart from the application.
        task.require(libc::SYS_setpgid, &[], "leave the process group")?;
        spare.take_if(|window| !window.is_in_place(task, &own, options.guard));
        let address = match &spare {
            Some(window) => window.address(),
            None => Window::reserve(task, options.stub.as_deref(), options.guard)?,
        };
        let mut table = FdTable::new(task, Window::boundary_of(address))?;
        let mut window = match spare.take() {
            Some(window) => window,
            None => Window::new(task, &own, &mut table, address, options.guard)?,
        };
        // An idle delegate must not keep the application's working directory from being unmounted.
        let root = window.write_sealed_end(b"/\0");
        if let Err(failure) = task.syscall(libc::SYS_chdir, &[root]) {
            *spare = Some(window);
            return Err(failure);
        }
        let credentials = options.stub.is_none().then(|| own.credentials());
        let credentials = credentials
            .transpose()
            .map_err(cannot("read a delegate's credentials"))?;
        let stub_memlock = options.stub.as_ref().map(|stub| stub.memlock);
        let mut delegate = Delegate {
            tracer,
            table,
            window,
            guard: options.guard,
            credentials: credentials.map(|own| ((caller.uid, caller.gid), own)),
            memlock: None,
            cpus: None,
            memlock_override: options.pinned_bytes.or(stub_memlock),
        };
        if options.stub.is_some() {
            delegate.drop_capabilities(thread)?;
        }
        Ok(delegate)
    }

    /// Drops every capability. A stub has those of gVisor's kernel, which the application was not granted.
    fn drop_capabilities(&mut self, thread: &Thread) -> Result<(), Failure> {
        const HEADER: usize = size_of::<__user_cap_header_struct>();
        // The header starts with the version. Its pid of 0 means the task itself, and the sets are all empty.
        let mut bytes = _LINUX_CAPABILITY_VERSION_3.to_ne_bytes().to_vec();
        bytes.resize(HEADER + size_of::<[__user_cap_data_struct; 2]>(), 0);
        let header = self.window.write_sealed_end(&bytes);
        let arguments = [header, header + HEADER as u64];
        let task = self.tracer.remote(Some(thread));
        task.require(libc::SYS_capset, &arguments, "drop its capabilities")?;
        Ok(())
    }

    /// The delegate's pid as the sandbox sees it.
    pub fn sandbox_pid(&self) -> u64 {
        self.tracer.sandbox_pid
    }

    /// The addresses of the half of the window that the kernel writes to.
    pub fn output_pages(&self) -> Range<u64> {
        self.window.boundary()..self.window.address() + WINDOW_SIZE
    }

    /// Makes a verbs call on `file` for `caller`, and stores the outputs in `call` even if it fails.
    pub fn call(
        &mut self,
        caller: &Thread,
        file: &DelegatedFile,
        call: &mut Call,
    ) -> Result<(), Failure> {
        self.copy_memlock_and_affinity(caller)?;
        let task = self.tracer.remote(Some(caller));
        let number = self.table.keep(task, file)?;
        let access = call.value(Role::RegionAccess);
        if access.is_some_and(|access| access & ACCESS_ON_DEMAND != 0) {
            self.table.mark_paging(file);
        }
        let descriptors: Vec<_> = call.descriptors().collect();
        let lent = self.table.lend(task, &descriptors)?;

        let mut frame = IoctlFrame::new(call, self.window.boundary(), &lent);
        self.window.write_sealed_end(&frame.sealed);
        self.window.write_outputs(&frame.open);
        let arguments = [word(number), RDMA_VERBS_IOCTL.into(), frame.address];
        let result = task.syscall(libc::SYS_ioctl, &arguments);
        if matches!(result, Err(Failure::Lost(_))) {
            file.note_lost_call(&self.tracer.handle);
        }
        let result = result?;
        self.window.read_outputs(&mut frame.open);
        frame.unpack(call);

        if result.is_ok() && call.makes_descriptor() {
            call.created = Some(self.table.take_new(task)?);
        }
        // The call has taken effect, so its result must be reported even if the delegate has just been killed.
        let _ = self.table.close_stale(task);
        result
            .map(drop)
            .map_err(|errno| self.explain_memlock(errno, caller, call))
    }

    /// Converts the kernel's error. It adds the cause if the call would have pinned more than the memlock limit
    /// allows.
    fn explain_memlock(&self, errno: Errno, caller: &Thread, call: &Call) -> Failure {
        let (Errno::ENOMEM | Errno::EPERM, Some(limit)) = (errno, self.memlock) else {
            return errno.into();
        };
        // A region that is named by a descriptor is a dma-buf, which does not count against the limit.
        let region = call
            .value(Role::RegionLength)
            .filter(|_| call.find(Role::Descriptor).is_none());
        let queues = call.queue_buffers().into_iter().map(|(_, length)| length);
        let asked = queues.chain(region).fold(0, u64::saturating_add);
        let pinned_kib = (caller.status("VmPin").ok())
            .and_then(|text| text.strip_suffix(" kB")?.parse::<u64>().ok());
        let pinned = pinned_kib.unwrap_or(0) * 1024;
        // The kernel counts whole pages, which can add one at each end.
        let rounding = 2 * rustix::param::page_size() as u64;
        if asked == 0
            || asked.saturating_add(pinned + rounding) <= limit
            || limit == libc::RLIM_INFINITY
        {
            return errno.into();
        }
        let reason = format!(
            "memlock: asked {asked}, used {pinned}, limit {limit}; raise the locked-memory limit (`ulimit -l`, \
             or the container's), or set pinned_bytes under [limits] in the policy"
        );
        Failure::explained(errno, reason)
    }

    /// Maps `file` into the application's address space, and returns the address.
    pub fn map(
        &mut self,
        caller: &Thread,
        file: &DelegatedFile,
        mapping: MmapArgs,
    ) -> Result<u64, Failure> {
        self.guard.check_mapping(&mapping)?;
        self.copy_memlock_and_affinity(caller)?;
        let task = self.tracer.remote(Some(caller));
        let number = self.table.keep(task, file)?;
        let arguments = [
            mapping.address,
            mapping.length,
            word(mapping.protection),
            word(mapping.flags),
            word(number),
            mapping.offset,
        ];
        Ok(task.syscall(libc::SYS_mmap, &arguments)??)
    }

    /// Unmaps pages from the application's address space.
    pub fn unmap(&mut self, pages: &Range<u64>) -> Result<(), Failure> {
        let arguments = [pages.start, pages.end - pages.start];
        let task = self.tracer.remote(None);
        task.require(libc::SYS_munmap, &arguments, "unmap")
            .map(drop)
    }

    /// Copies the caller's `RLIMIT_MEMLOCK` and CPU affinity. Unlike its credentials, these can be changed in a
    /// running delegate.
    fn copy_memlock_and_affinity(&mut self, caller: &Thread) -> Result<(), Failure> {
        let task = self.tracer.remote(None);
        let memlock = match self.memlock_override {
            Some(memlock) => memlock,
            None => memlock_limit(caller.tid).map_err(cannot("read the caller's limits"))?,
        };
        if self.memlock != Some(memlock) {
            set_limit(task, Resource::Memlock, memlock)?;
            self.memlock = Some(memlock);
        }
        // Affinity only decides the NUMA node of the pages that a registration faults in, so a failure to copy
        // it is ignored.
        let cpus = pid(caller.tid)
            .ok()
            .and_then(|tid| sched_getaffinity(Some(tid)).ok());
        if let Some(set) = cpus.filter(|_| cpus != self.cpus) {
            let _ = task.with_pid(|own| Ok(sched_setaffinity(Some(pid(own)?), &set)?));
            self.cpus = cpus;
        }
        Ok(())
    }
}

impl PoolMember for Delegate {
    type Caller = CallerIdentity;
    type Window = Window;

    fn has_credentials_of(&self, caller: &CallerIdentity) -> bool {
        (self.credentials.as_ref())
            .is_none_or(|(ids, own)| *ids == caller.ids && Some(own) == caller.credentials.as_ref())
    }

    /// A killed task has no memory, so this notices its death even before its tracer does.
    fn shares_memory_with(&self, caller: &CallerIdentity) -> bool {
        let handle = &self.tracer.handle;
        let shares = handle.with_pid(|own| Ok(share_memory(caller.tid, own)));
        !self.tracer.has_ended() && shares.unwrap_or(false)
    }

    fn has_paging_regions(&self) -> bool {
        self.table.has_paging_regions()
    }

    fn has_stale_descriptors(&self) -> bool {
        self.table.has_stale()
    }

    fn close_stale_descriptors(&mut self) -> Result<(), Failure> {
        self.table.close_stale(self.tracer.remote(None))
    }

    fn is_stalled(&self) -> bool {
        self.tracer.is_stalled()
    }

    fn is_abandoned(&self) -> bool {
        self.tracer.is_abandoned()
    }

    fn has_ended(&self) -> bool {
        self.tracer.has_ended()
    }

    fn is_dead(&self) -> bool {
        self.tracer.handle.is_dead()
    }

    fn kill(&self) {
        self.tracer.kill();
    }

    fn into_window(self) -> Window {
        self.window
    }
}

/// Sets both the soft and the hard limit of a delegate.
fn set_limit(task: RemoteTask<'_>, resource: Resource, value: u64) -> Result<(), Failure> {
    let value = Some(value).filter(|value| *value != libc::RLIM_INFINITY);
    let limit = Rlimit {
        current: value,
        maximum: value,
    };
    task.with_pid(|own| Ok(prlimit(Some(pid(own)?), resource, limit)?))
        .map(drop)
        .map_err(cannot(
            "set a delegate's limits (it needs CAP_SYS_RESOURCE)",
        ))
}
