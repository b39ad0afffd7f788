//! Makes sure that a dead delegate, a task that the broker (this process) had cloned in the sandbox, does not stay a
//! zombie.
//!
//! The tracer's own wait only passes the zombie on to its real parent, which may know nothing of it: that can be
//! a program that was executed since, or the sandbox's first process, which is often `sleep`. So if the zombie
//! stays, one of the parent's threads is made to call `wait4` for it.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use abi::arch::SYSCALL_INSTRUCTION;
use common::retry::Retrier;
use common::task::Task;
use parking_lot::Mutex;
use rustix::process::{Signal, pidfd_send_signal};

use super::tracee::Tracee;
use crate::Config;
use crate::inject::{find_instruction, inject};
use crate::sys::word;

/// How many zombies are tracked. Beyond that, the oldest is left to its parent.
const MAX_ZOMBIES: usize = 4096;

/// Tries in the background to have each zombie reaped.
pub struct ZombieReaper {
    config: Arc<Config>,
    /// The zombies, newest first.
    waiting: Mutex<VecDeque<Zombie>>,
    retrier: Arc<Retrier>,
}

/// A dead task that its tracer has let go of.
pub struct Zombie {
    tid: u32,
    pidfd: Arc<OwnedFd>,
    /// The application's process that the task worked for.
    process: u32,
    /// Whether that process is about to reap it, as our library in the sandbox does for the child that it offers.
    is_awaited: bool,
}

impl ZombieReaper {
    pub fn new(config: &Arc<Config>) -> Arc<ZombieReaper> {
        Arc::new(ZombieReaper {
            config: Arc::clone(config),
            waiting: Mutex::default(),
            retrier: Arc::default(),
        })
    }

    /// Adds a zombie.
    pub fn add(self: &Arc<Self>, zombie: Zombie) {
        let mut waiting = self.waiting.lock();
        waiting.truncate(MAX_ZOMBIES - 1);
        waiting.push_front(zombie);
        let reaper = Arc::clone(self);
        self.retrier.schedule("reaper", move || reaper.reap_all());
    }

    /// Whether no zombie is left to reap.
    pub fn is_idle(&self) -> bool {
        self.retrier.is_idle()
    }

    /// Makes one attempt for each zombie, and returns whether any is left.
    fn reap_all(&self) -> bool {
        let mut left = std::mem::take(&mut *self.waiting.lock());
        left.retain(|zombie| zombie.exists() && zombie.reap(&self.config).is_err());
        let mut waiting = self.waiting.lock();
        waiting.append(&mut left);
        !waiting.is_empty()
    }
}

impl Zombie {
    /// Describes the zombie that `tracee` is about to become.
    pub fn of(tracee: &Tracee<'_>, process: u32, is_awaited: bool) -> Zombie {
        Zombie {
            tid: tracee.task.tid,
            pidfd: Arc::clone(&tracee.pidfd),
            process,
            is_awaited,
        }
    }

    /// Whether the zombie has not been reaped yet. A signal through its pidfd finds that out.
    fn exists(&self) -> bool {
        pidfd_send_signal(&*self.pidfd, Signal::KILL).is_ok()
    }

    /// Has the parent reap the zombie, if that is the broker's business. An error asks for another attempt.
    fn reap(&self, config: &Config) -> io::Result<()> {
        let try_again = || io::Error::from(io::ErrorKind::WouldBlock);
        let open = |tid| Task::open(&config.proc, tid);
        let zombie = open(self.tid)?;
        let parent = open(zombie.status("PPid")?.parse().map_err(io::Error::other)?)?;
        let depth = parent.nested_ids()?.len().saturating_sub(1);
        let pid_for_parent = zombie.nested_ids()?.get(depth).copied();
        let is_orphan = parent.process != self.process;
        // If the zombie still exists, its pid had not been reused when it was read. A new parent in the broker's
        // own pid namespace is the host's init or a subreaper, which reaps by itself and must not be traced.
        if !self.exists() || (is_orphan && depth == 0) {
            return Ok(());
        }
        if self.is_awaited && !is_orphan {
            return Err(try_again());
        }
        let arguments = wait4_arguments(pid_for_parent.ok_or_else(try_again)?.into());
        let is_sleeping = |thread: &Task| {
            thread
                .status("State")
                .is_ok_and(|state| state.starts_with('S'))
        };
        let mut threads = parent.numbers_in("task").flat_map(open);
        let thread = threads.find(|thread| thread.process == parent.process && is_sleeping(thread));
        let thread = thread.ok_or_else(try_again)?;

        // The thread must have stopped just before or after a system call instruction. Anywhere else it could
        // be in a restartable sequence (rseq), and must not be diverted.
        let len = SYSCALL_INSTRUCTION.len();
        let instruction =
            |counter: u64| find_instruction(thread.tid, counter.wrapping_sub(len as u64), 2 * len);
        match inject(&thread, instruction, libc::SYS_wait4, &arguments)? {
            // `wait4` found nothing to reap yet.
            (0, _) => Err(try_again()),
            _ => Ok(()),
        }
    }
}

/// The arguments of a `wait4` that reaps the child `pid` without blocking, even if it has no exit signal.
pub fn wait4_arguments(pid: u64) -> [u64; 3] {
    [pid, 0, word(libc::WNOHANG | libc::__WALL)]
}
