//! Runs a closure in a forked copy of this process, which is much quicker than executing the program again. Workers
//! (which serve a sandbox's RDMA calls), their supervisors, and the hooks' helpers all start this way.
//!
//! The copy inherits all memory, but only the descriptors that it is given. So it must not use another that the parent
//! opened, whether the closure captured it or a static holds it. For example, tokio keeps its signal pipe in a static:
//! a process that has built a tokio runtime cannot fork a copy that builds another.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use anyhow::{Context, anyhow};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::ForkResult;
use procfs::FromRead;
use procfs::process::Stat;
use rustix::process::{Pid, PrctlMmMap, WaitOptions, configure_virtual_memory_map, waitpid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use crate::{handshake, log};

/// The name and the descriptors of a process that is to be forked. All other descriptors are closed in it.
pub struct Fork<'a> {
    /// The process's job. `ps` shows the command line `rdmaproxy ROLE` and the name `rdma-ROLE`.
    pub role: &'static str,
    /// Its standard input: the [`handshake`] socket on which its starter waits for an answer.
    pub stdin: BorrowedFd<'a>,
    /// Its standard output.
    pub stdout: BorrowedFd<'a>,
    /// Its standard error, which receives its log messages.
    pub stderr: BorrowedFd<'a>,
    /// The numbers of the further descriptors that it keeps. They are no borrows, so that its work can own them.
    pub kept: Vec<RawFd>,
}

/// Fails if this process still has other threads after about ten seconds. A fork would inherit the locks that they
/// hold.
fn require_one_thread() -> io::Result<()> {
    // A thread that has been joined stays listed for a moment.
    for _ in 0..10_000 {
        // The directory's link count is two plus the number of threads.
        if std::fs::metadata("/proc/self/task")?.nlink() == 3 {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Err(io::Error::other("a process with threads cannot be forked"))
}

impl Fork<'_> {
    /// Runs `work` in a child, and returns its pid for the caller to reap. If `work` fails, the error is logged and
    /// sent as the answer, and the child exits with status 1.
    pub fn child(self, work: impl FnOnce() -> anyhow::Result<()>) -> io::Result<Pid> {
        fork_and_exit(|| {
            self.run(work).inspect_err(|error| {
                // Standard error may be `/dev/null`, so send the cause to the starter too. If the starter already
                // has its answer, this one fails or is never read.
                let _ = handshake::answer::<()>(Err(anyhow!("{error:#}")), &[]);
            })
        })
    }

    /// Runs `work` as [`Fork::child`] does, but in an orphaned grandchild in a new session. This process is left
    /// with no child, which matters when it goes on to execute a program that calls `wait`.
    pub fn detached(self, work: impl FnOnce() -> anyhow::Result<()>) -> io::Result<()> {
        let child = fork_and_exit(|| {
            rustix::process::setsid()?;
            Ok(self.child(work).map(drop)?)
        })?;
        // Reap the intermediate child. Its status is not available if SIGCHLD is ignored, and is not needed: if the
        // second fork failed, the starter finds the socket closed.
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
        Ok(())
    }

    /// Sets up the new process, and runs `work` in it.
    fn run(self, work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
        dup2_stdin(self.stdin)?;
        dup2_stdout(self.stdout)?;
        dup2_stderr(self.stderr)?;
        close_other_descriptors(self.kept)?;
        reset_signals()?;
        // The title is only for `ps`, so a failure to set it is ignored.
        let _ = set_process_title(self.role);
        work()
    }
}

/// Forks, and returns the child's pid. The child runs `work` and exits. It never returns or unwinds into the
/// caller, so it runs none of the parent's destructors, such as that of a lock.
#[allow(unsafe_code)]
fn fork_and_exit(work: impl FnOnce() -> anyhow::Result<()>) -> io::Result<Pid> {
    require_one_thread()?;
    // SAFETY: this is the only thread, so the child inherits no lock that another thread holds.
    if let ForkResult::Parent { child } = unsafe { nix::unistd::fork() }? {
        return Ok(Pid::from_raw(child.as_raw()).expect("a child has a pid"));
    }
    let reported = || work().inspect_err(log::failure).is_ok();
    let succeeded = catch_unwind(AssertUnwindSafe(reported)).unwrap_or(false);
    // SAFETY: `_exit` has no preconditions. Unlike `exit`, it does not flush the parent's buffers a second time.
    unsafe { libc::_exit((!succeeded).into()) }
}

/// Closes every descriptor above standard error, except those in `kept`.
#[allow(unsafe_code)]
fn close_other_descriptors(mut kept: Vec<RawFd>) -> io::Result<()> {
    kept.extend([libc::STDERR_FILENO, RawFd::MAX]);
    kept.sort_unstable();
    for pair in kept.windows(2).filter(|pair| pair[0] + 1 < pair[1]) {
        // SAFETY: the values that own these descriptors are the parent's, which the child neither uses nor drops.
        if unsafe { libc::syscall(libc::SYS_close_range, pair[0] + 1, pair[1] - 1, 0) } != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// Unblocks all signals, and restores the default for `SIGCHLD`. If that stayed ignored, a supervisor would not
/// learn how its worker ended.
#[allow(unsafe_code)]
fn reset_signals() -> nix::Result<()> {
    // SAFETY: the default disposition runs no handler.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    SigSet::empty().thread_set_mask()
}

/// Sets the name and the command line that `ps` shows.
#[allow(unsafe_code)]
fn set_process_title(role: &str) -> anyhow::Result<()> {
    rustix::thread::set_name(&std::ffi::CString::new(format!("rdma-{role}"))?)?;
    let stat = Stat::from_file("/proc/self/stat")?;
    let known = |address: Option<u64>| address.context("/proc/self/stat lacks an address");
    let line = format!("rdmaproxy\0{role}\0")
        .leak()
        .as_bytes()
        .as_ptr_range();
    // `PR_SET_MM_MAP` moves both ends of the command line at once. If they moved one at a time, any user could
    // read the memory between the old line and the new from `/proc/PID/cmdline`. The other fields keep their values.
    let map = PrctlMmMap {
        arg_start: line.start.addr() as u64,
        arg_end: line.end.addr() as u64,
        start_code: stat.startcode,
        end_code: stat.endcode,
        start_data: known(stat.start_data)?,
        end_data: known(stat.end_data)?,
        start_stack: stat.startstack,
        env_start: known(stat.env_start)?,
        env_end: known(stat.env_end)?,
        start_brk: known(stat.start_brk)?,
        // SAFETY: an increment of zero only reads the program break.
        brk: unsafe { libc::sbrk(0) }.addr() as u64,
        auxv: std::ptr::null_mut(),
        auxv_size: 0,
        // -1 leaves `/proc/self/exe` as it is.
        exe_fd: -1,
    };
    // SAFETY: the line is never freed. The break is still current, since this is the only thread and it has
    // allocated nothing since reading it.
    Ok(unsafe { configure_virtual_memory_map(&map) }?)
}
