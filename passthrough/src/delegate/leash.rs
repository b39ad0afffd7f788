//! What other threads than its tracer may know of a task, and do to it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, RwLock};
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::thread::pid;

/// How far a task has come with the system call that it was ordered to make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Idle,
    /// It has not reached the entry, so the order can still be withdrawn.
    OnTheWay,
    /// The order was withdrawn, and the tracer thread still waits for the entry.
    Withdrawn,
    InCall,
}

#[derive(Debug)]
pub struct Leash {
    /// For the tracer thread. Others use [`Leash::with_pid`].
    pub(super) pid: u32,
    pub pidfd: OwnedFd,
    phase: Mutex<Phase>,
    /// By us. It may take long to die, and is of no more use meanwhile.
    is_killed: AtomicBool,
    /// Set before it is reaped, after which its number may go to any process of the host.
    is_dead: RwLock<bool>,
}

impl Leash {
    pub fn new(number: u32) -> io::Result<Arc<Leash>> {
        Ok(Arc::new(Leash {
            pid: number,
            pidfd: pidfd_open(pid(number)?, PidfdFlags::empty())?,
            phase: Mutex::new(Phase::Idle),
            is_killed: AtomicBool::new(false),
            is_dead: RwLock::new(false),
        }))
    }

    /// Lends `work` the task's number, which stays its own meanwhile. ESRCH if it has died.
    pub fn with_pid<T>(&self, work: impl FnOnce(u32) -> io::Result<T>) -> io::Result<T> {
        match &*self.is_dead.read() {
            true => Err(io::Error::from_raw_os_error(libc::ESRCH)),
            false => work(self.pid),
        }
    }

    /// False if the task no longer exists, not even as a zombie.
    pub fn kill(&self) -> bool {
        self.is_killed.store(true, Ordering::Relaxed);
        pidfd_send_signal(&self.pidfd, Signal::KILL).is_ok()
    }

    pub fn is_killed(&self) -> bool {
        self.is_killed.load(Ordering::Relaxed)
    }

    /// Waits until nobody uses its number.
    pub fn mark_dead(&self) {
        *self.is_dead.write() = true;
    }

    pub fn is_dead(&self) -> bool {
        *self.is_dead.read()
    }

    /// Whether it is frozen, or waits for a page.
    pub fn is_asleep(&self) -> bool {
        let stat = self
            .with_pid(|pid| std::fs::read(format!("/proc/{pid}/stat")))
            .unwrap_or_default();
        // Its name may hold any byte, and the state comes right after that.
        let after_name = stat.rsplit(|byte| *byte == b')').next();
        matches!(after_name, Some([b' ', b'S' | b'D', ..]))
    }

    pub fn phase(&self) -> Phase {
        *self.phase.lock()
    }

    /// False, and nothing changes, unless it is in the phase `from`.
    pub fn advance(&self, from: Phase, to: Phase) -> bool {
        let mut phase = self.phase.lock();
        let is_there = *phase == from;
        if is_there {
            *phase = to;
        }
        is_there
    }
}
