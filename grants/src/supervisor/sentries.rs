//! Kills a gVisor sandbox whose worker, the host process that serves its RDMA calls, has died. What is killed is the
//! sentry, gVisor's kernel process. It is found among the holders, the processes that are on record as keeping the
//! sandbox's grant of devices alive.
//!
//! Before the sentry gives a page to another process, a device's access to that page must be revoked, and only the
//! worker can do that. The worker makes the sentry wait for this with userfaultfds, which are in the sentry's own
//! descriptor table and so survive the worker. With the worker gone, the sentry would wait for ever at the next such
//! page.

use procfs::process::{FDTarget, Process};

use crate::holders;

/// Kills each sentry among a grant's holders that has a userfaultfd, which shows that a program in it has used a
/// device.
pub fn kill_those_in_use(grant: &str, instance: &str) -> anyhow::Result<()> {
    for sentry in holders::all(grant, instance)? {
        if holders::is_sentry(sentry.pid) && has_anon_inode(sentry.pid, "[userfaultfd]") {
            sentry.signal(rustix::process::Signal::KILL);
            tracing::error!(
                "the worker has died, so its gVisor sandbox was ended: nothing else could keep a device \
                 from memory that the sandbox reuses; start the container again"
            );
        }
    }
    Ok(())
}

/// Returns whether a process has a descriptor for an anonymous inode of the type `kind`.
fn has_anon_inode(pid: u32, kind: &str) -> bool {
    let descriptors = Process::new(pid.cast_signed()).and_then(|process| process.fd());
    (descriptors.into_iter().flatten().flatten())
        .any(|fd| matches!(fd.target, FDTarget::AnonInode(name) if name == kind))
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    use rustix::event::{EventfdFlags, eventfd};

    use super::*;

    #[test]
    fn a_path_that_is_not_utf8_hides_no_later_descriptor() {
        let directory = tempfile::tempdir().unwrap();
        let _file =
            std::fs::File::create(directory.path().join(OsStr::from_bytes(b"\xff"))).unwrap();
        let _event = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
        assert!(has_anon_inode(std::process::id(), "[eventfd]"));
        assert!(!has_anon_inode(std::process::id(), "[userfaultfd]"));
    }
}
