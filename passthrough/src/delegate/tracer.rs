//! Clones a delegate, a traced task in an application's address space, and has it make system calls for any thread of
//! the worker, the host process that serves the sandbox.
//!
//! The kernel takes ptrace requests only from the thread that attached, so each delegate has a tracer thread of its
//! own. This file is the side of the other threads: they send it a command, and wait for the result. The tenant, who
//! controls the sandbox, can freeze the task or keep it from its next system call, so each wait is supervised.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, TryRecvError, bounded};
use proxycore::doorbells::RingerStart;
use proxycore::{Charge, Errno, Failure, Need, Refusal};
use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::thread::{CpuSet, gettid, sched_getcpu, sched_setaffinity};

use super::spawner::TracerSpawner;
use super::stub::Stub;
use super::task_handle::{Phase, TaskHandle};
use super::tracee::{NoResult, Tracee, not_a_seed, split_result};
use super::tracer_loop::{TracerCommand, TracerLoop};
use super::zombies::{Zombie, wait4_arguments};
use crate::error::cannot;
use crate::thread::{Thread, pid};

/// How long a task may run without reaching a system call before it is killed.
const RUN_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a killed task is waited for. The tenant can put off a task's death.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// How often a waiting thread checks whether its caller is dying, and whether the task is frozen.
const CHECK_INTERVAL: Duration = Duration::from_millis(25);

/// How many times a thread yields the CPU before it sleeps for a result.
const YIELDS_BEFORE_SLEEP: usize = 128;

/// The task from which a delegate is cloned.
pub enum Origin {
    /// A seed, by the worker's pid for it: a child that our library in the sandbox has cloned and offered.
    Seed(u32),
    /// The thread of a stub, the host process in which gVisor runs the application.
    Stub(Arc<Stub>),
}

/// A delegate's task and its tracer thread. Dropping it kills the task, as [`Tracer::kill`] does.
pub struct Tracer {
    /// The handle through which any thread can examine or kill the task.
    pub(super) handle: Arc<TaskHandle>,
    /// The task's pid as the sandbox sees it.
    pub sandbox_pid: u64,
    /// The id of the application's process.
    process: u32,
    /// The id of the tracer thread.
    thread: Pid,
    /// The CPU to which the tracer thread was last bound.
    cpu: Cell<Option<usize>>,
    commands: Sender<TracerCommand>,
    /// The eventfd that wakes the tracer thread for a command.
    wakeup: Arc<OwnedFd>,
    results: Receiver<i64>,
}

impl Tracer {
    /// Starts a tracer thread, which clones a task from `origin` in the address space of `caller`. The thread holds
    /// `charge`, the task's share of the limit on delegates, until that task has gone, and then runs `on_end`.
    pub fn start(
        spawner: &TracerSpawner,
        caller: &Thread,
        origin: Origin,
        charge: Charge,
        on_end: impl FnOnce() + Send + 'static,
    ) -> Result<Tracer, Failure> {
        let failed = cannot("start a tracer");
        let (source, is_seed) = match &origin {
            Origin::Seed(seed) => (*seed, true),
            Origin::Stub(stub) => (stub.thread.tid, false),
        };
        let source = TaskHandle::new(source).map_err(|_| not_a_seed())?;
        let (tid, process) = (caller.tid, caller.process);
        let process_pidfd = pid(process)
            .and_then(|process| Ok(pidfd_open(process, PidfdFlags::empty())?))
            .map_err(&failed)?;
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC).map_err(|error| failed(error.into()))?;
        let wakeup = Arc::new(wakeup);
        let (commands, command_receiver) = bounded(1);
        let (result_sender, results) = bounded(1);
        let (started_sender, started) = bounded(1);
        let tracer_loop = TracerLoop {
            process,
            process_pidfd,
            wakeup: Arc::clone(&wakeup),
            commands: command_receiver,
            _charge: charge,
            results: result_sender,
        };

        let (seed, reaper) = (Arc::clone(&source), Arc::clone(&spawner.reaper));
        spawner.spawn(move || {
            // `is_awaited` is true for a seed, which the application is about to reap itself.
            let leave_zombie = |handle, is_awaited| {
                reaper.add(Zombie {
                    handle,
                    process,
                    is_awaited,
                })
            };
            let cloned = match &origin {
                // The seed is dropped, which kills and reaps it, before the result is sent.
                Origin::Seed(_) => {
                    Tracee::seize(Arc::clone(&seed), tid).and_then(|mut seed| seed.clone_sibling())
                }
                Origin::Stub(stub) => Tracee::clone_in_stub(stub),
            };
            let outcome =
                (cloned.as_ref()).map(|(task, pid)| (Arc::clone(&task.handle), *pid, gettid()));
            let is_wanted = started_sender.send(outcome.map_err(Failure::clone)).is_ok();
            if seed.is_dead() {
                leave_zombie(seed, true);
            }
            let Ok((task, sandbox_pid)) = cloned else {
                return;
            };
            let handle = Arc::clone(&task.handle);
            match is_wanted {
                true => tracer_loop.run(task),
                false => drop(task),
            }
            match &origin {
                Origin::Seed(_) => leave_zombie(handle, false),
                // Nothing in a stub waits for children, and the stub may go to another program at once.
                Origin::Stub(stub) => {
                    _ = stub.inject(libc::SYS_wait4, wait4_arguments(sandbox_pid))
                }
            }
            drop(tracer_loop);
            on_end();
        });
        let outcome = await_result(&started, &source, Some(caller)).map_err(|why| {
            // The tracer thread is still waiting for the seed to stop.
            if is_seed {
                source.kill();
            }
            start_failure(why)
        });
        let (handle, sandbox_pid, thread) = outcome??;
        Ok(Tracer {
            handle,
            sandbox_pid,
            process,
            thread,
            cpu: Cell::new(None),
            commands,
            wakeup,
            results,
        })
    }

    /// Whether the task can make no more calls. One that the worker has killed may not have died yet.
    pub fn has_ended(&self) -> bool {
        self.handle.is_killed() || self.results.try_recv() == Err(TryRecvError::Disconnected)
    }

    /// Whether the tracer thread is waiting for a frozen task to thaw. It notices nothing else meanwhile.
    pub fn is_stalled(&self) -> bool {
        self.handle.phase() == Phase::Withdrawn
    }

    /// Whether the application's process has exited or executed another program.
    pub fn is_abandoned(&self) -> bool {
        self.handle.is_abandoned_by(self.process)
    }

    /// Kills the task, and waits up to [`KILL_TIMEOUT`] for the tracer thread to reap it.
    pub fn kill(&self) {
        self.handle.kill();
        while self.results.recv_timeout(KILL_TIMEOUT).is_ok() {}
    }

    /// Returns the means to have the task make system calls. If `caller`, the sandbox's thread that waits for
    /// them, is killed during one, so is the task.
    pub(super) fn remote<'a>(&'a self, caller: Option<&'a Thread>) -> RemoteTask<'a> {
        RemoteTask {
            tracer: self,
            caller,
        }
    }

    /// Binds the tracer thread to the current CPU. The scheduler would otherwise pick the application's CPU,
    /// which is idle, and then have to switch from the tracer thread to the delegate there.
    fn bind_to_current_cpu(&self) {
        let cpu = sched_getcpu();
        if self.cpu.replace(Some(cpu)) != Some(cpu) && cpu < CpuSet::MAX_CPU {
            let mut current = CpuSet::new();
            current.set(cpu);
            // The thread outlives its task, so its id cannot have been reused while the task is alive.
            let _ = (self.handle).with_pid(|_| Ok(sched_setaffinity(Some(self.thread), &current)?));
        }
    }

    /// Sends a command to the tracer thread, and waits for the result or negated errno.
    fn execute(&self, command: TracerCommand, caller: Option<&Thread>) -> Result<i64, NoResult> {
        if self.is_stalled() && !self.has_ended() {
            return Err(NoResult::Withdrawn);
        }
        self.bind_to_current_cpu();
        let is_sent = !self.has_ended()
            && self.commands.send(command).is_ok()
            && rustix::io::write(&self.wakeup, &1u64.to_ne_bytes()).is_ok();
        if !is_sent {
            return Err(NoResult::Lost);
        }
        // Most calls take less time than sleeping and waking would. Yielding lets the tracer thread use this CPU.
        for _ in (0..YIELDS_BEFORE_SLEEP).take_while(|_| self.results.is_empty()) {
            std::thread::yield_now();
        }
        await_result(&self.results, &self.handle, caller)
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A delegate's task, as it makes system calls for one caller.
#[derive(Clone, Copy)]
pub struct RemoteTask<'a> {
    tracer: &'a Tracer,
    caller: Option<&'a Thread>,
}

impl<'a> RemoteTask<'a> {
    /// Has the task make a system call. Arguments that are not given are zero.
    ///
    /// The inner result is the kernel's. The outer error is [`Failure::Lost`] if the task has ended, and
    /// [`Need::Later`] if it is frozen and has not begun the call.
    pub fn syscall(self, number: i64, given: &[u64]) -> Result<Result<u64, Errno>, Failure> {
        let mut arguments = [0; 6];
        arguments[..given.len()].copy_from_slice(given);
        self.execute(TracerCommand::Syscall(number, arguments))
    }

    /// Has the task make a system call without which it is of no use, and kills it if the call fails. `action`
    /// completes the message "a delegate cannot".
    pub fn require(self, number: i64, arguments: &[u64], action: &str) -> Result<u64, Failure> {
        self.syscall(number, arguments)?.map_err(|errno| {
            self.kill();
            let reported = match errno {
                Errno::ENOMEM => errno,
                _ => Errno::EIO,
            };
            Failure::refused(reported, format!("a delegate cannot {action}: {errno}"))
        })
    }

    /// Lets the task run the tenant's code, under its seccomp filters. It makes no more calls for the worker.
    pub fn release(self, start: RingerStart) -> Result<(), Failure> {
        self.execute(TracerCommand::Release(start)).map(drop)
    }

    fn execute(self, command: TracerCommand) -> Result<Result<u64, Errno>, Failure> {
        match self.tracer.execute(command, self.caller) {
            Ok(result) => Ok(split_result(result)),
            Err(NoResult::Withdrawn) => Err(Failure::Needs(Need::Later)),
            Err(NoResult::Lost) => Err(Failure::Lost(Refusal {
                errno: Errno::EIO,
                reason: "the delegate was killed, or stopped making system calls".to_owned(),
            })),
        }
    }

    /// Runs `work` with the task's pid, which cannot be reused meanwhile. Fails with `ESRCH` if the task has died.
    pub fn with_pid<T>(self, work: impl FnOnce(u32) -> io::Result<T>) -> io::Result<T> {
        self.tracer.handle.with_pid(work)
    }

    /// A pidfd for the task.
    pub fn pidfd(self) -> BorrowedFd<'a> {
        self.tracer.handle.pidfd.as_fd()
    }

    /// Kills the task, and waits a limited time for it to die.
    pub fn kill(self) {
        self.tracer.kill();
    }

    /// Kills a task whose state the tenant has changed, and returns the refusal that says `what` was changed.
    pub fn kill_as_tampered(self, what: &str) -> Failure {
        self.kill();
        Failure::refused(Errno::EPERM, format!("{what} was tampered with"))
    }
}

/// Has a stub's thread make one system call, from a new tracer thread. Returns the result or negated errno.
pub fn inject_in_stub(
    spawner: &TracerSpawner,
    stub: &Arc<Stub>,
    number: i64,
    arguments: [u64; 6],
) -> Result<i64, Failure> {
    let handle = TaskHandle::new(stub.thread.tid).map_err(cannot("find a stub's thread"))?;
    let ((sender, results), target) = (bounded(1), Arc::clone(stub));
    spawner.spawn(move || drop(sender.send(target.inject(number, arguments))));
    let injected = await_result(&results, &handle, Some(&stub.thread)).map_err(start_failure)?;
    injected.map(|(result, _)| result)
}

/// The failure to report when a new tracer thread sends no result.
fn start_failure(why: NoResult) -> Failure {
    match why {
        NoResult::Withdrawn => Failure::Needs(Need::Later),
        NoResult::Lost => cannot("start a tracer")(io::Error::other(
            "no thread could be made, or the task would not stop",
        )),
    }
}

/// Waits for a tracer thread's result, and supervises its task meanwhile.
///
/// The command is withdrawn if the task sleeps before it reaches a system call, as a frozen task does: the
/// caller cannot freeze until it has a reply. The task is killed if it runs for [`RUN_TIMEOUT`] without reaching
/// one, or if the caller is dying. The system call itself may take any time.
fn await_result<T>(
    results: &Receiver<T>,
    task: &TaskHandle,
    caller: Option<&Thread>,
) -> Result<T, NoResult> {
    // Intervals are added up, and no clock is read, since the worker itself may have been stopped.
    let mut run_time = Duration::ZERO;
    loop {
        match results.recv_timeout(CHECK_INTERVAL) {
            Ok(result) => return Ok(result),
            Err(RecvTimeoutError::Disconnected) => return Err(NoResult::Lost),
            Err(RecvTimeoutError::Timeout) => {}
        }
        match task.phase() {
            Phase::InCall => run_time = Duration::ZERO,
            _ if !task.is_asleep() => run_time += CHECK_INTERVAL,
            _ if task.advance(Phase::Pending, Phase::Withdrawn) => return Err(NoResult::Withdrawn),
            _ => {}
        }
        if run_time > RUN_TIMEOUT || caller.is_some_and(Thread::is_dying) {
            task.kill();
            // The caller cannot be killed while it waits, so it gets a reply even if the task does not die.
            return results.recv_timeout(KILL_TIMEOUT).or(Err(NoResult::Lost));
        }
    }
}
