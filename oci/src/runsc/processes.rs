//! Finds and pauses a gofer: the process with which runsc serves a container's files to gVisor's kernel.

use std::os::unix::process::parent_id;

use grants::holders::{Process, has_argv0};
use rustix::process::Signal;

/// Finds the gofer among the children of this process's parent. Call this from a hook, whose parent is runsc. A
/// container with no files to serve has no gofer. The result is also `None` if `/proc` cannot be read.
pub fn find_gofer() -> Option<Process> {
    let runsc = procfs::process::Process::new(parent_id().cast_signed()).ok()?;
    let threads = runsc.tasks().ok()?.flatten();
    let mut children = threads.flat_map(|thread| thread.children().unwrap_or_default());
    Process::of(children.find(|pid| has_argv0(*pid, "runsc-gofer"))?).ok()
}

/// A guard that keeps a process stopped, and sends it `SIGCONT` when dropped.
pub struct StoppedProcess(Process);

impl StoppedProcess {
    /// Sends the process `SIGSTOP`.
    pub fn new(process: Process) -> StoppedProcess {
        process.signal(Signal::STOP);
        StoppedProcess(process)
    }
}

impl Drop for StoppedProcess {
    fn drop(&mut self) {
        self.0.signal(Signal::CONT);
    }
}
