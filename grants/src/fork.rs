//! Runs a part of this program in a copy of this process, which is much quicker than loading it again.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::panic::{AssertUnwindSafe, catch_unwind};

use common::log;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::ForkResult;
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use crate::proc_stat::{self, ARGUMENTS_END, ARGUMENTS_START};

/// A copy has no descriptor but its standard ones.
pub struct Fork<'a> {
    /// `ps` shows `rdmaproxy ROLE`, or `rdma-ROLE`.
    pub role: &'static str,
    pub stdin: BorrowedFd<'a>,
    pub stdout: BorrowedFd<'a>,
    pub stderr: BorrowedFd<'a>,
}

/// A copy of a process with other threads would inherit the locks that those hold.
pub fn is_possible() -> bool {
    std::fs::metadata("/proc/self/task").is_ok_and(|threads| threads.nlink() == 3)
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
    if !is_possible() {
        return Err(io::Error::other("a process with threads cannot be copied"));
    }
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

/// Overwrites the command line, as far as it has room.
fn rename(role: &str) -> anyhow::Result<()> {
    rustix::thread::set_name(&std::ffi::CString::new(format!("rdma-{role}"))?)?;
    if let Some([start, end]) = proc_stat::read("self", [ARGUMENTS_START, ARGUMENTS_END]) {
        let mut line = format!("rdmaproxy\0{role}").into_bytes();
        line.resize(end.saturating_sub(start + 1) as usize, 0);
        let memory = File::options().write(true).open("/proc/self/mem")?;
        memory.write_all_at(&line, start)?;
    }
    Ok(())
}
