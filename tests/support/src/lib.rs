//! What the unit tests of several crates share: a process to trace, waiting, and skipping.

mod config;
mod process;

use std::io::Write;
use std::time::{Duration, Instant};

pub use process::{NODE, TestProcess};

/// Opens this machine's `/proc`.
pub fn procfs() -> std::os::fd::OwnedFd {
    std::fs::File::open("/proc")
        .expect("the tests need /proc")
        .into()
}

/// Polls until `condition` holds. The deadline is there only to turn a hang into a failure.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Reports that the current test cannot run on this machine. With `CI=true` that fails the test.
pub fn report_skip(reason: &str) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    let is_ci = std::env::var("CI").is_ok_and(|value| value == "true");
    assert!(!is_ci, "{test} cannot run: {reason}");
    // The harness captures `eprintln!`, but not a write to the handle.
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {reason}");
}

/// Whether this process may take over another's tasks, as the broker does. If not, this reports a skip.
pub fn may_hold_delegates() -> bool {
    use rustix::thread::{CapabilitySet, capabilities};
    let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::SYS_PTRACE;
    let is_unfiltered = common::proc_status::ProcStatus::of("self")
        .is_ok_and(|it| it.field("Seccomp") == Some("0"));
    let may = is_unfiltered && capabilities(None).is_ok_and(|sets| sets.effective.contains(needed));
    if !may {
        report_skip("it takes root, with no seccomp filter");
    }
    may
}
