//! Drives a delegate, a traced task in an application's address space, from one system call to the next. All of this
//! runs on the task's tracer thread.
//!
//! Between two system calls the task runs code that the tenant, who controls the sandbox, can rewrite. That gains the
//! tenant nothing: the task stops whenever it enters a system call, and the call is replaced with the one that the
//! worker (this process) wants.
//!
//! A delegate is cloned from a *seed*, a child that our library in the sandbox (the preload) offers, or under gVisor
//! from a thread of the *stub*, the host process that runs the application.

use std::sync::Arc;

use abi::cast::low_u32;
use proxycore::doorbells::RingerStart;
use proxycore::{Errno, Failure, Need};

use super::stub::Stub;
use super::task_handle::{Phase, TaskHandle};
use crate::sys::calls::share_memory;
use crate::sys::ptrace::{Ptrace, RESTART_RESULTS, Stop, SyscallStop};

/// How many stops one command may take. A task that keeps faulting, or is flooded with signals, exceeds it.
const MAX_STOPS: usize = 256;

/// Why a command to a task has no result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NoResult {
    /// The command was withdrawn before it began. The task takes further commands.
    Withdrawn,
    /// The task has ended, or did not stop as it should. The system call may have taken effect.
    Lost,
}

/// A task that this thread traces. Dropping it kills and reaps the task: an unreaped one would keep its container from
/// exiting. That wait has no timeout.
pub struct Tracee {
    /// The state that other threads share.
    pub handle: Arc<TaskHandle>,
    /// Whether the task has been resumed since its last stop.
    is_running: bool,
    /// Whether the task is stopped at the entry of a system call that has not been replaced yet.
    is_at_entry: bool,
    /// The child that the task cloned last.
    child: Option<Ptrace>,
    /// In a stub, the address of the system call instruction that the task is sent back to. A seed's clone needs
    /// none, since it runs a loop of system calls.
    instruction: Option<u64>,
}

impl Tracee {
    fn new(handle: Arc<TaskHandle>, instruction: Option<u64>) -> Tracee {
        Tracee {
            handle,
            is_running: true,
            is_at_entry: false,
            child: None,
            instruction,
        }
    }

    /// Has a stub's thread clone a task, and returns the task with its pid as the stub sees it.
    pub fn clone_in_stub(stub: &Stub) -> Result<(Tracee, u64), Failure> {
        // The child must have no exit signal. With `CLONE_PARENT` it would inherit the thread's SIGKILL.
        let (result, child) =
            stub.inject(libc::SYS_clone, [libc::CLONE_VM as u64, 0, 0, 0, 0, 0])?;
        Tracee::from_clone(Ok(result), child, Some(stub.instruction))
    }

    /// Takes over a seed, if it shares the memory of the thread `caller`.
    pub fn seize(seed: Arc<TaskHandle>, caller: u32) -> Result<Tracee, Failure> {
        let task = Ptrace(seed.pid);
        task.seize().map_err(|error| {
            let reason = format!("cannot trace a delegate ({error}); the worker needs CAP_SYS_PTRACE, and Yama below 3");
            Failure::refused(Errno::EPERM, reason)
        })?;
        seed.advance(Phase::Idle, Phase::Pending);
        if task.wait() == Stop::Ended {
            task.reap();
            return Err(Failure::refused(
                Errno::ESRCH,
                "the task offered as a delegate has ended",
            ));
        }
        // The check counts only now that the seed is stopped, and can neither exec nor be replaced. Its seccomp
        // filters are suspended only after it.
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

    /// Has a seed clone a sibling, and returns that with its pid as the sandbox sees it. The sibling has a
    /// descriptor table of its own and none of the state that the tenant gave the seed.
    pub fn clone_sibling(&mut self) -> Result<(Tracee, u64), Failure> {
        let result = self.syscall(
            libc::SYS_clone,
            [(libc::CLONE_VM | libc::CLONE_PARENT) as u64, 0, 0, 0, 0, 0],
        );
        Tracee::from_clone(result, self.child.take(), None)
    }

    /// Turns the result of a dictated `clone` into the new task and its pid in the sandbox.
    fn from_clone(
        result: Result<i64, NoResult>,
        child: Option<Ptrace>,
        instruction: Option<u64>,
    ) -> Result<(Tracee, u64), Failure> {
        // The child is traced from its start, so its pid cannot be reused until this thread reaps it.
        let handle = child.and_then(|child| TaskHandle::new(child.0).ok());
        let fresh = handle.map(|handle| Tracee::new(handle, instruction));
        match (fresh, result.map(split_result)) {
            (Some(fresh), Ok(Ok(pid))) if pid.cast_signed() > 0 => Ok((fresh, pid)),
            (_, Ok(Err(errno))) => Err(clone_failed(errno)),
            (_, Err(NoResult::Withdrawn)) => Err(Failure::Needs(Need::Later)),
            _ => Err(Failure::refused(
                Errno::EIO,
                "the task offered as a delegate ended, or made no system call",
            )),
        }
    }

    /// Has the task make a system call, and returns the result or negated errno. The call is repeated if SIGSTOP,
    /// which cannot be blocked, or the freezer interrupts it.
    pub fn syscall(&mut self, number: i64, arguments: [u64; 6]) -> Result<i64, NoResult> {
        let mut stops = 0;
        loop {
            self.reach_entry(&mut stops)?;
            Ptrace(self.handle.pid)
                .replace_syscall(number, arguments)
                .map_err(|_| NoResult::Lost)?;
            let Some(SyscallStop::Exit { result }) = self.next_syscall_stop(&mut stops) else {
                return Err(NoResult::Lost);
            };
            self.handle.advance(Phase::InCall, Phase::Idle);
            self.rewind().ok_or(NoResult::Lost)?;
            if !RESTART_RESULTS.contains(&result) {
                return Ok(result);
            }
        }
    }

    /// Makes the task a ringer, which rings doorbells unsupervised: it runs the tenant's code from now on, under its
    /// seccomp filters.
    pub fn release(&mut self, start: RingerStart) -> Result<(), NoResult> {
        self.reach_entry(&mut 0)?;
        self.is_running = true;
        (Ptrace(self.handle.pid).release(start.entry, start.stack, start.state))
            .map_err(|_| NoResult::Lost)
    }

    /// Resumes a released task after each stop for job control. Returns when it ends or gets any other signal.
    pub fn keep_running(&self) {
        let task = Ptrace(self.handle.pid);
        // Any other signal is a fault, which would only repeat if the task were resumed.
        while let Stop::Other | Stop::Signal(libc::SIGSTOP) = task.wait() {
            let _ = task.run();
        }
    }

    /// Waits for the task to enter a system call. From then on the command cannot be withdrawn.
    fn reach_entry(&mut self, stops: &mut usize) -> Result<(), NoResult> {
        self.handle.advance(Phase::Idle, Phase::Pending);
        while !self.is_at_entry {
            match self.next_syscall_stop(stops).ok_or(NoResult::Lost)? {
                SyscallStop::Entry { is_native: true } => self.is_at_entry = true,
                SyscallStop::Entry { is_native: false } => return Err(NoResult::Lost),
                SyscallStop::Exit { .. } => self.rewind().ok_or(NoResult::Lost)?,
            }
        }
        if !self.handle.advance(Phase::Pending, Phase::InCall) {
            self.handle.advance(Phase::Withdrawn, Phase::Idle);
            return Err(NoResult::Withdrawn);
        }
        self.is_at_entry = false;
        Ok(())
    }

    /// Runs the task until it enters or leaves a system call, suppressing signals. Returns `None` if it ends, or
    /// if `stops` reaches [`MAX_STOPS`].
    fn next_syscall_stop(&mut self, stops: &mut usize) -> Option<SyscallStop> {
        let task = Ptrace(self.handle.pid);
        while *stops < MAX_STOPS {
            *stops += 1;
            self.resume();
            self.is_running = false;
            match task.wait() {
                Stop::Ended => return None,
                Stop::Cloned => self.child = Some(task.new_child().ok()?),
                Stop::Signal(_) | Stop::Other => self.rewind()?,
                Stop::Syscall => return task.syscall_stop().ok(),
            }
        }
        None
    }

    /// Sends a task in a stub back to its system call instruction, so that it never runs the stub's own code.
    fn rewind(&self) -> Option<()> {
        let task = Ptrace(self.handle.pid);
        self.instruction
            .map_or(Some(()), |address| task.jump(address).ok())
    }

    /// Lets a stopped task run on to its next system call, where it stops again.
    pub fn resume(&mut self) {
        if !self.is_running {
            // This fails if the task has been killed, which the next wait reports.
            let _ = Ptrace(self.handle.pid).run_to_syscall(None);
            self.is_running = true;
        }
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        let task = Ptrace(self.handle.pid);
        self.handle.kill();
        while task.wait() != Stop::Ended {}
        self.handle.mark_dead();
        task.reap();
    }
}

/// Splits the raw result of a system call into a value or an error.
pub fn split_result(result: i64) -> Result<u64, Errno> {
    /// The kernel's `MAX_ERRNO`.
    const MAX_ERRNO: i64 = 4095;
    match (-MAX_ERRNO..0).contains(&result) {
        true => Err(Errno(low_u32(result.unsigned_abs()).cast_signed())),
        false => Ok(result.cast_unsigned()),
    }
}

/// The refusal for a delegate that the kernel would not clone.
pub fn clone_failed(errno: Errno) -> Failure {
    let reason = format!(
        "cannot clone a delegate ({errno}); a process needs room for two more tasks, so raise the sandbox's \
         limit on them (pids.max, or `ulimit -u`)"
    );
    Failure::refused(errno, reason)
}

/// The refusal for an offered task that cannot be a seed.
pub fn not_a_seed() -> Failure {
    Failure::refused(
        Errno::EPERM,
        "the task offered as a delegate is no child that shares the caller's memory",
    )
}
