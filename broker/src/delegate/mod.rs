//! A delegate: a task that shares an application's address space, and makes only the system calls that the broker
//! dictates.
//!
//! The kernel pins the memory of the task that makes a verbs call, and charges that task's cgroup. The sandbox must
//! never hold the real device's open file, so a delegate makes such calls for it. The kernel takes ptrace requests only
//! from the thread that attached, so each delegate has a thread and a channel of its own.

mod calls;
mod origin;
mod sealed_loop;
#[cfg(test)]
mod tests;
mod tracee;
mod zombies;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use common::task::pid;
use common::threads::small_thread;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::channel::{Channel, Received};
use crate::message::Request;
use crate::sys::ticker::Ticker;
use crate::tasks::Tasks;
use crate::{Config, Error};
use calls::{Delegate, is_abandoned};
pub use origin::Origin;
use tracee::Tracee;
pub use zombies::ZombieReaper;

/// How often an idle delegate's thread checks whether the application has called `exec`, which no event announces.
const EXEC_CHECK_INTERVAL: Timespec = Timespec {
    tv_sec: 2,
    tv_nsec: 0,
};

/// Clones a delegate from `origin`, answers the request that asked for it, and then carries out the channel's requests.
/// Returns once the delegate has died. It is killed when the channel is closed, and when its application has gone.
pub fn serve(
    config: &Config,
    tasks: &Tasks,
    reaper: &Arc<ZombieReaper>,
    channel: &Channel,
    origin: &Origin,
) {
    let _ = rustix::thread::set_name(c"tracer");
    let start = || {
        let process = pidfd_open(pid(origin.process())?, PidfdFlags::empty())?;
        let mut ticker = Ticker::new()?;
        ticker.run(true);
        Ok((process, ticker, origin.clone_task(config, reaper, channel)?))
    };
    let (process_pidfd, mut ticker, (mut tracee, sandbox_pid)) = match start() {
        Ok(started) => started,
        Err(error) => return channel.reply(Err(error)),
    };
    let application = Application {
        process: origin.process(),
        process_pidfd,
        channel,
        config,
    };
    match Delegate::new(config, tasks, &mut tracee, application.process, sandbox_pid) {
        Ok((delegate, reply)) => {
            channel.reply(Ok(reply));
            application.carry_out_requests(delegate, &mut ticker);
        }
        Err(error) => channel.reply(Err(error)),
    }
    channel.stop_receiving();
    ticker.run(false);
    origin.end(tracee, sandbox_pid, reaper);
}

/// The process that a delegate works for, and the delegate's channel.
struct Application<'a> {
    process: u32,
    /// A pidfd for that process, which becomes readable when it exits.
    process_pidfd: OwnedFd,
    channel: &'a Channel,
    config: &'a Config,
}

impl Application<'_> {
    /// Carries out requests until the delegate is of no more use.
    fn carry_out_requests(&self, mut delegate: Delegate<'_, '_>, ticker: &mut Ticker) {
        while self.await_request(delegate.tracee, || ticker.run(false))
            && let Some(received) = self.channel.receive(&mut [])
        {
            ticker.run(true);
            let received = received.inspect(Received::follow_sender);
            let is_release = matches!(
                received,
                Ok(Received {
                    request: Request::Release { .. },
                    ..
                })
            );
            let result = received.and_then(|received| delegate.carry_out(received));
            let is_released = is_release && result.is_ok();
            let must_end = !matches!(result, Ok(_) | Err(Error::Frozen | Error::Unfit));
            self.channel.reply(result);
            if is_released {
                ticker.run(false);
                return self.supervise_released(delegate.tracee);
            } else if must_end {
                return;
            }
            delegate.tracee.resume();
        }
    }

    /// Keeps a released task running until it ends. This thread blocks in `waitid` for that, so a second one kills the
    /// task when the channel or the application has gone.
    fn supervise_released(&self, tracee: &Tracee<'_>) {
        let kill = || _ = pidfd_send_signal(&*tracee.pidfd, Signal::KILL);
        std::thread::scope(|threads| {
            let kill_when_abandoned = || {
                self.await_request(tracee, || ());
                kill();
            };
            if small_thread("tracer", 128)
                .spawn_scoped(threads, kill_when_abandoned)
                .is_ok()
            {
                tracee.keep_running();
            }
            kill();
        });
    }

    /// Waits until the channel can be read, and calls `on_tick` if a tick comes first. Returns false if instead the
    /// delegate has died, or its application has exited or executed another program.
    fn await_request(&self, tracee: &Tracee<'_>, mut on_tick: impl FnMut()) -> bool {
        loop {
            let sources = [&self.channel.0, &*tracee.pidfd, &self.process_pidfd];
            let mut polled = sources.map(|source| PollFd::new(source, PollFlags::IN));
            match poll(&mut polled, Some(&EXEC_CHECK_INTERVAL)) {
                Err(Errno::INTR) => on_tick(),
                Ok(0) if !is_abandoned(self.config, tracee, self.process) => {}
                result => return result == Ok(1) && !polled[0].revents().is_empty(),
            }
        }
    }
}
