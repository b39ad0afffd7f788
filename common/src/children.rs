//! Waits for this process's children to end, and continues any that stays stopped.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, wait};

/// How long a child may stay stopped before it is sent `SIGCONT`. A process that closes one of our device nodes waits
/// for the processes that serve it, and cannot be killed meanwhile.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Waits until any child ends, and reaps it. Fails with `ECHILD` if there is none.
pub fn next_exit() -> io::Result<(Pid, WaitStatus)> {
    let mut stopped_since = HashMap::new();
    loop {
        let mut options = WaitOptions::UNTRACED | WaitOptions::CONTINUED;
        options.set(WaitOptions::NOHANG, !stopped_since.is_empty());
        match rustix::io::retry_on_intr(|| wait(options))? {
            Some((child, status)) if status.stopped() => {
                _ = stopped_since.insert(child, Instant::now())
            }
            Some((child, status)) if status.continued() => _ = stopped_since.remove(&child),
            Some(ended) => {
                // The kernel reports a stop only once, so a later call would not know of these.
                stopped_since
                    .into_keys()
                    .for_each(|child| _ = kill_process(child, Signal::CONT));
                return Ok(ended);
            }
            None => std::thread::sleep(Duration::from_millis(100)),
        }
        for (child, _) in stopped_since.extract_if(|_, since| since.elapsed() > STOP_TIMEOUT) {
            tracing::warn!(
                "process {child} of the worker has been stopped for {STOP_TIMEOUT:?}; continuing it, since its sandbox waits"
            );
            let _ = kill_process(child, Signal::CONT);
        }
    }
}

/// Completes "the process ..." with how it failed. Returns `None` if it exited with status 0.
pub fn describe_failure(status: WaitStatus) -> Option<String> {
    Some(match status.terminating_signal() {
        Some(libc::SIGKILL) => {
            "was killed by SIGKILL, which the kernel also sends when memory runs out".to_owned()
        }
        Some(signal) => format!("died of signal {signal}"),
        None => format!(
            "exited with status {}",
            status.exit_status().filter(|status| *status != 0)?
        ),
    })
}
