//! The ptrace requests that hold a delegate. Each must come from the thread that seized it.

use std::io;

use abi::arch::registers::{
    ARGUMENTS, COUNT, NUMBER, Number, PROGRAM_COUNTER, RESULT, STACK_POINTER,
};

use super::check;

const GETREGSET: u32 = 0x4204;
const SETREGSET: u32 = 0x4205;
const SEIZE: u32 = 0x4206;
const INTERRUPT: u32 = 0x4207;
const GETSIGMASK: u32 = 0x420a;
const SETSIGMASK: u32 = 0x420b;
const GET_SYSCALL_INFO: u32 = 0x420e;
const SETOPTIONS: u32 = 0x4200;
const GETEVENTMSG: u32 = 0x4201;
const CONTINUE: u32 = 7;
const DETACH: u32 = 17;
const SYSCALL: u32 = 24;

const NT_PRSTATUS: usize = 1;

/// Why a traced task is not running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Syscall,
    Cloned,
    /// A signal is about to be delivered. Resuming suppresses it.
    Signal(i32),
    /// An interrupt, or job control.
    Other,
    Ended,
}

/// Which end of a system call a task is stopped at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    Entry { is_native: bool },
    Exit { result: i64 },
}

/// What an injected system call changes in a task.
pub struct Saved {
    registers: [u64; COUNT],
    signal_mask: u64,
}

impl Saved {
    pub fn program_counter(&self) -> u64 {
        self.registers[PROGRAM_COUNTER]
    }

    /// Has a wait that only our stop cut short go on. Some, such as `epoll_wait`, would fail with EINTR.
    pub fn restart_wait(&mut self) {
        const ERESTARTNOHAND: i64 = 514;
        if let Number::Word(index) = NUMBER
            && !matches!(self.registers[index] as i64, ..0 | libc::SYS_close)
            && self.registers[RESULT] as i64 == -i64::from(libc::EINTR)
        {
            self.registers[RESULT] = -ERESTARTNOHAND as u64;
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Task(pub u32);

impl Task {
    /// # Safety
    /// If the request treats `data` as a pointer, it must be valid for that.
    unsafe fn request(self, request: u32, address: usize, data: usize) -> io::Result<()> {
        // SAFETY: the caller's promise.
        check(unsafe {
            libc::syscall(
                libc::SYS_ptrace,
                request as usize,
                self.0 as usize,
                address,
                data,
            )
        })
        .map(drop)
    }

    fn plain(self, request: u32, data: usize) -> io::Result<()> {
        debug_assert!([SEIZE, INTERRUPT, SETOPTIONS, CONTINUE, DETACH, SYSCALL].contains(&request));
        // SAFETY: these requests take no pointer.
        unsafe { self.request(request, 0, data) }
    }

    /// Attaches with no option set, and asks the task to stop.
    pub fn seize(self) -> io::Result<()> {
        self.plain(SEIZE, 0)?;
        // If it has just died, `wait` says so.
        let _ = self.plain(INTERRUPT, 0);
        Ok(())
    }

    pub fn detach(self) -> io::Result<()> {
        self.plain(DETACH, 0)
    }

    /// From here on the task, and any that it clones, dies with us and is past its seccomp filters.
    pub fn take_over(self) -> io::Result<()> {
        let options = libc::PTRACE_O_TRACESYSGOOD
            | libc::PTRACE_O_TRACECLONE
            | libc::PTRACE_O_TRACEFORK
            | libc::PTRACE_O_EXITKILL
            | libc::PTRACE_O_SUSPEND_SECCOMP;
        self.plain(SETOPTIONS, options as usize)?;
        self.signal_mask(SETSIGMASK, &mut { u64::MAX })
    }

    fn signal_mask(self, request: u32, mask: &mut u64) -> io::Result<()> {
        // SAFETY: the kernel reads or writes one word.
        unsafe { self.request(request, size_of::<u64>(), &raw mut *mask as usize) }
    }

    /// After [`Stop::Signal`]: delivers the signal, and has the task stop again before its handler runs.
    pub fn deliver_and_stop(self, signal: i32) -> io::Result<()> {
        self.plain(INTERRUPT, 0)?;
        self.plain(CONTINUE, signal as usize)
    }

    pub fn save(self) -> io::Result<Saved> {
        let mut saved = Saved {
            registers: [0; COUNT],
            signal_mask: 0,
        };
        self.registers(GETREGSET, NT_PRSTATUS, &mut saved.registers)?;
        self.signal_mask(GETSIGMASK, &mut saved.signal_mask)?;
        Ok(saved)
    }

    /// On detaching, the kernel then restarts a system call that the stop had cut short.
    pub fn restore(self, mut saved: Saved) -> io::Result<()> {
        self.registers(SETREGSET, NT_PRSTATUS, &mut saved.registers)?;
        self.signal_mask(SETSIGMASK, &mut saved.signal_mask)
    }

    /// Has the task go on at `address`, and restart no system call.
    pub fn jump(self, address: u64) -> io::Result<()> {
        let mut registers = [0u64; COUNT];
        self.registers(GETREGSET, NT_PRSTATUS, &mut registers)?;
        registers[PROGRAM_COUNTER] = address;
        if let Number::Word(index) = NUMBER {
            registers[index] = u64::MAX;
        }
        self.registers(SETREGSET, NT_PRSTATUS, &mut registers)
    }

    /// Lets it run to the next edge of a system call, delivering no signal.
    pub fn resume(self) -> io::Result<()> {
        self.plain(SYSCALL, 0)
    }

    /// As [`Task::resume`], after a [`Stop::Signal`] that is to be delivered.
    pub fn resume_with(self, signal: i32) -> io::Result<()> {
        self.plain(SYSCALL, signal as usize)
    }

    /// At the entry of a system call: puts it back under its seccomp filters, and lets it run from `entry`
    /// with no more stops at system calls. It still dies with us.
    pub fn release(self, entry: u64, stack: u64, second_argument: u64) -> io::Result<()> {
        self.plain(SETOPTIONS, libc::PTRACE_O_EXITKILL as usize)?;
        // A call's result takes the place of its first argument on aarch64.
        self.overwrite(libc::SYS_getpid, [0, second_argument, 0, 0, 0, 0])?;
        let mut registers = [0u64; COUNT];
        self.registers(GETREGSET, NT_PRSTATUS, &mut registers)?;
        registers[PROGRAM_COUNTER] = entry;
        registers[STACK_POINTER] = stack;
        self.registers(SETREGSET, NT_PRSTATUS, &mut registers)?;
        self.run_on()
    }

    /// Lets a released task go on, delivering no signal.
    pub fn run_on(self) -> io::Result<()> {
        self.plain(CONTINUE, 0)
    }

    /// Waits for its next stop. One that has ended keeps its number until [`Task::reap`].
    pub fn wait(self) -> Stop {
        // Without `WEXITED`, the kernel answers ECHILD for a zombie.
        let Some(status) = self.wait_for(libc::WSTOPPED) else {
            return Stop::Ended;
        };
        match (status >> 8, status & 0xff) {
            (libc::PTRACE_EVENT_CLONE | libc::PTRACE_EVENT_FORK, _) => Stop::Cloned,
            (0, signal) if signal == libc::SIGTRAP | 0x80 => Stop::Syscall,
            (0, signal) => Stop::Signal(signal),
            _ => Stop::Other,
        }
    }

    /// After [`Stop::Ended`]: hands the zombie on to its parent.
    pub fn reap(self) {
        self.wait_for(libc::WEXITED);
    }

    fn wait_for(self, change: i32) -> Option<i32> {
        loop {
            // SAFETY: zeros are a `siginfo_t`, which the kernel fills in as for SIGCHLD.
            let (result, status) = unsafe {
                let mut info: libc::siginfo_t = std::mem::zeroed();
                let result = libc::waitid(libc::P_PID, self.0, &mut info, change | libc::__WALL);
                (result, info.si_status())
            };
            match check(result.into()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.ok().map(|_| status),
            }
        }
    }

    /// After [`Stop::Cloned`].
    pub fn new_child(self) -> io::Result<Task> {
        let mut pid = 0usize;
        // SAFETY: the kernel writes one word.
        unsafe { self.request(GETEVENTMSG, 0, &raw mut pid as usize) }?;
        Ok(Task(pid as u32))
    }

    /// After [`Stop::Syscall`].
    pub fn edge(self) -> io::Result<Edge> {
        // `struct ptrace_syscall_info`, up to the first word of its union.
        let mut info = [0u64; 4];
        // SAFETY: the kernel writes no more than the size given.
        unsafe { self.request(GET_SYSCALL_INFO, size_of_val(&info), &raw mut info as usize) }?;
        match info[0] as u8 {
            1 => Ok(Edge::Entry {
                is_native: (info[0] >> 32) as u32 == abi::arch::AUDIT_ARCH,
            }),
            2 => Ok(Edge::Exit {
                result: info[3] as i64,
            }),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// Replaces the system call that the task is entering.
    pub fn overwrite(self, number: i64, arguments: [u64; 6]) -> io::Result<()> {
        let mut registers = [0u64; COUNT];
        self.registers(GETREGSET, NT_PRSTATUS, &mut registers)?;
        for (index, value) in ARGUMENTS.into_iter().zip(arguments) {
            registers[index] = value;
        }
        match NUMBER {
            Number::Word(index) => registers[index] = number as u64,
            Number::Set(set) => self.registers(SETREGSET, set, &mut [number as u32])?,
        }
        self.registers(SETREGSET, NT_PRSTATUS, &mut registers)
    }

    fn registers<T: Into<u64>>(self, request: u32, set: usize, words: &mut [T]) -> io::Result<()> {
        let mut vector = libc::iovec {
            iov_base: words.as_mut_ptr().cast(),
            iov_len: size_of_val(words),
        };
        // SAFETY: the vector describes `words`, which are plain integers.
        unsafe { self.request(request, set, &raw mut vector as usize) }?;
        // A task that has switched to 32-bit code has a shorter set, with another layout.
        if vector.iov_len == size_of_val(words) {
            Ok(())
        } else {
            Err(io::ErrorKind::InvalidData.into())
        }
    }
}
