//! The Unix sockets on which running workers, the processes that serve sandboxes, answer `rdmaproxy status`.
//!
//! Each is named `INSTANCE.PID.sock`, after its worker's unique id and process id, in a directory that only root may
//! enter. A worker does not remove its socket when it ends; [`clear_stale`] does.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::Context;
use common::{RUN_DIRECTORY, files};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};

/// The directory that holds the sockets.
pub fn directory() -> PathBuf {
    Path::new(RUN_DIRECTORY).join("workers")
}

/// In a worker, creates its socket, and the directory if need be. Also removes stale sockets.
pub(crate) fn listen(instance: &str) -> anyhow::Result<UnixListener> {
    let directory = directory();
    let path = directory.join(format!("{instance}.{}.sock", std::process::id()));
    let create = || {
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o755).create(RUN_DIRECTORY)?;
        builder.mode(0o700).create(&directory)?;
        fs::set_permissions(&directory, Permissions::from_mode(0o700))?;
        // The socket gets its name only once it listens. Until then it would look stale, and could be removed.
        let unfinished = path.with_extension("new");
        let listener = UnixListener::bind(&unfinished)?;
        fs::rename(&unfinished, &path)?;
        io::Result::Ok(listener)
    };
    clear_stale();
    create().with_context(|| format!("cannot create {}", path.display()))
}

/// A socket file in [`directory`]. Its worker may have ended.
pub struct StatusSocket {
    path: PathBuf,
    /// The worker's unique id.
    pub instance: String,
    /// The worker's process id, in its own pid namespace.
    pub pid: u32,
}

impl StatusSocket {
    /// Lists the sockets, stale ones included.
    pub fn all() -> io::Result<Vec<StatusSocket>> {
        let entries = fs::read_dir(directory())?.flatten();
        Ok(entries
            .filter_map(|it| StatusSocket::at(it.path()))
            .collect())
    }

    /// Parses the name of a socket file. Returns `None` for any other file.
    fn at(path: PathBuf) -> Option<StatusSocket> {
        let name = path.file_name()?.to_str()?.strip_suffix(".sock")?;
        let (instance, pid) = name.rsplit_once('.')?;
        let (instance, pid) = (instance.to_owned(), pid.parse().ok()?);
        Some(StatusSocket {
            path,
            instance,
            pid,
        })
    }

    /// Whether the socket's worker has ended.
    ///
    /// The probe connects a datagram socket. That fails with `EPROTOTYPE` if a stream socket listens there, so a live
    /// worker is not even woken.
    pub fn is_stale(&self) -> bool {
        let probe = UnixDatagram::unbound().and_then(|probe| probe.connect(&self.path));
        probe.is_err_and(|error| {
            matches!(
                error.kind(),
                ErrorKind::ConnectionRefused | ErrorKind::NotFound
            )
        })
    }

    /// Connects to the worker, and returns a blocking stream. Connecting fails rather than waits if the worker is
    /// stopped and its backlog is full.
    pub fn connect(&self) -> io::Result<UnixStream> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        connect(&socket, &SocketAddrUnix::new(&self.path)?)?;
        let stream = UnixStream::from(socket);
        stream.set_nonblocking(false)?;
        Ok(stream)
    }
}

/// Removes the sockets of workers that have ended, and the records beside them.
pub fn clear_stale() {
    // The records are listed first: a worker has its socket before it has any.
    let mut records = files::names_in(&directory()).unwrap_or_default();
    records.retain(|name| name.ends_with(".waived") || name.ends_with(".origin"));
    let Ok(sockets) = StatusSocket::all() else {
        return;
    };
    let (stale, live): (Vec<_>, Vec<_>) = sockets.into_iter().partition(StatusSocket::is_stale);
    records.retain(|name| !live.iter().any(|it| name.starts_with(&it.instance)));
    let records = records.iter().map(|name| directory().join(name));
    for path in records.chain(stale.into_iter().map(|socket| socket.path)) {
        // Another process may have removed the file first.
        let _ = fs::remove_file(path);
    }
}
