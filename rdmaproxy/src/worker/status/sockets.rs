//! The workers' sockets, each named `INSTANCE.PID.sock`, in a directory that only root may enter.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};

use super::{GrantStatus, Report, Unresponsive};
use crate::RUN_DIRECTORY;

const MAX_ANSWER: u64 = 4 << 20;

/// How many workers are asked at once: well within the usual limit of 1,024 descriptors.
const BATCH: usize = 256;

fn directory() -> PathBuf {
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

struct Socket {
    path: PathBuf,
    instance: String,
    pid: u32,
}

impl Socket {
    fn all() -> io::Result<Vec<Socket>> {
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
    fn is_stale(&self) -> bool {
        let probe = UnixDatagram::unbound().and_then(|probe| probe.connect(&self.path));
        probe.is_err_and(|error| {
            matches!(
                error.kind(),
                ErrorKind::ConnectionRefused | ErrorKind::NotFound
            )
        })
    }

    /// Never waits, as a blocking `connect` would for a stopped worker whose backlog is full.
    fn connect(&self) -> io::Result<UnixStream> {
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

/// Asks every worker. They have `patience` to answer, all at the same time.
pub fn collect(patience: Duration) -> anyhow::Result<Report> {
    clear_stale();
    let sockets = match Socket::all() {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            bail!("only root may ask the workers; run it with sudo")
        }
        listed => listed.with_context(|| format!("cannot list {}", directory().display()))?,
    };
    let (mut grants, mut unresponsive) = (Vec::new(), Vec::new());
    for batch in sockets.chunks(BATCH) {
        let connections: Vec<_> = batch.iter().map(Socket::connect).collect();
        let deadline = Instant::now() + patience;
        for (socket, connection) in batch.iter().zip(connections) {
            match connection.and_then(|connection| answer(connection, deadline)) {
                Ok(grant) => grants.push(grant),
                Err(_) if socket.is_stale() => {}
                Err(error) => unresponsive.push(Unresponsive {
                    instance: socket.instance.clone(),
                    worker_pid: socket.pid,
                    error: match error.kind() {
                        ErrorKind::WouldBlock => "no answer in time; is it stopped?".to_owned(),
                        _ => error.to_string(),
                    },
                }),
            }
        }
    }
    grants.sort_by(|a, b| (&a.name, &a.instance).cmp(&(&b.name, &b.instance)));
    unresponsive.sort_by_key(|worker| worker.worker_pid);
    Ok(Report {
        version: Report::VERSION,
        grants,
        unresponsive,
        ended: super::ended::all(),
    })
}

fn answer(connection: UnixStream, deadline: Instant) -> io::Result<GrantStatus> {
    // Past the deadline, an answer that has arrived is still taken.
    let left = deadline.saturating_duration_since(Instant::now());
    connection.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
    let mut text = Vec::new();
    connection.take(MAX_ANSWER).read_to_end(&mut text)?;
    Ok(serde_json::from_slice(&text)?)
}
