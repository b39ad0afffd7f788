//! The ptrace requests with which the broker, the proxy's privileged process, dictates another task's system calls.
//!
//! The kernel takes requests for a task only from the thread that seized it. Registers, signal masks and waits
//! bypass nix, which has no portable register set and whose `Signal` cannot be a real-time signal.

use std::io;
use std::ops::RangeInclusive;

use abi::arch::registers::{
    ARGUMENTS, COUNT, NUMBER, Number, PROGRAM_COUNTER, RESULT, STACK_POINTER,
};
use abi::cast::{low_u32, to_usize};
use linux_raw_sys::ptrace::{
    PTRACE_CONT, PTRACE_GET_SYSCALL_INFO, PTRACE_GETREGSET, PTRACE_GETSIGMASK, PTRACE_SETREGSET,
    PTRACE_SETSIGMASK, PTRACE_SYSCALL_INFO_ENTRY, PTRACE_SYSCALL_INFO_EXIT, ptrace_syscall_info,
};
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::{check, word};

/// The results of a system call that a signal interrupted, and that the kernel would restart:
/// `-ERESTART_RESTARTBLOCK` to `-ERESTARTSYS`. Only a tracer sees them, so no user-space header names them.
pub const RESTART_RESULTS: RangeInclusive<i64> = -516..=-512;
/// The kernel's error for "restart the system call unless a signal handler runs".
const ERESTARTNOHAND: i64 = 514;

/// How many stops one step of a traced task may take. One that keeps faulting, or is flooded with signals, exceeds it.
pub const MAX_STOPS: usize = 256;

/// The register set that holds the general registers.
const NT_PRSTATUS: usize = libc::NT_PRSTATUS as usize;

/// The general registers, indexed by the constants in [`abi::arch::registers`].
pub type Registers = [u64; COUNT];

/// Why a traced task is not running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The task is entering or leaving a system call.
    Syscall,
    /// The task has cloned a child, which is traced too.
    Cloned,
    /// This signal is about to be delivered. Resuming the task without it suppresses it.
    Signal(i32),
    /// `PTRACE_INTERRUPT` or job control has stopped the task.
    Other,
    /// The task has exited or been killed.
    Ended,
}

/// The end of a system call at which a task is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyscallStop {
    /// The call has not run yet. It is not native if the task used the 32-bit ABI.
    Entry { is_native: bool },
    /// The call has returned this result or negated errno.
    Exit { result: i64 },
}

/// The state of a task that an injected system call changes.
pub struct SavedState {
    registers: Registers,
    signal_mask: u64,
}

impl SavedState {
    /// The address at which the task was stopped.
    pub fn program_counter(&self) -> u64 {
        self.registers[PROGRAM_COUNTER]
    }

    /// Has the kernel restart a system call that failed with `EINTR` only because the tracer stopped the task, as
    /// `epoll_wait` does. `close` is exempt, since it has already freed its descriptor. A negative number means that
    /// the task was in no call. This does nothing on aarch64, where the number is not among the saved registers.
    pub fn restart_interrupted_call(&mut self) {
        if let Number::Word(index) = NUMBER
            && !matches!(self.registers[index].cast_signed(), ..0 | libc::SYS_close)
            && self.registers[RESULT] == word(-libc::EINTR)
        {
            self.registers[RESULT] = word(-ERESTARTNOHAND);
        }
    }
}

/// Makes ptrace requests for the task with this id.
#[derive(Clone, Copy, Debug)]
pub struct Ptrace(pub u32);

impl Ptrace {
    fn pid(self) -> Pid {
        Pid::from_raw(self.0.cast_signed())
    }

    /// Attaches with no option set, and asks the task to stop.
    pub fn seize(self) -> io::Result<()> {
        ptrace::seize(self.pid(), Options::empty())?;
        // This fails if the task has just died, which `wait` then reports.
        let _ = self.interrupt();
        Ok(())
    }

    /// Asks a task that runs or sleeps to stop.
    pub fn interrupt(self) -> io::Result<()> {
        Ok(ptrace::interrupt(self.pid())?)
    }

    /// Stops tracing the task, and lets it run.
    pub fn detach(self) -> io::Result<()> {
        Ok(ptrace::detach(self.pid(), None)?)
    }

    /// Suspends the task's seccomp filters, blocks its signals, and has it killed if this thread ends. Any task
    /// that it clones is traced in the same way.
    pub fn take_over(self) -> io::Result<()> {
        let options = Options::PTRACE_O_TRACESYSGOOD
            | Options::PTRACE_O_TRACECLONE
            | Options::PTRACE_O_TRACEFORK
            | Options::PTRACE_O_EXITKILL;
        let suspend_seccomp = Options::from_bits_retain(libc::PTRACE_O_SUSPEND_SECCOMP);
        ptrace::setoptions(self.pid(), options | suspend_seccomp)?;
        self.set_signal_mask(u64::MAX)
    }

    /// Delivers the signal of a [`Stop::Signal`], and has the task stop again before its handler runs.
    pub fn deliver_and_stop(self, signal: i32) -> io::Result<()> {
        self.interrupt()?;
        // SAFETY: the request takes a signal's number, and no pointer.
        unsafe { self.request(PTRACE_CONT, 0, to_usize(word(signal))) }
    }

    /// Reads the task's registers and signal mask.
    pub fn save(self) -> io::Result<SavedState> {
        let (registers, mut signal_mask) = (self.registers()?, 0u64);
        let mask = &raw mut signal_mask as usize;
        // SAFETY: the kernel writes one word to `signal_mask`.
        unsafe { self.request(PTRACE_GETSIGMASK, size_of::<u64>(), mask) }?;
        Ok(SavedState {
            registers,
            signal_mask,
        })
    }

    /// Puts back what [`Ptrace::save`] read. After [`Ptrace::detach`] the kernel restarts any system call that
    /// the first stop interrupted.
    pub fn restore(self, saved: SavedState) -> io::Result<()> {
        self.set_registers(saved.registers)?;
        self.set_signal_mask(saved.signal_mask)
    }

    /// Sets the task's program counter, and cancels the restart of any interrupted system call.
    pub fn jump(self, address: u64) -> io::Result<()> {
        let mut registers = self.registers()?;
        registers[PROGRAM_COUNTER] = address;
        if let Number::Word(index) = NUMBER {
            // The number -1 means that the task is in no system call.
            registers[index] = u64::MAX;
        }
        self.set_registers(registers)
    }

    /// Lets the task run until it enters or leaves a system call, delivering `signal` if there is one.
    pub fn run_to_syscall(self, signal: Option<Signal>) -> io::Result<()> {
        Ok(ptrace::syscall(self.pid(), signal)?)
    }

    /// Lets the task run with no stops at system calls, delivering no signal.
    pub fn run(self) -> io::Result<()> {
        Ok(ptrace::cont(self.pid(), None)?)
    }

    /// Puts a task that is entering a system call back under its seccomp filters, and lets it run the function
    /// at `entry` with no more stops at system calls. It is still killed if this thread ends.
    pub fn release(self, entry: u64, stack: u64, second_argument: u64) -> io::Result<()> {
        ptrace::setoptions(self.pid(), Options::PTRACE_O_EXITKILL)?;
        // On aarch64 the pending call's result overwrites the first argument's register, so the function gets its
        // argument second.
        self.run_from(&[
            (PROGRAM_COUNTER, entry),
            (STACK_POINTER, stack),
            (ARGUMENTS[1], second_argument),
        ])
    }

    /// Makes the system call that the task is entering a harmless one, and does what [`Ptrace::run_with`] does.
    pub fn run_from(self, values: &[(usize, u64)]) -> io::Result<()> {
        self.replace_syscall(libc::SYS_getpid, &[])?;
        self.run_with(values)
    }

    /// Sets the registers with these indexes, and lets the task run with no stops at system calls.
    pub fn run_with(self, values: &[(usize, u64)]) -> io::Result<()> {
        let mut registers = self.registers()?;
        for (index, value) in values {
            registers[*index] = *value;
        }
        self.set_registers(registers)?;
        self.run()
    }

    /// Waits for the task's next stop. A task that has ended keeps its id until [`Ptrace::reap`].
    pub fn wait(self) -> Stop {
        loop {
            if let Some(stop) = self.wait_until_signal() {
                return stop;
            }
        }
    }

    /// Does what [`Ptrace::wait`] does, but returns `None` if this thread handles a signal first.
    pub fn wait_until_signal(self) -> Option<Stop> {
        /// With `PTRACE_O_TRACESYSGOOD`, the signal that is reported for a stop at a system call.
        const SYSCALL_TRAP: i32 = libc::SIGTRAP | 0x80;
        // Without `WEXITED`, the kernel answers ECHILD for a zombie, and leaves it unreaped.
        let status = match self.wait_for(libc::WSTOPPED) {
            Ok(status) => status,
            Err(Errno::EINTR) => return None,
            Err(_) => return Some(Stop::Ended),
        };
        let (event, signal) = (status >> 8, status & 0xff);
        Some(match (event, signal) {
            (libc::PTRACE_EVENT_CLONE | libc::PTRACE_EVENT_FORK, _) => Stop::Cloned,
            (0, SYSCALL_TRAP) => Stop::Syscall,
            (0, signal) => Stop::Signal(signal),
            _ => Stop::Other,
        })
    }

    /// Collects the task's exit after [`Stop::Ended`]. Only then can its real parent wait for it.
    pub fn reap(self) {
        while self.wait_for(libc::WEXITED) == Err(Errno::EINTR) {}
    }

    /// Calls `waitid` for one kind of change, and returns `si_status`.
    fn wait_for(self, change: i32) -> nix::Result<i32> {
        // SAFETY: zeros are a valid `siginfo_t`, which the kernel fills in as for SIGCHLD.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            Errno::result(libc::waitid(
                libc::P_PID,
                self.0,
                &mut info,
                change | libc::__WALL,
            ))?;
            Ok(info.si_status())
        }
    }

    /// Returns the child that a [`Stop::Cloned`] reports.
    pub fn new_child(self) -> io::Result<Ptrace> {
        Ok(Ptrace(low_u32(word(ptrace::getevent(self.pid())?))))
    }

    /// Describes a [`Stop::Syscall`].
    pub fn syscall_stop(self) -> io::Result<SyscallStop> {
        // SAFETY: the struct holds only integers.
        let mut info: ptrace_syscall_info = unsafe { std::mem::zeroed() };
        let size = size_of_val(&info);
        // SAFETY: the kernel writes at most `size` bytes to `info`.
        unsafe { self.request(PTRACE_GET_SYSCALL_INFO, size, &raw mut info as usize) }?;
        match info.op.into() {
            PTRACE_SYSCALL_INFO_ENTRY => Ok(SyscallStop::Entry {
                is_native: info.arch == abi::arch::AUDIT_ARCH,
            }),
            PTRACE_SYSCALL_INFO_EXIT => Ok(SyscallStop::Exit {
                // SAFETY: `op` says that the union holds `exit`.
                result: unsafe { info.__bindgen_anon_1.exit.rval },
            }),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// Replaces the system call that the task is entering. Arguments that are not given are zero.
    pub fn replace_syscall(self, number: i64, arguments: &[u64]) -> io::Result<()> {
        let mut registers = self.registers()?;
        for (index, value) in ARGUMENTS.into_iter().zip(arguments.iter().chain(&[0; 6])) {
            registers[index] = *value;
        }
        match NUMBER {
            Number::Word(index) => registers[index] = word(number),
            Number::Set(set) => self.regset(PTRACE_SETREGSET, set, &mut [low_u32(word(number))])?,
        }
        self.set_registers(registers)
    }

    fn set_signal_mask(self, mask: u64) -> io::Result<()> {
        let mask = &raw const mask as usize;
        // SAFETY: the kernel reads one word.
        unsafe { self.request(PTRACE_SETSIGMASK, size_of::<u64>(), mask) }
    }

    /// Reads the general registers of a stopped task.
    pub fn registers(self) -> io::Result<Registers> {
        let mut registers = [0; COUNT];
        self.regset(PTRACE_GETREGSET, NT_PRSTATUS, &mut registers)?;
        Ok(registers)
    }

    fn set_registers(self, mut registers: Registers) -> io::Result<()> {
        self.regset(PTRACE_SETREGSET, NT_PRSTATUS, &mut registers)
    }

    /// Reads or writes one register set. `request` is `PTRACE_GETREGSET` or `PTRACE_SETREGSET`.
    fn regset<T: Into<u64>>(self, request: u32, set: usize, words: &mut [T]) -> io::Result<()> {
        let mut vector = libc::iovec {
            iov_base: words.as_mut_ptr().cast(),
            iov_len: size_of_val(words),
        };
        // SAFETY: both requests take an `iovec`. This one describes `words`, which are plain integers.
        unsafe { self.request(request, set, &raw mut vector as usize) }?;
        // A task that has switched to 32-bit code has a shorter set, with another layout.
        if vector.iov_len == size_of_val(words) {
            Ok(())
        } else {
            Err(io::ErrorKind::InvalidData.into())
        }
    }

    /// Makes a request that nix has no suitable function for.
    ///
    /// # Safety
    /// If the request treats `data` as a pointer, it must be valid for that use.
    unsafe fn request(self, request: u32, address: usize, data: usize) -> io::Result<()> {
        let (request, tid) = (u64::from(request), u64::from(self.0));
        // SAFETY: the caller vouches for `data`.
        check(unsafe { libc::syscall(libc::SYS_ptrace, request, tid, address, data) }).map(drop)
    }
}
