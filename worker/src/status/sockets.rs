//! The workers' sockets, each named `INSTANCE.PID.sock`, in a directory that only root may enter.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::Context;
use common::RUN_DIRECTORY;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};

pub fn directory() -> PathBuf {
    Path::new(RUN_DIRECTORY).join("workers")
}

pub(super) fn listen(instance: &str) -> anyhow::Result<UnixListener> {
    let directory = directory();
    let path = directory.join(format!("{instance}.{}.sock", std::process::id()));
    let create = || {
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o755).create(RUN_DIRECTORY)?;
        builder.mode(0o700).create(&directory)?;
        fs::set_permissions(&directory, Permissions::from_mode(0o700))?;
        // Until it listens it would look stale.
        let unfinished = path.with_extension("new");
        let listener = UnixListener::bind(&unfinished)?;
        fs::rename(&unfinished, &path)?;
        io::Result::Ok(listener)
    };
    clear_stale();
    create().with_context(|| format!("cannot create {}", path.display()))
}

pub struct Socket {
    path: PathBuf,
    pub instance: String,
    pub pid: u32,
}

impl Socket {
    pub fn all() -> io::Result<Vec<Socket>> {
        let entries = fs::read_dir(directory())?.flatten();
        Ok(entries.filter_map(|it| Socket::at(it.path())).collect())
    }

    fn at(path: PathBuf) -> Option<Socket> {
        let name = path.file_name()?.to_str()?.strip_suffix(".sock")?;
        let (instance, pid) = name.rsplit_once('.')?;
        let (instance, pid) = (instance.to_owned(), pid.parse().ok()?);
        Some(Socket {
            path,
            instance,
            pid,
        })
    }

    /// A live socket tells a datagram that it is of the wrong type, and its worker is not even woken.
    pub fn is_stale(&self) -> bool {
        let probe = UnixDatagram::unbound().and_then(|probe| probe.connect(&self.path));
        probe.is_err_and(|error| {
            matches!(
                error.kind(),
                ErrorKind::ConnectionRefused | ErrorKind::NotFound
            )
        })
    }

    /// Never waits, as a blocking `connect` would for a stopped worker whose backlog is full.
    pub fn connect(&self) -> io::Result<UnixStream> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        connect(&socket, &SocketAddrUnix::new(&self.path)?)?;
        let stream = UnixStream::from(socket);
        stream.set_nonblocking(false)?;
        Ok(stream)
    }
}

/// Removes the sockets of workers that have ended.
pub fn clear_stale() {
    let sockets = Socket::all().unwrap_or_default();
    for socket in sockets.iter().filter(|socket| socket.is_stale()) {
        // Another process may be doing the same.
        let _ = fs::remove_file(&socket.path);
    }
}
