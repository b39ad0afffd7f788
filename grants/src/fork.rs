//! Runs a part of this program in a copy of this process, which is much quicker than loading it again.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::time::Duration;

use common::log;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::ForkResult;
use rustix::process::{
    Pid, VirtualMemoryMapAddress, WaitOptions, set_virtual_memory_map_address, waitpid,
};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

/// A copy has no descriptor but its standard ones.
pub struct Fork<'a> {
    /// `ps` shows `rdmaproxy ROLE`, or `rdma-ROLE`.
    pub role: &'static str,
    pub stdin: BorrowedFd<'a>,
    pub stdout: BorrowedFd<'a>,
    pub stderr: BorrowedFd<'a>,
}

/// Fails if this process has other threads, whose locks a fork would inherit.
fn require_one_thread() -> io::Result<()> {
    // A thread that has been joined stays listed for a moment.
    for _ in 0..10_000 {
        // The directory has a link for each thread, besides the usual two.
        if std::fs::metadata("/proc/self/task")?.nlink() == 3 {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Err(io::Error::other("a process with threads cannot be forked"))
}

impl Fork<'_> {
    pub fn child(self, work: impl FnOnce() -> anyhow::Result<()>) -> io::Result<Pid> {
        split(|| self.run(work))
    }

    /// A grandchild, in a session of its own.
    pub fn detached(self, work: impl FnOnce() -> anyhow::Result<()>) -> io::Result<()> {
        let child = split(|| {
            rustix::process::setsid()?;
            Ok(self.child(work).map(drop)?)
        })?;
        // With SIGCHLD ignored there is no status. A grandchild that is missing does not answer.
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
        Ok(())
    }

    fn run(self, work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
        dup2_stdin(self.stdin)?;
        dup2_stdout(self.stdout)?;
        dup2_stderr(self.stderr)?;
        close_other_descriptors()?;
        reset_signals()?;
        // A name is a courtesy.
        let _ = rename(self.role);
        work()
    }
}

/// The child runs `work` and exits. It never returns to its caller, whose values are the parent's to drop.
#[allow(unsafe_code)]
fn split(work: impl FnOnce() -> anyhow::Result<()>) -> io::Result<Pid> {
    require_one_thread()?;
    // SAFETY: this is the only thread.
    if let ForkResult::Parent { child } = unsafe { nix::unistd::fork() }? {
        return Ok(Pid::from_raw(child.as_raw()).expect("a child has a pid"));
    }
    let reported = || work().inspect_err(log::failure).is_ok();
    let has_worked = catch_unwind(AssertUnwindSafe(reported)).unwrap_or(false);
    // SAFETY: takes no pointer.
    unsafe { libc::_exit((!has_worked).into()) }
}

#[allow(unsafe_code)]
fn close_other_descriptors() -> io::Result<()> {
    // SAFETY: their owners are in frames that a child never returns to.
    match unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// With `SIGCHLD` ignored, a supervisor would not learn how its worker ended.
#[allow(unsafe_code)]
fn reset_signals() -> nix::Result<()> {
    // SAFETY: no handler is installed.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    SigSet::empty().thread_set_mask()
}

/// Sets the name and the command line that `ps` shows. The latter takes `CAP_SYS_RESOURCE`.
#[allow(unsafe_code)]
fn rename(role: &str) -> anyhow::Result<()> {
    rustix::thread::set_name(&std::ffi::CString::new(format!("rdma-{role}"))?)?;
    let line = format!("rdmaproxy\0{role}\0")
        .leak()
        .as_bytes()
        .as_ptr_range();
    // SAFETY: the kernel only reads this range, for `/proc/PID/cmdline`, and it is never freed.
    let set = |field, address: *const u8| unsafe {
        set_virtual_memory_map_address(field, NonNull::new(address.cast_mut().cast()))
    };
    // The start may never lie past the end, so which of them can move first depends on where the old line is.
    let _ = set(VirtualMemoryMapAddress::ArgStart, line.start);
    set(VirtualMemoryMapAddress::ArgEnd, line.end)?;
    Ok(set(VirtualMemoryMapAddress::ArgStart, line.start)?)
}
