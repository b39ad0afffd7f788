//! gRPC over Unix sockets, without generated code.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use hyper_util::rt::TokioIo;
use prost::Message;
use tokio::net::{UnixListener, UnixStream};
use tokio_stream::Stream;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::body::Body;
use tonic::codegen::http::{self, uri::PathAndQuery};
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

/// A call before it is decoded, and its encoded answer.
pub type Call = http::Request<Body>;
pub type Answer = http::Response<Body>;

/// Well below the 30 s that the kubelet gives `PreStartContainer`, which makes a call of its own.
const TIMEOUT: Duration = Duration::from_secs(15);
const LARGEST_ANSWER: usize = 64 << 20;

pub async fn connect(socket: &Path) -> anyhow::Result<tonic::client::Grpc<Channel>> {
    let stream = UnixStream::connect(socket).await;
    let mut stream =
        Some(stream.with_context(|| format!("cannot connect to {}", socket.display()))?);
    let once = service_fn(move |_| {
        std::future::ready(
            stream
                .take()
                .map(TokioIo::new)
                .ok_or("the connection was closed"),
        )
    });
    // The address only fills the `:authority` header.
    let channel = Endpoint::from_static("http://localhost")
        .connect_with_connector(once)
        .await?;
    let mut client = tonic::client::Grpc::new(channel).max_decoding_message_size(LARGEST_ANSWER);
    client.ready().await?;
    Ok(client)
}

/// One call, on a connection of its own: the kubelet may have been replaced since the last.
pub async fn call<Q, A>(socket: &Path, method: &'static str, request: Q) -> anyhow::Result<A>
where
    Q: Message + 'static,
    A: Message + Default + 'static,
{
    let exchange = async {
        let mut client = connect(socket).await?;
        let path = PathAndQuery::from_static(method);
        let answer = client
            .unary(Request::new(request), path, ProstCodec::default())
            .await;
        answer
            .map(Response::into_inner)
            .map_err(|status| anyhow!("{}", status.message()))
    };
    let answer = tokio::time::timeout(TIMEOUT, exchange).await;
    answer.map_err(|_| anyhow!("{} did not answer within {TIMEOUT:?}", socket.display()))?
}

/// Serves until `end`, and then until the calls in progress are over.
pub async fn serve<F>(
    listener: UnixListener,
    route: impl Fn(Call) -> F + Clone + Send + 'static,
    end: impl Future<Output = ()>,
) -> anyhow::Result<()>
where
    F: Future<Output = Answer> + Send + 'static,
{
    let service = service_fn(move |call| {
        let answer = route(call);
        async { Ok::<_, Infallible>(answer.await) }
    });
    let incoming = UnixListenerStream::new(listener);
    Ok(Server::builder()
        .serve_with_incoming_shutdown(service, incoming, end)
        .await?)
}

/// Decodes the call for `handler`. The kubelet shows an error's text in the pod's events.
pub async fn unary<Q, A, F>(call: Call, mut handler: impl FnMut(Q) -> F) -> Answer
where
    Q: Message + Default + 'static,
    A: Message + 'static,
    F: Future<Output = anyhow::Result<A>>,
{
    let service = service_fn(|request: Request<Q>| {
        let answer = handler(request.into_inner());
        async { answer.await.map(Response::new).map_err(failure) }
    });
    tonic::server::Grpc::new(ProstCodec::default())
        .unary(service, call)
        .await
}

/// Answers a call that has no arguments with the stream that `open` makes.
pub async fn streaming<A, S>(call: Call, mut open: impl FnMut() -> anyhow::Result<S>) -> Answer
where
    A: Message + 'static,
    S: Stream<Item = Result<A, Status>> + Send + 'static,
{
    let service =
        service_fn(|_: Request<()>| std::future::ready(open().map(Response::new).map_err(failure)));
    tonic::server::Grpc::new(ProstCodec::default())
        .server_streaming(service, call)
        .await
}

pub fn unimplemented(call: &Call) -> Answer {
    Status::unimplemented(call.uri().path()).into_http()
}

fn failure(error: anyhow::Error) -> Status {
    Status::failed_precondition(format!("rdmaproxy: {error:#}"))
}
