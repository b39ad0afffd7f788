//! Skips a test that this machine cannot run, and says so. With `CI=true` the test fails instead.

use std::io::Write;
use std::path::Path;
use std::sync::LazyLock;

use fuser::{Config, Filesystem, Session};

/// Returns from the calling test unless the requirement, such as `fuse()`, is met.
macro_rules! require {
    ($requirement:expr) => {
        if let Err(reason) = $requirement {
            return $crate::requirements::skip(&reason);
        }
    };
}
pub(crate) use require;

/// Reports that the current test is skipped, or fails it in CI.
pub fn skip(reason: &str) {
    let is_ci = std::env::var_os("CI").is_some_and(|value| value == "true");
    assert!(!is_ci, "this test cannot run, and CI=true: {reason}");
    let thread = std::thread::current();
    let line = format!("SKIPPED {}: {reason}\n", thread.name().unwrap_or("a test"));
    // The test harness captures `eprintln!`, but not a direct write.
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Checks that this user can mount FUSE. It mounts an empty file system rather than a view, so that a bug in
/// the view fails the tests instead of skipping them.
pub fn fuse() -> Result<(), String> {
    struct Empty;
    impl Filesystem for Empty {}

    static RESULT: LazyLock<Result<(), String>> = LazyLock::new(|| {
        let directory = tempfile::tempdir().unwrap();
        let session = Session::new(Empty, directory.path(), &Config::default());
        session.map(drop).map_err(|error| {
            let cause = error.to_string();
            format!(
                "cannot mount FUSE (this needs /dev/fuse, and root or fusermount3): {}",
                cause.trim()
            )
        })
    });
    RESULT.clone()
}

/// Checks that `/sys` is a Linux sysfs with the CPU bus, which some sandboxes lack.
pub fn host_sysfs() -> Result<(), String> {
    let file = "/sys/bus/cpu/drivers_probe";
    Path::new(file)
        .exists()
        .then_some(())
        .ok_or_else(|| format!("{file} does not exist"))
}
