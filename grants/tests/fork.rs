//! Tests of forked helpers and supervisors. Only a process with a single thread may fork them, so this program runs
//! without the test harness, whose tests run on threads.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use anyhow::bail;
use common::handshake;
use grants::helper;
use grants::launch::{Lifetime, LogTarget, launch};
use proxycore::policy::Policy;
use rustix::process::{WaitOptions, wait};
use worker::{SeccompSource, Spec};

const TESTS: [(&str, fn()); 4] = [
    (
        "a_helper_is_detached_from_its_starter",
        a_helper_is_detached_from_its_starter,
    ),
    ("a_helper_has_its_own_title", a_helper_has_its_own_title),
    (
        "a_helper_that_ends_early_is_reported",
        a_helper_that_ends_early_is_reported,
    ),
    (
        "a_supervisor_that_cannot_start_says_why",
        a_supervisor_that_cannot_start_says_why,
    ),
];

/// Prints what the standard harness prints, and understands its `--list`, `--ignored` and name filter.
fn main() {
    let (flags, filters): (Vec<_>, Vec<_>) = std::env::args()
        .skip(1)
        .partition(|word| word.starts_with('-'));
    let has = |flag| flags.iter().any(|given| given == flag);
    for (name, test) in TESTS {
        if has("--ignored") {
            return;
        } else if has("--list") {
            println!("{name}: test");
        } else if filters.is_empty() || filters.iter().any(|filter| name.contains(filter)) {
            test();
            println!("test {name} ... ok");
        }
    }
}

/// Returns what `look` finds in a new helper.
fn in_helper<T: serde::Serialize + serde::de::DeserializeOwned>(
    look: impl FnOnce() -> anyhow::Result<T>,
) -> T {
    helper::start("test", || handshake::answer(look(), &[])).unwrap()
}

fn a_helper_is_detached_from_its_starter() {
    let file = File::open("/dev/null").unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    assert!(!in_helper(|| Ok(fs::exists(path)?)));
    assert_eq!(
        in_helper(|| Ok(std::env::current_dir()?)),
        PathBuf::from("/")
    );
    let session = || Ok(rustix::process::getsid(None)?.as_raw_pid());
    assert_ne!(in_helper(session), session().unwrap());
    assert_eq!(
        wait(WaitOptions::NOHANG).unwrap_err(),
        rustix::io::Errno::CHILD
    );
}

fn a_helper_has_its_own_title() {
    let read = |path| in_helper(|| Ok(fs::read_to_string(path)?));
    assert_eq!(read("/proc/self/comm"), "rdma-test\n");
    assert_eq!(read("/proc/self/cmdline"), "rdmaproxy\0test\0");
}

fn a_helper_that_ends_early_is_reported() {
    let failed = helper::start::<u32>("test", || bail!("no such link"));
    assert_eq!(failed.unwrap_err().to_string(), "no such link");
    let panicked = helper::start::<u32>("test", || panic!());
    assert_eq!(panicked.unwrap_err().to_string(), "the test did not start");
}

fn a_supervisor_that_cannot_start_says_why() {
    // A grant's name that is an absolute path puts its log there: in this case, beneath a regular file.
    let file = tempfile::NamedTempFile::new().unwrap();
    let name = format!("{}/job", file.path().display());
    let spec = Spec {
        sysfs_only: true,
        ..Spec::new(name, Vec::new(), Policy::default(), SeccompSource::Manual)
    };
    let error = launch(&spec, Lifetime::WhileMounted, LogTarget::GrantLog)
        .err()
        .unwrap();
    assert!(error.to_string().starts_with("cannot create "), "{error}");
}
