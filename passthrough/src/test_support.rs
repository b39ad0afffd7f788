//! Helpers that the unit tests share.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use proxycore::Budget;
use proxycore::policy::{Limits, Resource};

/// Makes a budget that allows this many delegates.
pub fn budget_of(delegates: u64) -> Arc<Budget> {
    Budget::new(Limits([(Resource::Delegates, delegates)].into()))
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
