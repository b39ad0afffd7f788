//! Drives a traced task from one system call to the next. All of it runs on the task's tracer thread.
//!
//! Between two system calls the task runs code that the tenant can rewrite. That gains nothing: every
//! entry stops, and is overwritten.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use proxycore::doorbells::Start;
use proxycore::{Errno, Failure};
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::Stub;
use crate::sys::calls::share_memory;
use crate::sys::ptrace::{Edge, Stop, Task};
use crate::thread::pid;

/// A task that keeps faulting, or is flooded with signals, is given up after this many stops in one call.
const MAX_STRAY_STOPS: usize = 256;

/// `ERESTARTSYS` to `ERESTART_RESTARTBLOCK`: a stop signal, which cannot be blocked, cut the call short.
pub const RESTARTS: std::ops::RangeInclusive<i64> = -516..=-512;

/// What other threads may know of a task, and do to it.
#[derive(Debug)]
pub struct Leash {
    pub pid: u32,
    pub pidfd: OwnedFd,
    /// A dictated call may take long. Getting to one may not.
    pub is_in_call: AtomicBool,
    /// By us. It may take long to die, and is of no more use meanwhile.
    pub is_killed: AtomicBool,
}

impl Leash {
    pub fn new(number: u32) -> io::Result<Arc<Leash>> {
        let pidfd = pidfd_open(pid(number)?, PidfdFlags::empty())?;
        Ok(Arc::new(Leash {
            pid: number,
            pidfd,
            is_in_call: AtomicBool::new(false),
            is_killed: AtomicBool::new(false),
        }))
    }

    pub fn kill(&self) {
        self.is_killed.store(true, Ordering::Relaxed);
        // It fails only if the task is already gone.
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }
}

/// A task that we trace. Dropping it kills and reaps it: an unreaped one would keep its container from exiting.
pub struct Tracee {
    pub leash: Arc<Leash>,
    is_running: bool,
    is_released: bool,
    is_reaped: bool,
    child: Option<Task>,
    /// In a stub, the system call instruction to go back to. The preload's task has a loop of its own.
    instruction: Option<u64>,
}

impl Tracee {
    fn new(leash: Arc<Leash>, instruction: Option<u64>) -> Tracee {
        Tracee {
            leash,
            is_running: true,
            is_released: false,
            is_reaped: false,
            child: None,
            instruction,
        }
    }

    /// Has a stub's thread clone a task, and returns that with its pid as the stub sees it.
    pub fn clone_in(stub: &Stub) -> Result<(Tracee, u64), Failure> {
        // No exit signal: the stub's own threads have SIGKILL, which `CLONE_PARENT` would hand on.
        let (result, child) =
            stub.inject(libc::SYS_clone, [libc::CLONE_VM as u64, 0, 0, 0, 0, 0])?;
        Tracee::cloned(Some(result), child, Some(stub.instruction))
    }

    /// Takes over the task that the preload made.
    pub fn seize(seed: Arc<Leash>, caller: u32) -> Result<Tracee, Failure> {
        let task = Task(seed.pid);
        task.seize().map_err(|error| {
            let reason = format!("cannot trace a delegate ({error}); the worker needs CAP_SYS_PTRACE, and Yama below 3");
            Failure::refused(Errno::EPERM, reason)
        })?;
        if task.wait() == Stop::Ended {
            return Err(Failure::refused(
                Errno::ESRCH,
                "the task offered as a delegate has ended",
            ));
        }
        // Only now, stopped, can it neither exec nor be replaced. It loses its filters after this check.
        if !share_memory(caller, seed.pid) {
            let _ = task.detach();
            return Err(not_a_seed());
        }
        let mut tracee = Tracee::new(seed, None);
        tracee.is_running = false;
        task.take_over().map_err(|error| {
            let reason = format!(
                "cannot suspend a delegate's seccomp filter ({error}); the worker needs CAP_SYS_ADMIN, \
                 no seccomp filter of its own, and a kernel with CONFIG_CHECKPOINT_RESTORE"
            );
            Failure::refused(Errno::EPERM, reason)
        })?;
        Ok(tracee)
    }

    /// Has it clone a sibling, and returns that with its pid as the sandbox sees it. The sibling has a
    /// descriptor table of its own and none of the state that the tenant gave this task.
    pub fn clone_fresh(&mut self) -> Result<(Tracee, u64), Failure> {
        let result = self.syscall(
            libc::SYS_clone,
            [(libc::CLONE_VM | libc::CLONE_PARENT) as u64, 0, 0, 0, 0, 0],
        );
        Tracee::cloned(result, self.child.take(), None)
    }

    fn cloned(
        result: Option<i64>,
        child: Option<Task>,
        instruction: Option<u64>,
    ) -> Result<(Tracee, u64), Failure> {
        // It is traced from birth, so its number stays its own until we reap it.
        let leash = child.and_then(|child| Leash::new(child.0).ok());
        let fresh = leash.map(|leash| Tracee::new(leash, instruction));
        match (fresh, result) {
            (Some(fresh), Some(pid)) if pid > 0 => Ok((fresh, pid as u64)),
            (_, Some(negated @ -4095..=-1)) => {
                let errno = Errno(-negated as i32);
                Err(Failure::refused(
                    errno,
                    format!(
                        "cannot clone a delegate ({errno}); raise the sandbox's limit on tasks"
                    ),
                ))
            }
            _ => Err(Failure::refused(
                Errno::EIO,
                "the task offered as a delegate ended, or made no system call",
            )),
        }
    }

    /// The result or the negated errno; `None` if the task ended or misbehaved.
    pub fn syscall(&mut self, number: i64, arguments: [u64; 6]) -> Option<i64> {
        let (task, mut stops) = (Task(self.leash.pid), 0);
        let mut is_ours = false;
        loop {
            match self.next_edge(&mut stops)? {
                Edge::Entry { is_native: false } => return None,
                Edge::Entry { is_native: true } => {
                    task.overwrite(number, arguments).ok()?;
                    is_ours = true;
                    self.leash.is_in_call.store(true, Ordering::Relaxed);
                }
                Edge::Exit { result } => {
                    self.leash.is_in_call.store(false, Ordering::Relaxed);
                    self.go_back()?;
                    if std::mem::take(&mut is_ours) && !RESTARTS.contains(&result) {
                        return Some(result);
                    }
                }
            }
        }
    }

    /// Lets it run the tenant's code from now on, under its seccomp filters.
    pub fn release(&mut self, start: Start) -> Option<()> {
        let mut stops = 0;
        // It is past the exit of our last call, so anything else would be a call that we did not dictate.
        if self.next_edge(&mut stops)? != (Edge::Entry { is_native: true }) {
            return None;
        }
        Task(self.leash.pid)
            .release(start.entry, start.stack, start.state)
            .ok()?;
        self.is_released = true;
        Some(())
    }

    /// Undoes a signal's stopping of a released task. False if it has ended.
    pub fn keep_going(&mut self) -> bool {
        let task = Task(self.leash.pid);
        for _ in 0..MAX_STRAY_STOPS {
            match self.is_released.then(|| task.glance()).flatten() {
                None => return true,
                Some(Stop::Ended) => {
                    self.is_reaped = true;
                    return false;
                }
                Some(_) => drop(task.run_on()),
            }
        }
        false
    }

    fn next_edge(&mut self, stops: &mut usize) -> Option<Edge> {
        let task = Task(self.leash.pid);
        while *stops < MAX_STRAY_STOPS && !self.is_released {
            *stops += 1;
            self.resume();
            self.is_running = false;
            match task.wait() {
                Stop::Ended => {
                    self.is_reaped = true;
                    return None;
                }
                Stop::Cloned => self.child = Some(task.new_child().ok()?),
                Stop::Signal(_) | Stop::Other => self.go_back()?,
                Stop::Syscall => return task.edge().ok(),
            }
        }
        None
    }

    /// Keeps a task in a stub from running on into the stub's own code.
    fn go_back(&self) -> Option<()> {
        let task = Task(self.leash.pid);
        self.instruction
            .map_or(Some(()), |address| task.jump(address).ok())
    }

    /// Lets it go on to its next entry, where it will stop and wait.
    pub fn resume(&mut self) {
        if !self.is_running && !self.is_released {
            // If it has been killed, the next wait says so.
            let _ = Task(self.leash.pid).resume();
            self.is_running = true;
        }
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        self.leash.kill();
        while !self.is_reaped {
            self.is_reaped = Task(self.leash.pid).wait() == Stop::Ended;
        }
    }
}

pub fn not_a_seed() -> Failure {
    Failure::refused(
        Errno::EPERM,
        "the task offered as a delegate is no child that shares the caller's memory",
    )
}
