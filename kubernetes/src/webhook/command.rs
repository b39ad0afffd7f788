//! What `rdmaproxy admission-webhook` does.

use std::net::SocketAddr;
use std::path::PathBuf;

use parking_lot::Mutex;

use super::server;
use super::users::RdmaUsers;
use crate::client::Credentials;
use crate::config::PluginConfig;
use crate::config_file::ConfigFile;
use crate::daemon::run_until_stopped;

/// The settings that the webhook takes from its command line.
pub struct WebhookOptions {
    /// Where to listen.
    pub address: SocketAddr,
    /// The directory with the server's certificate and key, as `tls.crt` and `tls.key`.
    pub tls_directory: PathBuf,
    /// The device plugin's configuration file, if containers that ask for its resources are to get the profile.
    pub plugin_config: Option<PathBuf>,
    /// How to reach the API server, if containers that use claims on the DRA driver are to get the profile.
    pub credentials: Option<Credentials>,
}

/// Runs the webhook until SIGTERM or SIGINT.
pub fn serve(options: WebhookOptions) -> anyhow::Result<()> {
    let config = (options.plugin_config).map(|path| ConfigFile::read(&path, PluginConfig::parse));
    let plugin_config = config.transpose()?.map(Mutex::new);
    run_until_stopped(async {
        let client = match &options.credentials {
            Some(credentials) => Some(credentials.client().await?),
            None => None,
        };
        let users = RdmaUsers {
            plugin_config,
            client,
        };
        server::run(options.address, &options.tls_directory, users).await
    })
}
