//! Keeps one resource's gRPC socket in place and registered with the kubelet.
//!
//! A kubelet that starts deletes every socket in its `device-plugins` directory, and one that runs may close a
//! plugin's stream and forget it. Neither is announced, so the endpoint polls, and binds or registers again.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::allocation::stable_hash;
use crate::allocator::Allocator;
use crate::api::device_plugin_server::DevicePluginServer;
use crate::api::registration_client::RegistrationClient;
use crate::dedup_log::DedupLog;
use crate::service::{OPTIONS, ResourceService};
use crate::socket::SocketServer;
use crate::{api, grpc};

/// How long the kubelet may take to call `ListAndWatch` after a registration, before the plugin registers again.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(10);

/// All the units of a resource: the items that the kubelet counts and hands out.
type Units = Vec<api::Device>;

/// What is needed to serve one resource to the kubelet.
pub struct ResourceEndpoint {
    /// The resource's full name, such as `rdma/hca`.
    pub resource: String,
    /// The state that the kubelet's calls act on.
    pub allocator: Arc<Allocator>,
    /// The kubelet's `--root-dir`.
    pub kubelet_directory: PathBuf,
    /// The directory with the kubelet's socket for device plugins, and theirs.
    pub device_plugins_directory: PathBuf,
    /// How often the socket and the registration are checked.
    pub poll_interval: Duration,
}

impl ResourceEndpoint {
    /// Serves the resource, and passes each change of `units` on to the kubelet. When the sender of `units` is dropped,
    /// it removes the socket and returns.
    pub async fn run(self, mut units: watch::Receiver<Units>) {
        let mut server = None;
        let mut log = DedupLog::default();
        loop {
            let current = units.borrow_and_update().clone();
            let error = self.reconcile(&mut server, current).await.err();
            log.update(
                error.map(|error| format!("{}: waiting for the kubelet: {error:#}", self.resource)),
            );
            // Wait for a change or for the next poll. `Ok(Err(_))` means that the sender has been dropped.
            if let Ok(Err(_)) = tokio::time::timeout(self.poll_interval, units.changed()).await {
                return;
            }
        }
    }

    /// Starts a new server if the socket has gone, sends `units` if they have changed, and registers if the kubelet
    /// has no stream open.
    async fn reconcile(
        &self,
        server: &mut Option<ResourceServer>,
        units: Units,
    ) -> anyhow::Result<()> {
        let directory = &self.device_plugins_directory;
        // The resource's own name could make the path too long for a Unix socket.
        let file_name = format!("rdmaproxy-{}.sock", stable_hash(&self.resource));
        let running = match server.take().filter(|server| server.socket.is_in_place()) {
            Some(running) => running,
            None => self.start_server(directory.join(&file_name))?,
        };
        let server = server.insert(running);
        server.units.send_if_modified(|sent| {
            let differs = *sent != units;
            *sent = units;
            differs
        });

        let is_overdue = |time: Instant| time.elapsed() > REGISTRATION_TIMEOUT;
        // A receiver is an open `ListAndWatch` stream, which shows that the kubelet knows of this plugin.
        if server.units.receiver_count() > 0 {
            server.registered_at = None;
        } else if server.registered_at.is_none_or(is_overdue) {
            let request = api::RegisterRequest {
                version: api::VERSION.to_owned(),
                endpoint: file_name,
                resource_name: self.resource.clone(),
                options: Some(OPTIONS),
            };
            let register =
                |channel| async { RegistrationClient::new(channel).register(request).await };
            grpc::call(&directory.join("kubelet.sock"), register).await?;
            server.registered_at = Some(Instant::now());
            tracing::info!("{}: registered with the kubelet", self.resource);
        }
        Ok(())
    }

    /// Binds a socket at `path`, in place of any file there, and serves the resource on it in a new task.
    fn start_server(&self, path: PathBuf) -> anyhow::Result<ResourceServer> {
        let units = Arc::new(watch::Sender::default());
        let service = ResourceService {
            resource: self.resource.clone(),
            allocator: Arc::clone(&self.allocator),
            kubelet_directory: self.kubelet_directory.clone(),
            units: Arc::downgrade(&units),
        };
        Ok(ResourceServer {
            socket: SocketServer::start(path, DevicePluginServer::new(service))?,
            units,
            registered_at: None,
        })
    }
}

/// The running server of one resource. Dropping it ends its streams, stops it, and removes its socket.
struct ResourceServer {
    socket: SocketServer,
    /// The units that the kubelet was last sent. Each receiver is an open `ListAndWatch` stream.
    units: Arc<watch::Sender<Units>>,
    /// When the kubelet accepted a registration for which it has not yet opened a stream.
    registered_at: Option<Instant>,
}
