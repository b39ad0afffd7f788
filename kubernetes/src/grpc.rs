//! Makes gRPC calls to the kubelet, over its Unix sockets.

use std::path::Path;
use std::time::Duration;

use anyhow::anyhow;
use tonic::transport::{Channel, Endpoint};
use tonic::{Response, Status};

/// The limit for one call. It is well below the 30 s that the kubelet allows `PreStartContainer`, during which the
/// plugin makes a call of its own.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);

/// Connects to `socket`, and returns the result of the one call that `request` makes on that connection.
///
/// Each call has a new connection, because the kubelet may have been restarted since the last.
pub async fn call<T, F>(socket: &Path, request: impl FnOnce(Channel) -> F) -> anyhow::Result<T>
where
    F: Future<Output = Result<Response<T>, Status>>,
{
    let socket = socket.display();
    let exchange = async {
        let endpoint = Endpoint::from_shared(format!("unix://{socket}"))?;
        let channel = endpoint.connect().await.map_err(|error| {
            // The outer errors only say "transport error", or repeat the innermost.
            let error = anyhow!(error);
            anyhow!("cannot connect to {socket}: {}", error.root_cause())
        })?;
        let response = request(channel).await;
        let response = response.map_err(|status| anyhow!("{}", status.message()))?;
        Ok(response.into_inner())
    };
    let result = tokio::time::timeout(CALL_TIMEOUT, exchange).await;
    result.map_err(|_| anyhow!("{socket} did not answer within {CALL_TIMEOUT:?}"))?
}
