//! Has a thread of the sandbox make one system call, past its seccomp filters, and then go on as before.
//!
//! The thread is traced only for that call. This is how a stub (the host process of a gVisor program) is made to clone
//! a delegate (a task that makes calls for us in its address space), and how a parent is made to reap a dead one.

use std::io;

use abi::arch::SYSCALL_INSTRUCTION;
use common::task::Task;
use nix::sys::signal::Signal;

use crate::remote_memory;
use crate::sys::ptrace::{MAX_STOPS, Ptrace, RESTART_RESULTS, Stop, SyscallStop};

/// Has `thread` make a system call. Returns the result or negated errno, and any task that the call cloned,
/// which stays traced by this thread.
///
/// `instruction` is given the thread's program counter, and returns the address of a system call instruction. The
/// waits have no timeout, so they last as long as the thread is frozen.
pub fn inject(
    thread: &Task,
    instruction: impl FnOnce(u64) -> io::Result<u64>,
    number: i64,
    arguments: &[u64],
) -> io::Result<(i64, Option<Ptrace>)> {
    // A dying thread would never stop, and may be waiting for the very close that this injection is part of.
    if thread.is_dying() {
        return Err(io::Error::from_raw_os_error(libc::ESRCH));
    }
    let task = Ptrace(thread.tid);
    task.seize()?;
    let injected = wait_for_interrupt(task, thread).and_then(|()| {
        let mut saved = task.save()?;
        saved.restart_interrupted_call();
        let result = instruction(saved.program_counter())
            .and_then(|at| run_syscall(task, at, number, arguments));
        task.restore(saved).and(result)
    });
    // Detaching fails if the thread is dying. Its parent learns of its end only once this thread has reaped it.
    while task.detach().is_err() {
        if task.wait() == Stop::Ended {
            task.reap();
            break;
        }
    }
    injected
}

/// Returns the address of the first system call instruction among `len` bytes of a thread's code.
pub fn find_instruction(tid: u32, start: u64, len: usize) -> io::Result<u64> {
    let bytes = remote_memory::read(tid, start, len)?;
    let mut candidates = bytes.windows(SYSCALL_INSTRUCTION.len());
    let offset = candidates.position(|candidate| candidate == SYSCALL_INSTRUCTION);
    let offset =
        offset.ok_or_else(|| io::Error::other("it has no system call instruction there"))?;
    Ok(start + offset as u64)
}

/// Waits for a seized thread to stop. A signal that arrives first is delivered.
fn wait_for_interrupt(task: Ptrace, thread: &Task) -> io::Result<()> {
    for _ in 0..MAX_STOPS {
        match task.wait() {
            Stop::Signal(signal) => task.deliver_and_stop(signal)?,
            // The thread's id may have gone to another task before it was seized.
            Stop::Other if thread.exists() => return Ok(()),
            _ => break,
        }
    }
    Err(io::Error::other("it would not stop"))
}

/// Has a stopped thread run the system call instruction at `instruction`, and replaces the call that it enters.
fn run_syscall(
    task: Ptrace,
    instruction: u64,
    number: i64,
    arguments: &[u64],
) -> io::Result<(i64, Option<Ptrace>)> {
    task.take_over()?;
    task.jump(instruction)?;
    let (mut child, mut signal) = (None, None);
    for _ in 0..MAX_STOPS {
        task.run_to_syscall(signal.take())?;
        match task.wait() {
            Stop::Cloned => child = Some(task.new_child()?),
            Stop::Syscall => match task.syscall_stop()? {
                SyscallStop::Entry { is_native: true } => {
                    task.replace_syscall(number, arguments)?
                }
                SyscallStop::Entry { is_native: false } => break,
                SyscallStop::Exit { result } if RESTART_RESULTS.contains(&result) => {
                    task.jump(instruction)?
                }
                SyscallStop::Exit { result } => return Ok((result, child)),
            },
            // SIGSTOP cannot be blocked, and is passed on. The kernel stops the thread again after the detach.
            Stop::Signal(libc::SIGSTOP) => signal = Some(Signal::SIGSTOP),
            Stop::Signal(_) | Stop::Other => {}
            Stop::Ended => break,
        }
    }
    Err(io::Error::other("it made no system call"))
}
