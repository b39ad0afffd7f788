//! Starts helper processes, which answer their starter once and then outlive it. An OCI hook uses one for work that
//! must go on after the hook has returned, such as giving network devices back to the host when the container ends.

use std::fs::File;
use std::os::fd::AsFd;

use anyhow::Context;
use common::fork::Fork;
use common::handshake;
use serde::de::DeserializeOwned;

/// Runs `work` in a detached fork of this process, and returns what `work` passes to [`handshake::answer`], or the
/// error with which it fails before that. `ps` shows the helper as `rdmaproxy ROLE`.
///
/// This process must have a single thread, and must not have built a tokio runtime if `work` builds one. `work` runs in
/// `/` with its output discarded, and cannot use any descriptor of this process. The wait for its answer has no time
/// limit, but fails if the helper dies.
pub fn start<T: DeserializeOwned>(
    role: &'static str,
    work: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<T> {
    let (ours, theirs) = common::packet::pair()?;
    let null = File::options().write(true).open("/dev/null")?;
    let fork = Fork {
        role,
        stdin: theirs.as_fd(),
        stdout: null.as_fd(),
        stderr: null.as_fd(),
        kept: Vec::new(),
    };
    let in_helper = || {
        // The helper must not keep its starter's working directory from being unmounted.
        std::env::set_current_dir("/")?;
        work()
    };
    fork.detached(in_helper)
        .with_context(|| format!("cannot start the {role}"))?;
    drop(theirs);
    Ok(handshake::await_answer(ours, role)?.0)
}
