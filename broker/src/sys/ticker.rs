//! A timer that interrupts one thread's waits at a fixed interval. `waitid` has no timeout of its own.

use std::io;
use std::time::Duration;

use nix::sys::signal::{
    SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

/// The time between two ticks.
pub const TICK: Duration = Duration::from_millis(25);

/// Makes a tick do nothing but fail a wait with `EINTR`. Call this before any [`Ticker`] starts.
pub fn handle_ticks() -> io::Result<()> {
    extern "C" fn ignore(_: libc::c_int) {}
    let action = SigAction::new(
        SigHandler::Handler(ignore),
        SaFlags::empty(),
        SigSet::empty(),
    );
    // SAFETY: the handler does nothing.
    unsafe { sigaction(Signal::SIGALRM, &action) }?;
    Ok(())
}

/// The timer of the thread that made it. It is left running between requests that follow each other closely, so that
/// those make no system call for it.
pub struct Ticker {
    timer: Timer,
    is_running: bool,
}

impl Ticker {
    /// Makes a stopped timer for this thread.
    pub fn new() -> io::Result<Ticker> {
        let thread_id = nix::unistd::gettid().as_raw();
        let event = SigEvent::new(SigevNotify::SigevThreadId {
            signal: Signal::SIGALRM,
            thread_id,
            si_value: 0,
        });
        Ok(Ticker {
            timer: Timer::new(ClockId::CLOCK_MONOTONIC, event)?,
            is_running: false,
        })
    }

    /// Starts or stops the ticks.
    pub fn run(&mut self, is_running: bool) {
        if std::mem::replace(&mut self.is_running, is_running) != is_running {
            let interval = if is_running { TICK } else { Duration::ZERO };
            // This fails only for a time that is out of range.
            let _ = self.timer.set(
                Expiration::Interval(interval.into()),
                TimerSetTimeFlags::empty(),
            );
        }
    }
}
