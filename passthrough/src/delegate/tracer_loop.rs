//! The loop that a tracer thread runs: it takes commands from this process's other threads, and has its one task carry
//! them out.
//!
//! The task is a delegate, which shares an application's address space. The loop ends when the task dies, or
//! when the application's process exits or executes another program.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender};
use proxycore::Charge;
use proxycore::doorbells::RingerStart;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::task_handle::TaskHandle;
use super::tracee::{NoResult, Tracee};

/// How often an idle loop checks whether the application has called `exec`, which no event announces.
const EXEC_CHECK_INTERVAL: Timespec = Timespec {
    tv_sec: 2,
    tv_nsec: 0,
};

/// What a tracer thread is asked to have its task do.
pub enum TracerCommand {
    /// Make the system call with this number and these arguments.
    Syscall(i64, [u64; 6]),
    /// Run the sandbox's own code from now on, as a ringer: a task whose seccomp filter lets it only ring doorbells.
    Release(RingerStart),
}

/// The tracer thread's ends of its channels. Dropping it closes `results`, which tells the other threads that
/// the task has gone.
pub struct TracerLoop {
    /// The id of the application's process.
    pub process: u32,
    /// A pidfd for that process, which becomes readable when it exits.
    pub process_pidfd: OwnedFd,
    /// An eventfd that is written after each command, since a channel cannot be polled beside the pidfds.
    pub wakeup: Arc<OwnedFd>,
    /// The commands, one at a time.
    pub commands: Receiver<TracerCommand>,
    /// The delegate's share of the sandbox's limit on delegates. It is held here, so that a task that will not die
    /// still counts against the limit.
    pub _charge: Charge,
    /// Takes the result or negated errno of each command that was not withdrawn.
    pub results: Sender<i64>,
}

impl TracerLoop {
    /// Carries out commands until the task is of no more use, and then kills and reaps it.
    pub fn run(&self, mut task: Tracee) {
        while let Some(command) = self.next_command(&task.handle) {
            let result = match command {
                TracerCommand::Syscall(number, arguments) => task.syscall(number, arguments),
                TracerCommand::Release(start) => match task.release(start) {
                    Ok(()) => return self.supervise_released(&task),
                    Err(why) => Err(why),
                },
            };
            match result {
                Ok(result) => {
                    let _ = self.results.send(result);
                    task.resume();
                }
                Err(NoResult::Withdrawn) => {}
                Err(NoResult::Lost) => return,
            }
        }
    }

    /// Keeps a released task running until it ends. This thread blocks in `waitid` for that, so a second thread
    /// kills the task when the application's process has gone.
    fn supervise_released(&self, task: &Tracee) {
        std::thread::scope(|threads| {
            let kill_when_abandoned = || {
                self.next_command(&task.handle);
                task.handle.kill();
            };
            let thread = common::threads::small_thread("tracer", 128);
            if thread.spawn_scoped(threads, kill_when_abandoned).is_ok() {
                // This is the result of the `Release` command: success.
                let _ = self.results.send(0);
                task.keep_running();
                task.handle.kill();
            }
        });
    }

    /// Waits for a command. Returns `None` once the task has died or the application's process has left it.
    fn next_command(&self, task: &TaskHandle) -> Option<TracerCommand> {
        loop {
            let mut polled = [&*self.wakeup, &task.pidfd, &self.process_pidfd]
                .map(|source| PollFd::new(source, PollFlags::IN));
            let ready = poll(&mut polled, Some(&EXEC_CHECK_INTERVAL));
            let [woken, died, exited] = polled.map(|source| !source.revents().is_empty());
            if died || exited || (ready == Ok(0) && task.is_abandoned_by(self.process)) {
                return None;
            }
            if woken {
                let _ = rustix::io::read(&*self.wakeup, &mut [0; 8]);
                return self.commands.try_recv().ok();
            }
        }
    }
}
