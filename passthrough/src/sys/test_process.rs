//! A stand-in for an application, for the unit tests that use real ptrace.

use abi::arch::clone_sleeper;
use linux_raw_sys::general::__kernel_timespec;

/// How long the seed sleeps before it exits, as a `struct timespec`.
static SEED_LIFETIME: __kernel_timespec = __kernel_timespec {
    tv_sec: 600,
    tv_nsec: 0,
};

/// A forked process that does what the preload library does: it clones a *seed*, a child that shares its memory,
/// and reaps that child when it dies. It reaps nothing else. Dropping this kills the process and its children.
pub struct TestProcess {
    /// The process's id.
    pub pid: u32,
}

impl TestProcess {
    /// Forks the process. Its seed appears a moment later, as its only child.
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
                let flags = (libc::CLONE_VM | libc::CLONE_UNTRACED) as usize;
                let seed = clone_sleeper(flags, &SEED_LIFETIME);
                libc::syscall(libc::SYS_wait4, seed, 0usize, libc::__WALL, 0usize);
                loop {
                    libc::pause();
                }
            }
            pid
        };
        TestProcess {
            pid: pid.try_into().expect("the test can fork"),
        }
    }

    /// Sends SIGKILL to the process. It stays a zombie until this is dropped.
    pub fn kill(&self) {
        // SAFETY: the call takes no pointer, and the pid is that of an unreaped child.
        unsafe { libc::kill(self.pid.cast_signed(), libc::SIGKILL) };
    }
}

impl Drop for TestProcess {
    fn drop(&mut self) {
        self.kill();
        let pid = self.pid.cast_signed();
        // SAFETY: the process group is the unreaped child's own, and a null pointer asks for no status.
        unsafe {
            // A seed that was cloned a moment ago has not yet asked to die with its parent.
            libc::killpg(pid, libc::SIGKILL);
            libc::waitpid(pid, std::ptr::null_mut(), 0);
        }
    }
}
