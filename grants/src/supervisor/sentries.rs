//! Ends a gVisor sandbox whose worker has died.
//!
//! Only the worker can unpin a page before the sentry gives it to another process. Its userfaultfds lie in
//! the sentry's own descriptor table, so without it the sentry waits for good at the next such page.

use std::fs;

use crate::holders;

/// Kills each sentry among a grant's holders in which a program has ever used a device.
pub fn end_those_in_use(grant: &str, instance: &str) -> anyhow::Result<()> {
    for sentry in holders::all(grant, instance)? {
        if is_sentry(sentry.pid) && has_userfaultfd(sentry.pid) {
            sentry.kill();
            tracing::error!(
                "the worker has died, so its gVisor sandbox was ended: nothing else could keep a device \
                 from memory that the sandbox reuses; start the container again"
            );
        }
    }
    Ok(())
}

fn is_sentry(pid: u32) -> bool {
    fs::read(format!("/proc/{pid}/cmdline"))
        .is_ok_and(|words| words.starts_with(b"runsc-sandbox\0"))
}

fn has_userfaultfd(pid: u32) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten()
        .flatten();
    descriptors
        .filter_map(|entry| fs::read_link(entry.path()).ok())
        .any(|target| target.as_os_str() == "anon_inode:[userfaultfd]")
}
