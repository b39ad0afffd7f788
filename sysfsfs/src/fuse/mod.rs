//! Serves a [`View`], the filtered sysfs, as a read-only FUSE file system on one thread.

mod adapter;
mod inodes;

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use fuser::{BackgroundSession, Config, MountOption, Session, SessionACL};

use crate::{Error, View};
use adapter::Adapter;

/// Serves `view` until the file system is gone.
///
/// `fuse` is a `/dev/fuse` descriptor that the caller has mounted with `ro`, `allow_other` and
/// `default_permissions`, from this process's pid namespace. The mount's root is `/sys` itself.
pub fn serve(view: View, fuse: OwnedFd) -> Result<(), Error> {
    let session = Session::from_fd(Adapter::new(view), fuse, SessionACL::All, Config::default());
    match session.and_then(Session::run) {
        Err(error) if !is_disconnection(&error) => Err(Error::Serve(error)),
        _ => Ok(()),
    }
}

/// Whether `error` only means that the file system was unmounted before its first request, or that its
/// connection was aborted.
fn is_disconnection(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::NotConnected | io::ErrorKind::ConnectionAborted
    )
}

/// A mounted view, which a background thread serves. Dropping this unmounts it.
pub type Mounted = BackgroundSession;

/// Mounts `view` on `directory`. Users other than root need `fusermount3`, and get a mount
/// that only they can read.
pub fn mount(view: View, directory: &Path) -> Result<Mounted, Error> {
    let mut config = Config::default();
    config.mount_options = vec![
        MountOption::FSName("rdmaproxy".into()),
        MountOption::RO,
        MountOption::DefaultPermissions,
    ];
    if rustix::process::geteuid().is_root() {
        config.acl = SessionACL::All;
    }
    let session = Session::new(Adapter::new(view), directory, &config).and_then(Session::spawn);
    session.map_err(|cause| Error::Mount {
        path: directory.to_owned(),
        cause,
    })
}
