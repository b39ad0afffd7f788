//! The HTTP server of `rdmaproxy status --listen`. It answers one `GET /metrics` on each connection.
//!
//! Clients are not authenticated, so what they can cost is bounded: the number of connections, the size of a request,
//! and the work of collecting the metrics, which concurrent requests share.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::task::{JoinError, JoinHandle, spawn_blocking};

/// The most connections that are open at once. A further one closes the oldest, so that clients which send or read
/// nothing cannot keep others out.
const MAX_CONNECTIONS: usize = 128;
/// The most bytes in a request's line and headers.
const MAX_REQUEST_LEN: usize = 8 << 10;
/// How long a client has to send its request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// The media type of Prometheus's text format.
const TEXT_FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The source of the metrics, with its latest result.
struct MetricsSource {
    /// Returns the metrics as text. It may block.
    collect: Box<dyn FnMut() -> anyhow::Result<String> + Send>,
    /// The response that was made from the latest collection, and when that collection finished.
    latest: Option<(Response<Full<Bytes>>, Instant)>,
}

/// Serves the text that `collect` returns at `/metrics`, or its error with status 500. `collect` may block, and is
/// never called twice at once. This function returns only if the server cannot start.
pub fn serve(
    listener: std::net::TcpListener,
    collect: impl FnMut() -> anyhow::Result<String> + Send + 'static,
) -> io::Result<()> {
    let source = Arc::new(Mutex::new(MetricsSource {
        collect: Box::new(collect),
        latest: None,
    }));
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let listener = TcpListener::from_std(listener)?;
        let mut connections = VecDeque::<JoinHandle<()>>::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Pause before the next try: if descriptors have run out, `accept` would fail again at once.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            connections.retain(|task| !task.is_finished());
            if connections.len() == MAX_CONNECTIONS
                && let Some(oldest) = connections.pop_front()
            {
                oldest.abort();
                let _ = oldest.await;
            }
            connections.push_back(tokio::spawn(serve_connection(stream, Arc::clone(&source))));
        }
    })
}

/// Answers one request, and closes the connection. Errors are not logged, since any client can cause them.
async fn serve_connection(stream: TcpStream, source: Arc<Mutex<MetricsSource>>) {
    let service = service_fn(|request| respond(request, Arc::clone(&source)));
    let _ = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST_LEN)
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

/// Returns the response to a request. One that arrives during a collection gets that collection's result.
async fn respond(
    request: Request<Incoming>,
    source: Arc<Mutex<MetricsSource>>,
) -> Result<Response<Full<Bytes>>, JoinError> {
    if !matches!(*request.method(), Method::GET | Method::HEAD)
        || request.uri().path() != "/metrics"
    {
        let text = "Only GET /metrics is served.\n".to_owned();
        return Ok(response(StatusCode::NOT_FOUND, text));
    }
    let arrived = Instant::now();
    // The blocking task owns the guard, so the lock stays held even if this connection is closed meanwhile.
    let mut source = source.lock_owned().await;
    spawn_blocking(move || {
        if let Some((latest, finished)) = &source.latest
            && *finished > arrived
        {
            return latest.clone();
        }
        let fresh = match (source.collect)() {
            Ok(text) => response(StatusCode::OK, text),
            Err(error) => response(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")),
        };
        source.latest = Some((fresh.clone(), Instant::now()));
        fresh
    })
    .await
}

fn response(status: StatusCode, text: String) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::from(text));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(TEXT_FORMAT));
    response
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
    use std::sync::mpsc;

    use super::*;

    const GET: &str = "GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n";

    /// Starts a server on a free loopback port.
    fn start(collect: impl FnMut() -> anyhow::Result<String> + Send + 'static) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || serve(listener, collect));
        address
    }

    fn send(address: SocketAddr, request: &str) -> TcpStream {
        let mut stream = TcpStream::connect(address).unwrap();
        stream
            .set_read_timeout(Some(Duration::from_secs(60)))
            .unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    /// Reads until the server closes or resets the connection.
    fn receive(mut stream: TcpStream) -> String {
        let mut bytes = Vec::new();
        if let Err(error) = stream.read_to_end(&mut bytes) {
            assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
        }
        String::from_utf8(bytes).unwrap()
    }

    #[test]
    fn only_get_and_head_of_metrics_are_served() {
        let address = start(|| Ok("up 1\n".to_owned()));
        let not_found = "Only GET /metrics is served.\n";
        for (line, status, body) in [
            ("GET /metrics", "200", "up 1\n"),
            ("GET /metrics?a=b", "200", "up 1\n"),
            ("HEAD /metrics", "200", ""),
            ("GET /", "404", not_found),
            ("POST /metrics", "404", not_found),
        ] {
            let stream = send(address, &format!("{line} HTTP/1.1\r\n\r\n"));
            stream.shutdown(Shutdown::Write).unwrap();
            let text = receive(stream);
            assert!(text.starts_with(&format!("HTTP/1.1 {status} ")), "{text}");
            assert!(text.contains(TEXT_FORMAT), "{text}");
            assert_eq!(text.split_once("\r\n\r\n").unwrap().1, body);
        }
    }

    #[test]
    fn each_scrape_is_fresh_and_a_failure_is_reported() {
        let mut results = vec![Ok("up 1\n".to_owned()), Err(anyhow::anyhow!("no rights"))];
        let address = start(move || results.pop().unwrap());
        let failure = receive(send(address, GET));
        assert!(failure.starts_with("HTTP/1.1 500 ") && failure.ends_with("no rights\n"));
        assert!(receive(send(address, GET)).ends_with("up 1\n"));
    }

    #[test]
    fn malformed_oversized_and_unfinished_requests_are_refused() {
        let address = start(|| Ok(String::new()));
        assert!(receive(send(address, "\0\r\n\r\n")).starts_with("HTTP/1.1 400 "));
        let long = format!(
            "GET /metrics HTTP/1.1\r\nA: {}\r\n\r\n",
            "a".repeat(4 * MAX_REQUEST_LEN)
        );
        assert!(receive(send(address, &long)).starts_with("HTTP/1.1 431 "));
        assert_eq!(receive(send(address, "GET /met")), "");
    }

    #[test]
    fn clients_that_do_not_read_are_evicted_and_block_nobody() {
        // The body is larger than the socket buffers, so the server cannot finish writing it.
        const LEN: usize = 16 << 20;
        let address = start(|| Ok("x".repeat(LEN)));
        let oldest = send(address, GET);
        oldest.peek(&mut [0]).unwrap();
        let _silent: Vec<_> = (0..MAX_CONNECTIONS).map(|_| send(address, "")).collect();
        assert!(receive(send(address, GET)).len() > LEN);
        assert!(receive(oldest).len() < LEN);
    }

    #[test]
    fn concurrent_requests_share_one_collection() {
        let (finish, finished) = mpsc::channel();
        let address = start(move || Ok(finished.recv()?));
        let waiting: Vec<_> = (0..8).map(|_| send(address, GET)).collect();
        // These answers show that a slow collection blocks no other request, and give the server time to read the
        // waiting ones.
        for _ in 0..3 {
            assert!(receive(send(address, "GET / HTTP/1.1\r\n\r\n")).starts_with("HTTP/1.1 404 "));
        }
        finish.send("up 1\n".to_owned()).unwrap();
        // A second collection would now fail.
        drop(finish);
        for stream in waiting {
            assert!(receive(stream).ends_with("up 1\n"));
        }
    }
}
