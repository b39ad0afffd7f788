//! The socket of one resource, kept in place and registered whatever the kubelet does.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::net::UnixListener;
use tokio::sync::{oneshot, watch};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;

use crate::notices::Notices;
use crate::plugin::Plugin;
use crate::pods::{Allocation, digest};
use crate::{api, grpc};

const OPTIONS: api::Options = api::Options {
    pre_start_required: true,
    get_preferred_allocation_available: true,
};
/// How long a kubelet that took a registration may take to open its stream.
const PATIENCE: Duration = Duration::from_secs(10);

type Units = Vec<api::Device>;

/// Runs until the sender of `units` is dropped.
pub async fn maintain(plugin: Arc<Plugin>, resource: String, mut units: watch::Receiver<Units>) {
    let directory = plugin.settings.kubelet_directory.join("device-plugins");
    let mut endpoint = Endpoint {
        // The resource's own name could be too long for a socket.
        file_name: format!("rdmaproxy-{}.sock", digest(&resource)),
        plugin,
        resource,
        directory,
        listener: None,
    };
    let mut notices = Notices::default();
    loop {
        let current = units.borrow_and_update().clone();
        let failure = endpoint.mend(current).await.err();
        notices.update(
            failure
                .map(|error| format!("{}: waiting for the kubelet: {error:#}", endpoint.resource)),
        );
        let pause = endpoint.plugin.settings.period / 4;
        if let Ok(Err(_)) = tokio::time::timeout(pause, units.changed()).await {
            return;
        }
    }
}

struct Endpoint {
    plugin: Arc<Plugin>,
    resource: String,
    directory: PathBuf,
    file_name: String,
    listener: Option<Listener>,
}

impl Endpoint {
    async fn mend(&mut self, units: Units) -> anyhow::Result<()> {
        // A kubelet that starts deletes every socket in the directory.
        let listener = match self.listener.take().filter(Listener::is_in_place) {
            Some(listener) => listener,
            None => Listener::bind(
                self.directory.join(&self.file_name),
                &self.plugin,
                &self.resource,
            )?,
        };
        let listener = self.listener.insert(listener);
        listener.units.send_if_modified(|sent| {
            let differs = *sent != units;
            *sent = units;
            differs
        });

        let kubelet = self.directory.join("kubelet.sock");
        let is_watched = listener.units.receiver_count() > 0;
        if is_watched {
            listener.registered = None;
        } else if listener
            .registered
            .is_none_or(|when| when.elapsed() > PATIENCE)
        {
            let request = api::RegisterRequest {
                version: api::VERSION.to_owned(),
                endpoint: self.file_name.clone(),
                resource_name: self.resource.clone(),
                options: Some(OPTIONS),
            };
            let () = grpc::call(&kubelet, api::REGISTER, request).await?;
            listener.registered = Some(Instant::now());
            tracing::info!("{}: registered with the kubelet", self.resource);
        }
        Ok(())
    }
}

/// Dropping it ends the streams and the server, and removes the socket.
struct Listener {
    path: PathBuf,
    /// No later file can have it while we listen on this one.
    inode: u64,
    /// Each receiver is an open `ListAndWatch`.
    units: Arc<watch::Sender<Units>>,
    /// When the kubelet took a registration, until it opens its stream.
    registered: Option<Instant>,
    _serving: oneshot::Sender<()>,
}

impl Listener {
    fn bind(path: PathBuf, plugin: &Arc<Plugin>, resource: &str) -> anyhow::Result<Listener> {
        let _ = fs::remove_file(&path);
        let socket = UnixListener::bind(&path)
            .with_context(|| format!("cannot listen on {} (see --kubelet-dir)", path.display()))?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
        let inode = inode_of(&path).context("the socket was removed at once")?;
        let units = Arc::new(watch::Sender::default());
        let service = Service {
            plugin: Arc::clone(plugin),
            resource: resource.to_owned(),
            units: Arc::downgrade(&units),
        };
        let (serving, ended) = oneshot::channel();
        let end = async { drop(ended.await) };
        tokio::spawn(grpc::serve(
            socket,
            move |call| service.clone().answer(call),
            end,
        ));
        Ok(Listener {
            path,
            inode,
            units,
            registered: None,
            _serving: serving,
        })
    }

    fn is_in_place(&self) -> bool {
        inode_of(&self.path) == Some(self.inode)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.is_in_place() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn inode_of(path: &Path) -> Option<u64> {
    Some(fs::symlink_metadata(path).ok()?.ino())
}

#[derive(Clone)]
struct Service {
    plugin: Arc<Plugin>,
    resource: String,
    units: Weak<watch::Sender<Units>>,
}

impl Service {
    async fn answer(self, call: grpc::Call) -> grpc::Answer {
        let Service {
            plugin,
            resource,
            units,
        } = &self;
        let allocation = |container: api::DeviceIds| Allocation::new(resource, container.ids);
        match call.uri().path() {
            api::GET_OPTIONS => grpc::unary(call, |()| async { Ok(OPTIONS) }).await,
            api::LIST_AND_WATCH => {
                let open = || {
                    let units = units.upgrade().context("this socket has been replaced")?;
                    Ok(WatchStream::new(units.subscribe())
                        .map(|devices| Ok(api::ListAndWatchResponse { devices })))
                };
                grpc::streaming(call, open).await
            }
            api::GET_PREFERRED => {
                grpc::unary(call, |request| plugin.prefer(resource.clone(), request)).await
            }
            api::ALLOCATE => {
                let allocate = |request: api::IdsByContainer| {
                    plugin.allocate(request.containers.into_iter().map(allocation).collect())
                };
                grpc::unary(call, allocate).await
            }
            api::PRE_START => {
                grpc::unary(call, |request| plugin.prepare_start(allocation(request))).await
            }
            _ => grpc::unimplemented(&call),
        }
    }
}
