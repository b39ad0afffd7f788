//! Keeps the driver's two sockets in place: the one by which the kubelet finds it, and the one for claims.

use std::fs::File;
use std::path::Path;

use anyhow::ensure;
use tonic::{Request, Response, Status};

use super::DRIVER;
use super::service::ClaimService;
use crate::api::dra::dra_plugin_server::DraPluginServer;
use crate::api::registration::registration_server::{Registration, RegistrationServer};
use crate::api::registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
};
use crate::daemon::{POLL_INTERVAL, lock_directory};
use crate::dedup_log::DedupLog;
use crate::seccomp_profile;
use crate::socket::SocketServer;

/// The file name of the socket in `plugins_registry`.
///
/// The kubelet sends this socket's path, percent-encoded, as the `:authority` of its calls. Our HTTP/2 library takes a
/// `%` there only before an `@`, as part of a user's name. So the file name has one.
const REGISTRATION_SOCKET: &str = "dra@rdmaproxy.io.sock";

/// Serves `service` to the kubelet whose `--root-dir` is `kubelet_directory`, once that exists. Never returns.
pub async fn run(kubelet_directory: &Path, service: ClaimService) {
    let (mut sockets, mut log) = (None, DedupLog::default());
    loop {
        if !sockets.as_ref().is_some_and(Sockets::are_in_place) {
            // The old ones hold the lock.
            drop(sockets.take());
            let started = Sockets::start(kubelet_directory, service.clone());
            let error = started.as_ref().err();
            log.update(error.map(|error| format!("waiting for the kubelet: {error:#}")));
            sockets = started.ok();
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// The running servers.
struct Sockets {
    registration: SocketServer,
    claims: SocketServer,
    /// The driver's directory, locked to keep a second driver out.
    _lock: File,
}

impl Sockets {
    /// Puts the seccomp profile on the node, and then starts both servers.
    fn start(kubelet_directory: &Path, service: ClaimService) -> anyhow::Result<Sockets> {
        let registry = kubelet_directory.join("plugins_registry");
        ensure!(
            registry.is_dir(),
            "there is no {} (see --kubelet-dir)",
            registry.display()
        );
        let directory = kubelet_directory.join("plugins").join(DRIVER);
        let lock = lock_directory(&directory, "DRA driver")?;
        seccomp_profile::install(kubelet_directory)?;
        let endpoint = directory.join("dra.sock");
        let info = RegistrationServer::new(PluginInfo {
            r#type: "DRAPlugin".to_owned(),
            name: DRIVER.to_owned(),
            endpoint: endpoint.display().to_string(),
            supported_versions: vec!["v1.DRAPlugin".to_owned()],
        });
        Ok(Sockets {
            claims: SocketServer::start(endpoint, DraPluginServer::new(service))?,
            registration: SocketServer::start(registry.join(REGISTRATION_SOCKET), info)?,
            _lock: lock,
        })
    }

    fn are_in_place(&self) -> bool {
        self.registration.is_in_place() && self.claims.is_in_place()
    }
}

#[tonic::async_trait]
impl Registration for PluginInfo {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(self.clone()))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        let status = request.into_inner();
        match status.plugin_registered {
            true => tracing::info!("registered with the kubelet"),
            false => tracing::warn!("the kubelet refuses the driver: {}", status.error),
        }
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
