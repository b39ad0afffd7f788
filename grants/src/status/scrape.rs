//! Answers Prometheus: one `GET /metrics` for each connection.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

/// Connections served at once. More wait in the kernel's backlog.
const THREADS: usize = 8;
const MAX_REQUEST: usize = 8 << 10;

/// For a whole request, and for each piece of an answer.
const CLIENT_PATIENCE: Duration = Duration::from_secs(5);

/// Never returns. The workers have `patience` to answer each time.
pub fn serve(listener: &TcpListener, patience: Duration) {
    let accept = || {
        for connection in listener.incoming() {
            match connection {
                // A client that dawdles or leaves is its own trouble.
                Ok(connection) => drop(answer(connection, patience)),
                Err(_) => std::thread::sleep(Duration::from_millis(100)),
            }
        }
    };
    std::thread::scope(|threads| {
        for _ in 0..THREADS {
            threads.spawn(accept);
        }
    });
}

fn answer(mut connection: TcpStream, patience: Duration) -> io::Result<()> {
    let head = read_head(&mut connection)?;
    let mut words = head.split([' ', '?']);
    let (method, path) = (words.next(), words.next());
    let (status, body) = match (method, path) {
        (Some("GET" | "HEAD"), Some("/metrics")) => match super::collect(patience) {
            Ok(report) => ("200 OK", super::metrics::to_metrics(&report)),
            Err(error) => ("500 Internal Server Error", format!("{error:#}\n")),
        },
        _ => ("404 Not Found", "Only GET /metrics is served.\n".to_owned()),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if method == Some("HEAD") { "" } else { &body }
    );
    connection.set_write_timeout(Some(CLIENT_PATIENCE))?;
    connection.write_all(response.as_bytes())
}

fn read_head(connection: &mut TcpStream) -> io::Result<String> {
    let deadline = Instant::now() + CLIENT_PATIENCE;
    let (mut head, mut len) = ([0; MAX_REQUEST], 0);
    while !head[..len].windows(4).any(|end| end == b"\r\n\r\n") {
        // A timeout of zero is an error, and a full buffer reads as the end.
        connection.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        match connection.read(&mut head[len..])? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => len += count,
        }
    }
    Ok(String::from_utf8_lossy(&head[..len]).into_owned())
}
