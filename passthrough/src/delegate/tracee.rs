//! Drives a traced task from one system call to the next. All of it runs on the task's tracer thread.
//!
//! Between two system calls the task runs code that the tenant can rewrite. That gains nothing: every
//! entry stops, and is overwritten.

use std::sync::Arc;

use proxycore::doorbells::Start;
use proxycore::{Errno, Failure, Need};

use super::Stub;
use super::leash::{Leash, Phase};
use crate::sys::calls::share_memory;
use crate::sys::ptrace::{Edge, Stop, Task};

/// A task that keeps faulting, or is flooded with signals, is given up after this many stops in one call.
const MAX_STRAY_STOPS: usize = 256;

/// `ERESTARTSYS` to `ERESTART_RESTARTBLOCK`: a stop signal, which cannot be blocked, cut the call short.
pub const RESTARTS: std::ops::RangeInclusive<i64> = -516..=-512;

/// Why an order has no result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unmade {
    /// Nothing was done, and the task takes further orders.
    Withdrawn,
    /// The task ended or misbehaved.
    Lost,
}

/// A task that we trace. Dropping it kills and reaps it: an unreaped one would keep its container from exiting.
pub struct Tracee {
    pub leash: Arc<Leash>,
    is_running: bool,
    /// It is stopped at the entry of a system call, for which no order has come yet.
    is_at_entry: bool,
    child: Option<Task>,
    /// In a stub, the system call instruction to go back to. The preload's task has a loop of its own.
    instruction: Option<u64>,
}

impl Tracee {
    fn new(leash: Arc<Leash>, instruction: Option<u64>) -> Tracee {
        Tracee {
            leash,
            is_running: true,
            is_at_entry: false,
            child: None,
            instruction,
        }
    }

    /// Has a stub's thread clone a task, and returns that with its pid as the stub sees it.
    pub fn clone_in(stub: &Stub) -> Result<(Tracee, u64), Failure> {
        // No exit signal: the stub's own threads have SIGKILL, which `CLONE_PARENT` would hand on.
        let (result, child) =
            stub.inject(libc::SYS_clone, [libc::CLONE_VM as u64, 0, 0, 0, 0, 0])?;
        Tracee::cloned(Ok(result), child, Some(stub.instruction))
    }

    /// Takes over the task that the preload made.
    pub fn seize(seed: Arc<Leash>, caller: u32) -> Result<Tracee, Failure> {
        let task = Task(seed.pid);
        task.seize().map_err(|error| {
            let reason = format!("cannot trace a delegate ({error}); the worker needs CAP_SYS_PTRACE, and Yama below 3");
            Failure::refused(Errno::EPERM, reason)
        })?;
        seed.advance(Phase::Idle, Phase::OnTheWay);
        if task.wait() == Stop::Ended {
            task.reap();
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
        result: Result<i64, Unmade>,
        child: Option<Task>,
        instruction: Option<u64>,
    ) -> Result<(Tracee, u64), Failure> {
        // It is traced from birth, so its number stays its own until we reap it.
        let leash = child.and_then(|child| Leash::new(child.0).ok());
        let fresh = leash.map(|leash| Tracee::new(leash, instruction));
        match (fresh, result) {
            (Some(fresh), Ok(pid)) if pid > 0 => Ok((fresh, pid as u64)),
            (_, Ok(negated @ -4095..=-1)) => Err(no_task(Errno(-negated as i32))),
            (_, Err(Unmade::Withdrawn)) => Err(Failure::Needs(Need::Later)),
            _ => Err(Failure::refused(
                Errno::EIO,
                "the task offered as a delegate ended, or made no system call",
            )),
        }
    }

    /// The result or the negated errno.
    pub fn syscall(&mut self, number: i64, arguments: [u64; 6]) -> Result<i64, Unmade> {
        let mut stops = 0;
        loop {
            self.reach_entry(&mut stops)?;
            Task(self.leash.pid)
                .overwrite(number, arguments)
                .map_err(|_| Unmade::Lost)?;
            let Some(Edge::Exit { result }) = self.next_edge(&mut stops) else {
                return Err(Unmade::Lost);
            };
            self.leash.advance(Phase::InCall, Phase::Idle);
            self.go_back().ok_or(Unmade::Lost)?;
            if !RESTARTS.contains(&result) {
                return Ok(result);
            }
        }
    }

    /// Lets it run the tenant's code from now on, under its seccomp filters.
    pub fn release(&mut self, start: Start) -> Result<(), Unmade> {
        self.reach_entry(&mut 0)?;
        self.is_running = true;
        (Task(self.leash.pid).release(start.entry, start.stack, start.state))
            .map_err(|_| Unmade::Lost)
    }

    /// Keeps a released task from being stopped by a signal, until it ends.
    pub fn keep_going(&self) {
        let task = Task(self.leash.pid);
        // One that faults would do so again, for ever.
        while let Stop::Other | Stop::Signal(libc::SIGSTOP) = task.wait() {
            let _ = task.run_on();
        }
    }

    /// Waits for the entry of a system call. From then on the order cannot be withdrawn.
    fn reach_entry(&mut self, stops: &mut usize) -> Result<(), Unmade> {
        self.leash.advance(Phase::Idle, Phase::OnTheWay);
        while !self.is_at_entry {
            match self.next_edge(stops).ok_or(Unmade::Lost)? {
                Edge::Entry { is_native: true } => self.is_at_entry = true,
                Edge::Entry { is_native: false } => return Err(Unmade::Lost),
                Edge::Exit { .. } => self.go_back().ok_or(Unmade::Lost)?,
            }
        }
        if !self.leash.advance(Phase::OnTheWay, Phase::InCall) {
            self.leash.advance(Phase::Withdrawn, Phase::Idle);
            return Err(Unmade::Withdrawn);
        }
        self.is_at_entry = false;
        Ok(())
    }

    fn next_edge(&mut self, stops: &mut usize) -> Option<Edge> {
        let task = Task(self.leash.pid);
        while *stops < MAX_STRAY_STOPS {
            *stops += 1;
            self.resume();
            self.is_running = false;
            match task.wait() {
                Stop::Ended => return None,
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
        if !self.is_running {
            // If it has been killed, the next wait says so.
            let _ = Task(self.leash.pid).resume();
            self.is_running = true;
        }
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        let task = Task(self.leash.pid);
        self.leash.kill();
        while task.wait() != Stop::Ended {}
        self.leash.mark_dead();
        task.reap();
    }
}

/// The refusal when the kernel makes no task for a delegate.
pub fn no_task(errno: Errno) -> Failure {
    let reason = format!(
        "cannot clone a delegate ({errno}); a process needs room for two more tasks, so raise the sandbox's \
         limit on them (pids.max, or `ulimit -u`)"
    );
    Failure::refused(errno, reason)
}

pub fn not_a_seed() -> Failure {
    Failure::refused(
        Errno::EPERM,
        "the task offered as a delegate is no child that shares the caller's memory",
    )
}
