//! Drives a traced task in an application's address space from one system call to the next.
//!
//! Between two system calls the task runs code that the tenant, who controls the sandbox, can rewrite. That gains the
//! tenant nothing: the task stops whenever it enters a system call, and the call is replaced with the broker's. The
//! tenant can also freeze the task or keep it from its next call, so each wait is supervised.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use common::task::{Task, pid};
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::channel::Channel;
use crate::sys::calls::share_memory;
use crate::sys::ptrace::{MAX_STOPS, Ptrace, RESTART_RESULTS, Registers, Stop, SyscallStop};
use crate::sys::ticker::TICK;
use crate::{Config, Error};

/// For how many ticks a task may run without reaching a system call: ten seconds. Ticks are counted, and no clock is
/// read, since the broker itself may have been stopped.
const MAX_RUNNING_TICKS: u128 = 10_000 / TICK.as_millis();

/// A task that this thread traces. Dropping it kills and reaps the task: an unreaped one would keep its container from
/// exiting. That wait has no timeout. Until then the task's id cannot be reused.
pub struct Tracee<'a> {
    pub task: Task,
    /// A pidfd for the task, which becomes readable when it exits.
    pub pidfd: Arc<OwnedFd>,
    /// The channel whose closing ends any wait for the task.
    channel: &'a Channel,
    /// Whether the task has been resumed since its last stop.
    is_running: bool,
    /// Whether the task is stopped at the entry of a system call that has not been replaced yet.
    is_at_entry: bool,
    /// The child that the task cloned last.
    pub child: Option<Ptrace>,
    /// In a gVisor stub, the address of the system call instruction that the task is sent back to. Any other task
    /// runs a loop of system calls by itself.
    instruction: Option<u64>,
}

impl<'a> Tracee<'a> {
    /// Takes charge of the task `tid`, which this thread traces and which has not stopped yet.
    pub fn new(
        config: &Config,
        tid: u32,
        channel: &'a Channel,
        instruction: Option<u64>,
    ) -> io::Result<Self> {
        Ok(Tracee {
            task: Task::open(&config.proc, tid)?,
            pidfd: Arc::new(pidfd_open(pid(tid)?, PidfdFlags::empty())?),
            channel,
            is_running: true,
            is_at_entry: false,
            child: None,
            instruction,
        })
    }

    fn ptrace(&self) -> Ptrace {
        Ptrace(self.task.tid)
    }

    /// Takes over a task that has just been seized, if it shares the memory of the thread `caller`.
    pub fn take_over(&mut self, caller: u32) -> Result<(), Error> {
        // The check counts only once the task is stopped, and can no longer call `exec`. Its seccomp filters are
        // suspended only after it.
        if self.wait(false)? == Stop::Ended || !share_memory(caller, self.task.tid) {
            return Err(Error::refused(
                libc::ESRCH,
                "the task offered as a delegate has ended",
            ));
        }
        self.ptrace().take_over().map_err(|error| {
            let reason = format!(
                "cannot suspend a delegate's seccomp filter ({error}); the worker needs CAP_SYS_ADMIN, \
                 no seccomp filter of its own, and a kernel with CONFIG_CHECKPOINT_RESTORE"
            );
            Error::refused(libc::EPERM, reason)
        })
    }

    /// Has the task make a system call, and returns the result or negated errno. The call is repeated if SIGSTOP,
    /// which cannot be blocked, or the freezer interrupts it.
    pub fn syscall(&mut self, number: i64, arguments: &[u64]) -> Result<i64, Error> {
        let mut stops = 0;
        loop {
            self.reach_entry(&mut stops)?;
            self.is_at_entry = false;
            self.ptrace()
                .replace_syscall(number, arguments)
                .or(Err(Error::Lost))?;
            let SyscallStop::Exit { result } = self.next_syscall_stop(&mut stops, true)? else {
                return Err(Error::Lost);
            };
            self.rewind()?;
            if !RESTART_RESULTS.contains(&result) {
                return Ok(result);
            }
        }
    }

    /// Lets the task run the tenant's function at `entry` from now on, under its seccomp filters.
    pub fn release(&mut self, entry: u64, stack: u64, argument: u64) -> Result<(), Error> {
        self.reach_entry(&mut 0)?;
        self.is_running = true;
        self.ptrace()
            .release(entry, stack, argument)
            .or(Err(Error::Lost))
    }

    /// Lets the task run on its own from now on, with these values in the registers of these indexes. Its seccomp
    /// filters stay suspended.
    pub fn run_from(&mut self, values: &[(usize, u64)]) -> Result<(), Error> {
        self.reach_entry(&mut 0)?;
        self.is_running = true;
        self.ptrace().run_from(values).or(Err(Error::Lost))
    }

    /// Stops a task that runs on its own, if it is frozen or a signal has stopped it, and returns its registers. A task
    /// that is at work is left alone, since a stop could cut its system call short.
    pub fn stop_if_asleep(&mut self) -> Result<Option<Registers>, Error> {
        match self
            .task
            .status("State")
            .or(Err(Error::Lost))?
            .chars()
            .next()
        {
            Some('S') => self.ptrace().interrupt().or(Err(Error::Lost))?,
            Some('t') => {}
            _ => return Ok(None),
        }
        match self.wait(true)? {
            Stop::Other | Stop::Signal(libc::SIGSTOP) => {
                self.ptrace().registers().map(Some).or(Err(Error::Lost))
            }
            // Any other signal is a fault, which would only repeat.
            _ => Err(Error::Lost),
        }
    }

    /// Lets a task that [`Tracee::stop_if_asleep`] has stopped go on at `address`, with a new value in one register.
    pub fn restart_at(&mut self, address: u64, value: (usize, u64)) -> Result<(), Error> {
        self.is_running = true;
        let task = self.ptrace();
        (task.jump(address).and_then(|()| task.run_with(&[value]))).or(Err(Error::Lost))
    }

    /// Resumes a released task after each stop for job control. Returns when it ends or gets any other signal, which is
    /// a fault that would only repeat.
    pub fn keep_running(&self) {
        while let Stop::Other | Stop::Signal(libc::SIGSTOP) = self.ptrace().wait() {
            let _ = self.ptrace().run();
        }
    }

    /// Waits for the task to enter a system call. `stops` counts its stops, against [`MAX_STOPS`].
    pub fn reach_entry(&mut self, stops: &mut usize) -> Result<(), Error> {
        while !self.is_at_entry {
            match self.next_syscall_stop(stops, false)? {
                SyscallStop::Entry { is_native: true } => self.is_at_entry = true,
                SyscallStop::Entry { is_native: false } => return Err(Error::Lost),
                SyscallStop::Exit { .. } => self.rewind()?,
            }
        }
        Ok(())
    }

    /// Runs the task until it enters or leaves a system call, suppressing signals.
    fn next_syscall_stop(
        &mut self,
        stops: &mut usize,
        is_in_call: bool,
    ) -> Result<SyscallStop, Error> {
        while *stops < MAX_STOPS {
            *stops += 1;
            self.resume();
            match self.wait(is_in_call)? {
                Stop::Ended => break,
                Stop::Cloned => self.child = Some(self.ptrace().new_child().or(Err(Error::Lost))?),
                Stop::Signal(_) | Stop::Other => self.rewind()?,
                Stop::Syscall => return self.ptrace().syscall_stop().or(Err(Error::Lost)),
            }
        }
        Err(Error::Lost)
    }

    /// Waits for the task's next stop, for as long as the parser does. A system call may take any time. Outside one, a
    /// task that sleeps is taken to be frozen: its caller cannot freeze until it has an answer.
    fn wait(&mut self, is_in_call: bool) -> Result<Stop, Error> {
        let mut ticks = 0;
        loop {
            if let Some(stop) = self.ptrace().wait_until_signal() {
                self.is_running = false;
                return Ok(stop);
            }
            ticks += u128::from(!is_in_call);
            if ticks > MAX_RUNNING_TICKS || self.channel.is_closed() {
                return Err(Error::Lost);
            }
            // The first tick can come at once.
            if ticks > 1
                && self
                    .task
                    .status("State")
                    .is_ok_and(|state| state.starts_with(['S', 'D']))
            {
                return Err(Error::Frozen);
            }
        }
    }

    /// Sends a task in a stub back to its system call instruction, so that it never runs the stub's own code.
    fn rewind(&self) -> Result<(), Error> {
        (self.instruction).map_or(Ok(()), |address| {
            self.ptrace().jump(address).or(Err(Error::Lost))
        })
    }

    /// Lets a stopped task run on to its next system call, where it stops again.
    pub fn resume(&mut self) {
        if !self.is_running && !self.is_at_entry {
            // This fails if the task has been killed, which the next wait reports.
            let _ = self.ptrace().run_to_syscall(None);
            self.is_running = true;
        }
    }
}

impl Drop for Tracee<'_> {
    fn drop(&mut self) {
        let _ = pidfd_send_signal(&*self.pidfd, Signal::KILL);
        while self.ptrace().wait() != Stop::Ended {}
        self.ptrace().reap();
    }
}
