//! The webhook's HTTPS server. Any pod may be able to connect to it, so connections are bounded in number, size and
//! time.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::review::Review;
use super::users::RdmaUsers;
use crate::dedup_log::DedupLog;

/// The most connections that are served at once. Further ones wait.
const MAX_CONNECTIONS: usize = 32;
/// The largest body of a request. etcd stores no pod above 1.5 MiB.
const MAX_BODY_BYTES: usize = 2 << 20;
/// How long a connection may last, which is the longest that an API server waits for a webhook.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);

/// Answers reviews on `address`. Returns only if it cannot start.
pub async fn run(
    address: SocketAddr,
    tls_directory: &Path,
    users: RdmaUsers,
) -> anyhow::Result<()> {
    let mut acceptor = load_certificate(tls_directory)?;
    let listener = TcpListener::bind(address).await;
    let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!("listening on {}", listener.local_addr()?);
    let (users, permits) = (Arc::new(users), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    let mut log = DedupLog::default();
    loop {
        let permit = Arc::clone(&permits).acquire_owned().await?;
        let Ok((stream, _)) = listener.accept().await else {
            continue;
        };
        // The files are read for each connection, so that a renewed certificate needs no restart.
        let error = load_certificate(tls_directory)
            .map(|new| acceptor = new)
            .err();
        log.update(error.map(|error| format!("keeping the previous certificate: {error:#}")));
        let connection = serve(acceptor.clone(), stream, Arc::clone(&users));
        tokio::spawn(async move {
            // A failed connection is the client's to report. Probes close theirs at once.
            let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
            drop(permit);
        });
    }
}

/// Reads `tls.crt` and `tls.key` in `directory`, as a Secret of the type `kubernetes.io/tls` has them.
fn load_certificate(directory: &Path) -> anyhow::Result<TlsAcceptor> {
    let load = || {
        let chain = CertificateDer::pem_file_iter(directory.join("tls.crt"))?;
        let key = PrivateKeyDer::from_pem_file(directory.join("tls.key"))?;
        #[expect(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but the alternative is a large C library"
        )]
        let builder = ServerConfig::builder_with_provider(ring::default_provider().into());
        let builder = builder
            .with_safe_default_protocol_versions()?
            .with_no_client_auth();
        anyhow::Ok(builder.with_single_cert(chain.collect::<Result<_, _>>()?, key)?)
    };
    let config = load()
        .with_context(|| format!("cannot use tls.crt and tls.key in {}", directory.display()))?;
    Ok(Arc::new(config).into())
}

/// Serves one request on `stream`, and closes it, so that an idle client holds no place.
async fn serve(
    acceptor: TlsAcceptor,
    stream: TcpStream,
    users: Arc<RdmaUsers>,
) -> anyhow::Result<()> {
    let stream = TokioIo::new(acceptor.accept(stream).await?);
    let service = service_fn(|request| respond(request, &users));
    let mut builder = http1::Builder::new();
    Ok(builder
        .keep_alive(false)
        .serve_connection(stream, service)
        .await?)
}

async fn respond(
    request: Request<Incoming>,
    users: &RdmaUsers,
) -> Result<Response<String>, Infallible> {
    let body = Limited::new(request.into_body(), MAX_BODY_BYTES)
        .collect()
        .await;
    let body = body.map_err(|error| anyhow!("cannot read the body: {error}"));
    let (status, kind, text) = match body.and_then(|body| Review::parse(&body.to_bytes())) {
        Ok(review) => (
            StatusCode::OK,
            "application/json",
            review.answer(users).await.to_string(),
        ),
        Err(error) => (
            StatusCode::BAD_REQUEST,
            "text/plain",
            format!("{error:#}\n"),
        ),
    };
    let mut response = Response::new(text);
    *response.status_mut() = status;
    (response.headers_mut()).insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    Ok(response)
}
