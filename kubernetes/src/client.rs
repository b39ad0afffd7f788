//! The connection to the Kubernetes API server.

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, anyhow};
use kube::api::WatchParams;
use kube::config::Kubeconfig;
use kube::{Api, Client, Config};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio_stream::StreamExt;

use crate::dedup_log::DedupLog;

/// Where a pod has its service account's token, and the certificate of the cluster's authority.
pub const SERVICE_ACCOUNT_DIRECTORY: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// The limit for one request. It is below the 45 s that the kubelet allows for preparing a claim.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// How long one watch lasts, in seconds.
const WATCH_SECONDS: u32 = 290;
/// The pause between two rounds of [`keep_up`]. It doubles with each failure in a row, up to the longest.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

/// Where the API server's address and the credentials for it come from.
pub struct Credentials {
    /// A kubeconfig file. Without one, a pod uses its service account, and any other process does as `kubectl` does.
    pub kubeconfig: Option<PathBuf>,
    /// The directory with the service account's files.
    pub service_account_directory: PathBuf,
}

impl Credentials {
    /// Makes a client. It sends no request yet.
    pub(crate) async fn client(&self) -> anyhow::Result<Client> {
        let kubeconfig = match (&self.kubeconfig, server_in_cluster()) {
            (Some(path), _) => Kubeconfig::read_from(path)
                .map_err(|error| anyhow!("cannot use {}: {error}", path.display()))?,
            (None, Some(server)) => of_service_account(&server, &self.service_account_directory)?,
            (None, None) => Kubeconfig::read()
                .map_err(|error| anyhow!("no cluster is known; give --kubeconfig ({error})"))?,
        };
        let config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await;
        let config = config.map_err(|error| anyhow!("cannot use the credentials: {error}"))?;
        Client::try_from(config).map_err(|error| anyhow!("cannot use the credentials: {error}"))
    }
}

/// Returns the API server's URL, if this process is in a pod.
fn server_in_cluster() -> Option<String> {
    let host = std::env::var("KUBERNETES_SERVICE_HOST").ok()?;
    let port = std::env::var("KUBERNETES_SERVICE_PORT").ok()?;
    Some(match host.contains(':') {
        true => format!("https://[{host}]:{port}"),
        false => format!("https://{host}:{port}"),
    })
}

/// Describes a service account as a kubeconfig. `Config::incluster` will not do: its paths are fixed, and a driver that
/// has left its container has the files elsewhere.
fn of_service_account(server: &str, directory: &Path) -> anyhow::Result<Kubeconfig> {
    Ok(serde_json::from_value(json!({
        "clusters": [{"name": "own", "cluster": {"server": server, "certificate-authority": directory.join("ca.crt")}}],
        "users": [{"name": "own", "user": {"tokenFile": directory.join("token")}}],
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        "current-context": "own",
    }))?)
}

/// Awaits one request, for a limited time. An error has only the server's message, or the innermost cause.
pub async fn request<T>(call: impl Future<Output = kube::Result<T>>) -> anyhow::Result<T> {
    let result = tokio::time::timeout(REQUEST_TIMEOUT, call).await;
    let result = result.ok().context("the API server did not answer")?;
    result.map_err(|error| match error {
        kube::Error::Api(status) => anyhow!("{}", status.message),
        other => anyhow!(
            "cannot reach the API server: {}",
            anyhow!(other).root_cause()
        ),
    })
}

/// Returns when an object that `fields` selects has changed since the resource version `version`, or after some
/// minutes.
pub async fn wait_for_change<K: Clone + Debug + DeserializeOwned>(
    api: &Api<K>,
    fields: &str,
    version: &str,
) -> anyhow::Result<()> {
    let parameters = WatchParams::default().fields(fields).timeout(WATCH_SECONDS);
    let parameters = parameters.disable_bookmarks();
    let mut events = pin!(request(api.watch(&parameters, version)).await?);
    // The server ends the watch, unless the connection has died.
    let limit = Duration::from_secs(WATCH_SECONDS.into()) + REQUEST_TIMEOUT;
    let _ = tokio::time::timeout(limit, events.next()).await;
    Ok(())
}

/// Runs `round` again and again, and never returns. A failure is logged once, as `cannot ACTION`.
pub async fn keep_up(action: &str, mut round: impl AsyncFnMut() -> anyhow::Result<()>) {
    let (mut log, mut pause) = (DedupLog::default(), SHORTEST_PAUSE);
    loop {
        let error = round().await.err();
        pause = match error {
            Some(_) => LONGEST_PAUSE.min(pause * 2),
            None => SHORTEST_PAUSE,
        };
        log.update(error.map(|error| format!("cannot {action}, and will try again: {error:#}")));
        tokio::time::sleep(pause).await;
    }
}
