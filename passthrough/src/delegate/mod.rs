//! A delegate: a task that shares an application's address space, and makes only the system calls that we dictate.
//!
//! The kernel pins the memory of the task that makes a verbs call, and charges that task's cgroup. The sandbox must
//! never hold the real device's open file, so a delegate makes such calls for it. A [`Delegate`] has three parts:
//!
//! - a [`DelegateTask`], which takes the calls: in a sealed loop where the kernel has `mseal`, and otherwise through
//!   the broker, our privileged process, which traces the task;
//! - an [`FdTable`], which tracks the task's private descriptors;
//! - a [`Window`], the memory from which the kernel reads each request, and which the sandbox cannot write.

mod fd_table;
mod file;
mod fitness;
mod guard;
mod ringer;
mod sealed_loop;
mod stub;
mod task;
#[cfg(test)]
mod tests;
mod window;

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use broker::message::Request;
use common::task::Task;
use linux_raw_sys::general::{
    __user_cap_data_struct, __user_cap_header_struct, _LINUX_CAPABILITY_VERSION_3,
};
use proxycore::schema::rules::ACCESS_ON_DEMAND;
use proxycore::schema::{CallerNeeds, Role};
use proxycore::{Call, Caller, Errno, Failure, IoctlFrame, MmapArgs};

use fd_table::FdTable;
pub use file::DelegatedFile;
use fitness::Fitness;
pub use guard::WindowGuard;
use sealed_loop::SealedLoop;
pub use stub::{Stub, unknown_layout};
use task::split_result;
pub use task::{DelegateTask, lost};
pub use window::Window;

use crate::pool::PoolMember;
use crate::sys::memory::SharedWords;
use crate::threads::Thread;

/// The bytes of address space that a [`Window`] takes: one half for inputs, and one for outputs.
const WINDOW_SIZE: u64 = 2 * IoctlFrame::HALF as u64;

/// A delegate that is ready for calls. Dropping it kills the task.
pub struct Delegate {
    task: Arc<DelegateTask>,
    /// The task's pid as the sandbox sees it.
    pub sandbox_pid: u64,
    table: FdTable,
    window: Window,
    guard: WindowGuard,
    /// The file system user and group of the caller that it was made for.
    ids: (u32, u32),
    fitness: Fitness,
    _held: Box<dyn Send>,
}

/// What a new delegate is set up from.
pub struct DelegateOptions<'a> {
    /// The task's pid as the sandbox sees it.
    pub sandbox_pid: u64,
    /// The task's open `maps` file.
    pub maps: File,
    /// The file system user and group of its caller.
    pub ids: (u32, u32),
    /// What keeps the window in place.
    pub guard: WindowGuard,
    /// Under gVisor, the host process that runs the application.
    pub stub: Option<&'a Stub>,
    /// What is to be dropped with the delegate, such as its share of the limit on delegates.
    pub held: Box<dyn Send>,
}

/// What the parser knows of which delegates can make a thread's call.
pub struct CallerIdentity {
    /// The thread's file system user and group.
    pub ids: (u32, u32),
    /// The pids of the delegates that the broker has found unfit for it.
    pub unfit: Vec<u64>,
}

impl Delegate {
    /// Sets up a newly cloned task as a delegate for the process of `caller`.
    ///
    /// `spare` is the window of a dead delegate of that process, if it has one. It is reused if it is still in place,
    /// since a guarded window can never be unmapped. After a failure, `spare` has the window that is left over.
    pub fn new(
        own: &Arc<DelegateTask>,
        caller: &Task,
        options: DelegateOptions<'_>,
        spare: &mut Option<Window>,
    ) -> Result<Delegate, Failure> {
        let (task, mut maps, guard) = (own.remote(Some(caller)), options.maps, options.guard);
        spare.take_if(|window| !window.is_in_place(task, &mut maps, guard));
        let address = match &spare {
            Some(window) => window.address(),
            None => Window::reserve(task, options.stub, guard)?,
        };
        let mut table = FdTable::new(task, Window::boundary_of(address))?;
        let mut window = match spare.take() {
            Some(window) => window,
            None => Window::new(task, &mut maps, &mut table, address, guard)?,
        };
        // An idle delegate must not keep the application's working directory from being unmounted.
        let path = window.write_sealed_end(b"/\0");
        if let Err(failure) = task.syscall(Request::ChangeDirectory { path }) {
            *spare = Some(window);
            return Err(failure);
        }
        if options.stub.is_some() {
            // A stub has the capabilities of gVisor's kernel, which the application was not granted. The header starts
            // with the version. Its pid of 0 means the task itself, and the sets after it are all empty.
            let mut bytes = _LINUX_CAPABILITY_VERSION_3.to_ne_bytes().to_vec();
            bytes.resize(
                size_of::<__user_cap_header_struct>() + size_of::<[__user_cap_data_struct; 2]>(),
                0,
            );
            let header = window.write_sealed_end(&bytes);
            task.require(Request::SetCapabilities { header }, "drop its capabilities")?;
        }
        Ok(Delegate {
            task: Arc::clone(own),
            sandbox_pid: options.sandbox_pid,
            table,
            window,
            guard,
            ids: options.ids,
            fitness: Fitness::default(),
            _held: options.held,
        })
    }

    /// Lets a new delegate run its sealed loop, if it can. Otherwise the broker goes on stepping it through each call.
    pub fn start_loop(&mut self, thread: &Thread) -> Result<(), Failure> {
        if self.guard != WindowGuard::Mseal || thread.has_old_freezer() {
            return Ok(());
        }
        let (words, command) = (Arc::clone(&self.window.commands), self.window.address());
        // The last bytes of the output half. Only a call with hundreds of outputs reaches them, and spoils only its own.
        let scratch = command + WINDOW_SIZE - 256;
        SealedLoop::prepare(&words, scratch);
        let request = Request::StartLoop {
            code: self.window.code,
            command,
            scratch,
        };
        let reply = self.task.remote(Some(&thread.task)).ask(request, None)?;
        self.window.code = reply.values[0];
        if let Some(started) = SealedLoop::new(words, command, reply) {
            self.task.sealed_loop.get_or_init(|| started);
            self.table.add_loop();
        }
        Ok(())
    }

    /// Fails with [`Need::Delegate`](proxycore::Need::Delegate) if the delegate runs its sealed loop and cannot make
    /// a call of `caller` that has these needs. The broker checks any other delegate during the call.
    pub fn require_fit(
        &mut self,
        caller: Caller,
        thread: &Thread,
        needs: CallerNeeds,
    ) -> Result<(), Failure> {
        let Some(sealed_loop) = self.task.sealed_loop.get() else {
            return Ok(());
        };
        sealed_loop.set_polling(caller.is_in_burst);
        self.fitness
            .require(self.task.remote(Some(&thread.task)), caller, thread, needs)
    }

    /// The addresses of the half of the window that the kernel writes to, and that memory.
    pub fn outputs(&self) -> (Range<u64>, Arc<SharedWords<AtomicU32>>) {
        (
            self.window.boundary()..self.window.address() + WINDOW_SIZE,
            Arc::clone(&self.window.shared_outputs),
        )
    }

    /// Makes a verbs call on `file` for `caller`, and stores the outputs in `call` even if it fails.
    pub fn call(
        &mut self,
        caller: &Task,
        file: &DelegatedFile,
        call: &mut Call,
    ) -> Result<(), Failure> {
        let task = self.task.remote(Some(caller));
        let number = self.table.keep(task, file)?;
        let lend = |descriptor| self.table.lend(task, descriptor).map(u32::cast_signed);
        let lent = call
            .descriptors()
            .map(lend)
            .collect::<Result<Vec<_>, _>>()?;

        let mut frame = IoctlFrame::new(call, self.window.boundary(), &lent);
        self.window.write_sealed_end(&frame.sealed);
        self.window.write_outputs(&frame.open);
        let reply = task.ask(
            Request::Verbs {
                task: caller.tid,
                number,
                request: frame.address,
            },
            None,
        );
        if matches!(reply, Err(Failure::Lost(_))) {
            file.note_lost_call(&self.task);
        }
        let [result, memlock, _] = reply?.values;
        let memlock = if task.runs_loop() {
            self.fitness.memlock
        } else {
            memlock
        };
        let result = split_result(result);
        self.window.read_outputs(&mut frame.open);
        frame.unpack(call);

        if call
            .value(Role::RegionAccess)
            .is_some_and(|access| access & ACCESS_ON_DEMAND != 0)
        {
            self.table.mark_paging(file);
        }
        if result.is_ok() && call.makes_descriptor() {
            // The call has taken effect, so it must not be made again by another delegate.
            call.created = Some(self.table.take_new(task).map_err(|_| lost())?);
        }
        // For the same reason, its result must be reported even if the delegate has just been killed.
        let _ = self.table.close_stale(task);
        result
            .map(drop)
            .map_err(|errno| explain_memlock(errno, memlock, caller, call))
    }

    /// Maps `file` into the application's address space, and returns the address.
    pub fn map(
        &mut self,
        caller: &Task,
        file: &DelegatedFile,
        mapping: MmapArgs,
    ) -> Result<u64, Failure> {
        self.guard.check_mapping(&mapping)?;
        file.note_mapping();
        let task = self.task.remote(Some(caller));
        let request = Request::Map {
            task: caller.tid,
            address: mapping.address,
            len: mapping.length,
            protection: mapping.protection.cast_unsigned(),
            flags: mapping.flags.cast_unsigned(),
            number: self.table.keep(task, file)?,
            offset: mapping.offset,
        };
        Ok(task.syscall(request)??)
    }

    /// Unmaps pages from the application's address space.
    pub fn unmap(&mut self, pages: &Range<u64>) -> Result<(), Failure> {
        let request = Request::Unmap {
            address: pages.start,
            len: pages.end - pages.start,
        };
        self.task.remote(None).require(request, "unmap").map(drop)
    }
}

/// Converts the kernel's error. It adds the cause if the call would have pinned more than `limit`, the delegate's
/// `RLIMIT_MEMLOCK`, allows.
fn explain_memlock(errno: Errno, limit: u64, caller: &Task, call: &Call) -> Failure {
    if !matches!(errno, Errno::ENOMEM | Errno::EPERM) || limit == libc::RLIM_INFINITY {
        return errno.into();
    }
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
    if asked == 0 || asked.saturating_add(pinned + rounding) <= limit {
        return errno.into();
    }
    let reason = format!(
        "memlock: asked {asked}, used {pinned}, limit {limit}; raise the locked-memory limit (`ulimit -l`, \
         or the container's), or set pinned_bytes under [limits] in the policy"
    );
    Failure::explained(errno, reason)
}

impl PoolMember for Delegate {
    type Caller = CallerIdentity;
    type Window = Window;

    fn may_serve(&self, caller: &CallerIdentity) -> bool {
        self.ids == caller.ids && !caller.unfit.contains(&self.sandbox_pid)
    }

    fn has_paging_regions(&self) -> bool {
        self.table.has_paging_regions()
    }

    fn has_stale_descriptors(&self) -> bool {
        self.table.has_stale()
    }

    fn close_stale_descriptors(&mut self) -> Result<(), Failure> {
        self.table.close_stale(self.task.remote(None))
    }

    fn is_stalled(&self) -> bool {
        self.task.is_stalled()
    }

    fn has_ended(&self) -> bool {
        self.task.has_ended()
    }

    fn is_dead(&self) -> bool {
        self.task.is_dead()
    }

    fn kill(&self) {
        self.task.kill();
    }

    fn into_window(self) -> Window {
        self.window
    }
}
