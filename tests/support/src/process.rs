//! A stand-in for an application, for the unit tests that use real ptrace.

#![allow(unsafe_code)]

use std::ffi::CStr;

use abi::arch::clone_sleeper;
use common::task::Task;
use linux_raw_sys::general::__kernel_timespec;

/// The device that stands for a node of the grant. The process has it open.
pub const NODE: &CStr = c"/dev/full";

/// How long the seed sleeps before it exits, as a `struct timespec`.
static SEED_LIFETIME: __kernel_timespec = __kernel_timespec {
    tv_sec: 600,
    tv_nsec: 0,
};

/// A forked process that does what the preload library does: it clones a *seed*, a child that shares its memory,
/// and reaps that child when it dies. It reaps nothing else. Dropping this kills the process and its children.
pub struct TestProcess {
    /// The process's directory in `/proc`.
    pub task: Task,
    /// The seed's id.
    pub seed: u32,
}

impl TestProcess {
    /// Forks the process, and waits for its seed.
    pub fn start() -> TestProcess {
        // SAFETY: the child makes only system calls and never returns, so it needs no lock that another thread
        // held at the fork. It blocks every signal before `clone_sleeper`, as that requires.
        let pid = unsafe {
            let pid = libc::fork();
            if pid == 0 {
                let mut all = std::mem::zeroed();
                libc::sigfillset(&mut all);
                libc::sigprocmask(libc::SIG_SETMASK, &all, std::ptr::null_mut());
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::setpgid(0, 0);
                // The process must not keep the pipes of other tests open.
                libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0);
                libc::open(NODE.as_ptr(), libc::O_RDONLY);
                let flags = (libc::CLONE_VM | libc::CLONE_UNTRACED) as usize;
                let seed = clone_sleeper(flags, &SEED_LIFETIME);
                libc::syscall(libc::SYS_wait4, seed, 0usize, libc::__WALL, 0usize);
                loop {
                    libc::pause();
                }
            }
            pid
        };
        let task = Task::open(crate::procfs(), pid.try_into().expect("the test can fork"))
            .expect("the child exists");
        crate::wait_until("the seed exists", || !task.children().is_empty());
        TestProcess {
            seed: task.children()[0],
            task,
        }
    }

    /// Sends SIGKILL to the process. It stays a zombie until this is dropped.
    pub fn kill(&self) {
        // SAFETY: the call takes no pointer, and the pid is that of an unreaped child.
        unsafe { libc::kill(self.task.tid.cast_signed(), libc::SIGKILL) };
    }
}

impl Drop for TestProcess {
    fn drop(&mut self) {
        self.kill();
        let pid = self.task.tid.cast_signed();
        // SAFETY: the process group is the unreaped child's own, and a null pointer asks for no status.
        unsafe {
            // A seed that was cloned a moment ago has not yet asked to die with its parent.
            libc::killpg(pid, libc::SIGKILL);
            libc::waitpid(pid, std::ptr::null_mut(), 0);
        }
    }
}
