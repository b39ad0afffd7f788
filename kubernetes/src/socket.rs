//! Serves a gRPC service to the kubelet, on a Unix socket that only root can use.

use std::convert::Infallible;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use tokio::net::UnixListener;
use tokio::sync::oneshot;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::body::Body;
use tonic::codegen::{Service, http};
use tonic::transport::Server;

/// A running gRPC server. Dropping it stops it, and removes its socket.
pub struct SocketServer {
    path: PathBuf,
    /// The socket file's inode number. No other file can get that number while the server listens.
    inode: u64,
    /// Dropping this sender stops the server, once the calls in progress have returned.
    _shutdown: oneshot::Sender<()>,
}

impl SocketServer {
    /// Binds a socket at `path`, in place of any file there, and serves `service` on it in a new task.
    pub fn start<S>(path: PathBuf, service: S) -> anyhow::Result<SocketServer>
    where
        S: Service<http::Request<Body>, Response = http::Response<Body>, Error = Infallible>,
        S: Clone + Send + 'static,
        S::Future: Send,
    {
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)
            .with_context(|| format!("cannot listen on {}", path.display()))?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
        let inode = inode_of(&path).context("the socket was removed at once")?;
        let (shutdown, shutdown_receiver) = oneshot::channel();
        tokio::spawn(Server::builder().serve_with_incoming_shutdown(
            service,
            UnixListenerStream::new(listener),
            async { drop(shutdown_receiver.await) },
        ));
        Ok(SocketServer {
            path,
            inode,
            _shutdown: shutdown,
        })
    }

    /// Returns whether the file at the socket's path is still this server's socket.
    pub fn is_in_place(&self) -> bool {
        inode_of(&self.path) == Some(self.inode)
    }
}

impl Drop for SocketServer {
    fn drop(&mut self) {
        if self.is_in_place() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn inode_of(path: &Path) -> Option<u64> {
    Some(fs::symlink_metadata(path).ok()?.ino())
}
