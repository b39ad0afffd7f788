//! Tests of a delegate's parts, with real ptrace on a forked process. They need no RDMA device and no privilege.

mod fd_table;
mod tracer;
mod window;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use proxycore::policy::Resource;
use proxycore::{Budget, Failure, Need};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use super::fd_table::FdTable;
use super::tracer::RemoteTask;
use super::{Origin, Tracer, TracerSpawner, Window, WindowGuard};
use crate::sys::calls::share_memory;
use crate::sys::ptrace::Ptrace;
use crate::sys::test_process::TestProcess;
use crate::test_support::{budget_of, report_skip, wait_until};
use crate::thread::Thread;

/// The answer to an offer whose seed was found asleep, and so taken to be frozen. That can happen on a busy
/// machine. The seed is then killed, and the tests offer another, as the preload library does.
const TRY_AGAIN: Failure = Failure::Needs(Need::Later);

/// A process that plays the application, with the seed that it offers for a delegate.
struct Application {
    process: TestProcess,
    thread: Thread,
    seed: u32,
    spawner: TracerSpawner,
    budget: Arc<Budget>,
    /// Set by the tracer thread, once the delegate has gone.
    has_run_on_end: Arc<AtomicBool>,
}

impl Application {
    /// Starts an application, or reports a skip and returns `None` if this machine forbids tracing it.
    fn start() -> Option<Application> {
        if let Err(error) = check_machine() {
            report_skip(&format!("a child cannot be traced here: {error}"));
            return None;
        }
        let process = TestProcess::start();
        let thread = Thread::open(process.pid).unwrap();
        let children = || thread.children().unwrap();
        wait_until("the seed exists", || !children().is_empty());
        Some(Application {
            seed: children()[0],
            process,
            thread,
            spawner: TracerSpawner::new().unwrap(),
            budget: budget_of(1),
            has_run_on_end: Arc::default(),
        })
    }

    /// Offers `seed` on behalf of this application.
    fn offer(&self, seed: u32) -> Result<Tracer, Failure> {
        let charge = self.budget.charge(Resource::Delegates, 1).unwrap();
        let flag = Arc::clone(&self.has_run_on_end);
        let on_end = move || flag.store(true, Ordering::SeqCst);
        Tracer::start(
            &self.spawner,
            &self.thread,
            Origin::Seed(seed),
            charge,
            on_end,
        )
    }

    /// Waits until the tracer thread has finished, and checks that it gave the charge back.
    fn wait_for_tracer(&self) {
        wait_until("the tracer ends", || {
            self.has_run_on_end.load(Ordering::SeqCst)
        });
        assert_eq!(self.budget.used(Resource::Delegates), 0);
    }
}

/// Starts an application, and makes a delegate's task from its seed.
fn start_delegate() -> Option<(Application, Tracer)> {
    loop {
        let application = Application::start()?;
        let tracer = application.offer(application.seed);
        if tracer.as_ref().err() != Some(&TRY_AGAIN) {
            return Some((application, tracer.unwrap()));
        }
    }
}

/// Reserves room for a window and makes the task's descriptor table. Also returns the room's address.
fn new_table(task: RemoteTask<'_>) -> (FdTable, u64) {
    let address = Window::reserve(task, None, WindowGuard::None).unwrap();
    (
        FdTable::new(task, Window::boundary_of(address)).unwrap(),
        address,
    )
}

/// Tries what a container's seccomp filter, Yama or the kernel's configuration may rule out.
fn check_machine() -> io::Result<()> {
    std::fs::metadata("/proc/thread-self/children")?;
    let process = TestProcess::start();
    if !share_memory(process.pid, process.pid) {
        return Err(io::Error::other("kcmp fails"));
    }
    match pidfd_getfd(
        Thread::open(process.pid)?.pidfd()?,
        0,
        PidfdGetfdFlags::empty(),
    ) {
        Ok(_) | Err(rustix::io::Errno::BADF) => Ptrace(process.pid).seize().inspect(|()| {
            // This takes the stop, which the wait in `drop` would mistake for the exit.
            Ptrace(process.pid).wait();
        }),
        Err(error) => Err(error.into()),
    }
}
