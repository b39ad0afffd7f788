//! The state of a traced task that all threads of the worker, the host process that serves a sandbox, share.
//!
//! Only a task's tracer thread can use ptrace on it. Through a [`TaskHandle`] any other thread can kill the
//! task, see how far a command has got, and use its pid without the risk that the pid has been reused.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, RwLock};
use procfs::FromRead;
use procfs::process::Stat;
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::sys::calls::share_memory;
use crate::thread::{pid, threads_of};

/// How far a task has got with the system call that it was last commanded to make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// No command is in progress.
    Idle,
    /// The task has not yet entered a system call, so the command can still be withdrawn.
    Pending,
    /// The command was withdrawn, and the tracer thread still waits for the task to enter a system call.
    Withdrawn,
    /// The task is making the system call.
    InCall,
}

/// A thread-safe handle to one traced task.
#[derive(Debug)]
pub struct TaskHandle {
    /// The task's pid. Only its tracer thread can trust it; other threads use [`TaskHandle::with_pid`].
    pub(super) pid: u32,
    /// A pidfd for the task, which becomes readable when it exits.
    pub pidfd: OwnedFd,
    phase: Mutex<Phase>,
    is_killed: AtomicBool,
    /// Set just before the task is reaped, after which its pid may go to any process of the host.
    is_dead: RwLock<bool>,
}

impl TaskHandle {
    /// Opens a handle to the task with the pid `number`.
    pub fn new(number: u32) -> io::Result<Arc<TaskHandle>> {
        Ok(Arc::new(TaskHandle {
            pid: number,
            pidfd: pidfd_open(pid(number)?, PidfdFlags::empty())?,
            phase: Mutex::new(Phase::Idle),
            is_killed: AtomicBool::new(false),
            is_dead: RwLock::new(false),
        }))
    }

    /// Runs `work` with the task's pid, and keeps the task from being reaped meanwhile. Fails with `ESRCH` if
    /// the task has died.
    pub fn with_pid<T>(&self, work: impl FnOnce(u32) -> io::Result<T>) -> io::Result<T> {
        match &*self.is_dead.read() {
            true => Err(io::Error::from_raw_os_error(libc::ESRCH)),
            false => work(self.pid),
        }
    }

    /// Sends SIGKILL. Returns whether the task still exists, if only as a zombie.
    pub fn kill(&self) -> bool {
        self.is_killed.store(true, Ordering::Relaxed);
        pidfd_send_signal(&self.pidfd, Signal::KILL).is_ok()
    }

    /// Whether the worker has killed the task. It may take long to die, and is of no use meanwhile.
    pub fn is_killed(&self) -> bool {
        self.is_killed.load(Ordering::Relaxed)
    }

    /// Records that the task has died, once no other thread is using its pid. Call this before reaping it.
    pub fn mark_dead(&self) {
        *self.is_dead.write() = true;
    }

    /// Whether the tracer thread has seen the task die.
    pub fn is_dead(&self) -> bool {
        *self.is_dead.read()
    }

    /// Whether the task is sleeping in the kernel, as it does when it is frozen or waits for a page.
    pub fn is_asleep(&self) -> bool {
        let stat = |pid| Stat::from_file(format!("/proc/{pid}/stat")).map_err(io::Error::other);
        (self.with_pid(stat)).is_ok_and(|stat| matches!(stat.state, 'S' | 'D'))
    }

    /// Whether no thread of `process` shares the task's memory any more, as after an exit or an `exec`.
    pub fn is_abandoned_by(&self, process: u32) -> bool {
        // A main thread that has ended has no memory, while the other threads go on.
        let is_shared = |own| {
            Ok(share_memory(process, own) || threads_of(process).any(|tid| share_memory(tid, own)))
        };
        !self.with_pid(is_shared).unwrap_or(false)
    }

    /// The phase of the current command.
    pub fn phase(&self) -> Phase {
        *self.phase.lock()
    }

    /// Changes the phase to `to` if it is `from`, as one atomic step. Returns whether it did.
    pub fn advance(&self, from: Phase, to: Phase) -> bool {
        let mut phase = self.phase.lock();
        let is_expected = *phase == from;
        if is_expected {
            *phase = to;
        }
        is_expected
    }
}
