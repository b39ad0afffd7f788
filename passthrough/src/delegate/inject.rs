//! Has a thread of the sandbox make one system call, past its seccomp filters, and go on as it was.

use std::io::{self, IoSliceMut};

use nix::sys::uio::{RemoteIoVec, process_vm_readv};

use super::tracee::RESTARTS;
use crate::sys::ptrace::{Edge, Stop, Task};
use crate::thread::Thread;

/// A thread that is flooded with signals is given up after this many stops.
const MAX_STOPS: usize = 256;

/// `instruction` is given the thread's program counter, and finds a system call instruction. Returns the result
/// or the negated errno, and the task that the call cloned. Call this on a tracer thread.
pub fn inject(
    thread: &Thread,
    instruction: impl FnOnce(u64) -> io::Result<u64>,
    number: i64,
    arguments: [u64; 6],
) -> io::Result<(i64, Option<Task>)> {
    // It would not stop, and may be waiting for the close that this is part of.
    if thread.is_dying() {
        return Err(io::Error::from_raw_os_error(libc::ESRCH));
    }
    let task = Task(thread.tid);
    task.seize()?;
    let injected = stop(task, thread).and_then(|()| {
        let mut saved = task.save()?;
        saved.restart_wait();
        let result =
            instruction(saved.program_counter()).and_then(|at| call(task, at, number, arguments));
        task.restore(saved).and(result)
    });
    // If this fails it is dying, and its parent sees that only once we have.
    while task.detach().is_err() {
        if task.wait() == Stop::Ended {
            task.reap();
            break;
        }
    }
    injected
}

/// The address of the first system call instruction among `len` bytes of a thread's code.
pub fn find_instruction(thread: &Thread, start: u64, len: usize) -> io::Result<u64> {
    let mut bytes = vec![0; len];
    let (task, place) = (
        nix::unistd::Pid::from_raw(thread.tid as i32),
        RemoteIoVec {
            base: start as usize,
            len,
        },
    );
    process_vm_readv(task, &mut [IoSliceMut::new(&mut bytes)], &[place])?;
    let mut candidates = bytes.windows(abi::arch::SYSCALL_INSTRUCTION.len());
    let offset = candidates.position(|candidate| candidate == abi::arch::SYSCALL_INSTRUCTION);
    Ok(start
        + offset.ok_or_else(|| io::Error::other("it has no system call instruction there"))? as u64)
}

/// A signal that comes first is delivered.
fn stop(task: Task, thread: &Thread) -> io::Result<()> {
    for _ in 0..MAX_STOPS {
        match task.wait() {
            Stop::Signal(signal) => task.deliver_and_stop(signal)?,
            // Its number may have gone to another task before it was seized.
            Stop::Other if thread.exists() => return Ok(()),
            _ => break,
        }
    }
    Err(io::Error::other("it would not stop"))
}

fn call(
    task: Task,
    instruction: u64,
    number: i64,
    arguments: [u64; 6],
) -> io::Result<(i64, Option<Task>)> {
    task.take_over()?;
    task.jump(instruction)?;
    let (mut child, mut signal) = (None, 0);
    for _ in 0..MAX_STOPS {
        task.resume_with(std::mem::take(&mut signal))?;
        match task.wait() {
            Stop::Cloned => child = Some(task.new_child()?),
            Stop::Syscall => match task.edge()? {
                Edge::Entry { is_native: true } => task.overwrite(number, arguments)?,
                Edge::Entry { is_native: false } => break,
                Edge::Exit { result } if RESTARTS.contains(&result) => task.jump(instruction)?,
                Edge::Exit { result } => return Ok((result, child)),
            },
            // It cannot be blocked. The kernel stops the thread again when we detach.
            Stop::Signal(libc::SIGSTOP) => signal = libc::SIGSTOP,
            Stop::Signal(_) | Stop::Other => {}
            Stop::Ended => break,
        }
    }
    Err(io::Error::other("it made no system call"))
}
