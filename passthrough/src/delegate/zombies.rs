//! Sees to it that a delegate which has ended is reaped.
//!
//! Its parent knows nothing of it: that is a program that was executed since, or the sandbox's first process,
//! which is often `sleep`. So if a zombie stays, one of the parent's threads is made to call `wait4` for it.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use super::inject::{find_instruction, inject};
use super::leash::Leash;
use crate::chore::Chore;
use crate::thread::{Thread, threads_of};

/// Past this many that cannot be reaped, the oldest is left to its parent.
const MOST: usize = 4096;

#[derive(Default)]
pub struct Zombies {
    waiting: Mutex<VecDeque<Zombie>>,
    chore: Arc<Chore>,
}

pub struct Zombie {
    pub leash: Arc<Leash>,
    /// The process that it worked for.
    pub process: u32,
    /// Whether that process is about to reap it, as the preload does the task that it offers.
    pub is_awaited: bool,
}

impl Zombies {
    /// Call this on a tracer thread.
    pub fn add(self: &Arc<Zombies>, zombie: Zombie) {
        let mut waiting = self.waiting.lock();
        waiting.truncate(MOST - 1);
        waiting.push_front(zombie);
        let zombies = Arc::clone(self);
        self.chore.ask("tracer-reaper", move || zombies.reap_all());
    }

    /// True if any is left.
    fn reap_all(&self) -> bool {
        let mut left = std::mem::take(&mut *self.waiting.lock());
        left.retain(|zombie| zombie.leash.kill() && zombie.reap().is_err());
        let mut waiting = self.waiting.lock();
        waiting.append(&mut left);
        !waiting.is_empty()
    }
}

impl Zombie {
    /// An error means that it is worth another attempt.
    fn reap(&self) -> io::Result<()> {
        let later = || io::Error::from(io::ErrorKind::WouldBlock);
        let own = Thread::open(self.leash.pid)?;
        let (parent, numbers) = (own.status("PPid")?, own.status("NSpid")?);
        let parent = Thread::open(parent.parse().map_err(io::Error::other)?)?;
        let depth = parent.status("NSpid")?.split_whitespace().count();
        let is_orphan = parent.process != self.process;
        // The first test shows that what was read is the zombie's. The host's init reaps, and is not ours to stop.
        if !self.leash.kill() || (is_orphan && depth == 1) {
            return Ok(());
        }
        if self.is_awaited && !is_orphan {
            return Err(later());
        }
        let number = numbers.split_whitespace().nth(depth.saturating_sub(1));
        let number = number
            .and_then(|number| number.parse().ok())
            .ok_or_else(later)?;
        let is_waiting = |thread: &Thread| {
            thread
                .status("State")
                .is_ok_and(|state| state.starts_with('S'))
        };
        let mut threads = threads_of(parent.process).filter_map(|tid| Thread::open(tid).ok());
        let thread = threads.find(|thread| thread.process == parent.process && is_waiting(thread));
        let thread = thread.ok_or_else(later)?;

        // Only a thread that is at a system call is used: one in a restartable sequence must not be diverted.
        let len = abi::arch::SYSCALL_INSTRUCTION.len();
        let beside =
            |counter: u64| find_instruction(&thread, counter.wrapping_sub(len as u64), 2 * len);
        let options = (libc::WNOHANG | libc::__WALL) as u64;
        match inject(
            &thread,
            beside,
            libc::SYS_wait4,
            [number, 0, options, 0, 0, 0],
        )? {
            (0, _) => Err(later()),
            _ => Ok(()),
        }
    }
}
