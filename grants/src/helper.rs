//! Helper processes that answer their starter once, and then outlive it.

use std::fs::File;
use std::os::fd::AsFd;

use anyhow::Context;
use common::handshake;
use serde::de::DeserializeOwned;

use crate::fork::Fork;

/// Runs `work` in a detached fork of this process, and returns what it gives to [`handshake::answer`].
/// `ps` shows the helper as `rdmaproxy ROLE`.
pub fn start<T: DeserializeOwned>(
    role: &'static str,
    work: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<T> {
    let (ours, theirs) = handshake::pair()?;
    let null = File::options().write(true).open("/dev/null")?;
    let fork = Fork {
        role,
        stdin: theirs.as_fd(),
        stdout: null.as_fd(),
        stderr: null.as_fd(),
    };
    let in_helper = || {
        // The helper must not keep its starter's directory from being unmounted.
        std::env::set_current_dir("/")?;
        work()
    };
    fork.detached(in_helper)
        .with_context(|| format!("cannot start the {role}"))?;
    drop(theirs);
    Ok(handshake::await_answer(ours, role)?.0)
}
