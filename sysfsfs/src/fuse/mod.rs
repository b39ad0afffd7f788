//! Serves a [`View`], the filtered sysfs, as a read-only FUSE file system on one thread.

mod adapter;
mod connection;
mod inodes;
mod resume;
mod state;

use std::io;
use std::path::Path;
use std::time::SystemTime;

use fuser::{BackgroundSession, Config, MountOption, Session, SessionACL};

use crate::{Error, View};
use adapter::Adapter;
pub use connection::{Connection, Endpoint};
use state::StateFile;

/// Serves `view` until the file system is gone, on a new thread that it waits for. It takes over the inodes, open
/// files and open directories of the connection's earlier servers, whose views must have been of the same tree.
///
/// This needs no privilege, and opens nothing outside the view's tree.
pub fn serve(view: View, endpoint: Endpoint) -> Result<(), Error> {
    match start_session(view, endpoint).and_then(Session::run) {
        Err(error) if !is_disconnection(&error) => Err(Error::Serve(error)),
        _ => Ok(()),
    }
}

/// Answers the kernel's INIT request, unless an earlier server has read it. If that one died before it replied,
/// the kernel fails every access with ECONNREFUSED, and nothing can change that.
fn start_session(view: View, endpoint: Endpoint) -> io::Result<Session<Adapter>> {
    let state = endpoint.state.map()?;
    let adapter = Adapter::new(
        view,
        endpoint.state.map()?,
        endpoint.mounted,
        endpoint.first_handle,
    );
    if state.init_was_read.get() != 0 {
        return endpoint.init.resume(adapter, endpoint.device);
    }
    // `fuser` allows id-mapping only if it knows that the mount has this option.
    let mut config = Config::default();
    config.mount_options = vec![MountOption::DefaultPermissions];
    // If the first request is not INIT, the state file was wrong. Correct it for the next server.
    Session::from_fd(adapter, endpoint.device, SessionACL::All, config)
        .inspect_err(|_| state.init_was_read.set(1))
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
    let session = StateFile::new().and_then(|file| {
        let adapter = Adapter::new(view, file.map()?, SystemTime::now(), 0);
        Session::new(adapter, directory, &config)?.spawn()
    });
    session.map_err(|cause| Error::Mount {
        path: directory.to_owned(),
        cause,
    })
}
