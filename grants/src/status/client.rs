//! Collects the status of every worker on the host. A worker is the process that serves one grant, a sandbox's set of
//! RDMA devices. Each listens on a Unix socket, and sends one JSON document to whoever connects.

use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use worker::status::origin::Origin;
use worker::status::sockets::{StatusSocket, clear_stale, directory};
use worker::status::{GrantStatus, StatusReport, UnresponsiveWorker, ended, waived};

use super::policy;

/// The most bytes that are read from one worker.
const MAX_ANSWER_LEN: u64 = 4 << 20;

/// How many workers are asked at once: well within the usual limit of 1,024 descriptors.
const BATCH_SIZE: usize = 256;

/// Returns the status of every worker, and the records of those that have ended recently. The workers of a batch
/// are asked at the same time, and those that have not answered after `timeout` are reported as unresponsive.
pub fn collect(timeout: Duration) -> anyhow::Result<StatusReport> {
    clear_stale();
    let sockets = match StatusSocket::all() {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            bail!("only root may ask the workers; run it with sudo")
        }
        listed => listed.with_context(|| format!("cannot list {}", directory().display()))?,
    };
    let (mut grants, mut unresponsive) = (Vec::new(), Vec::new());
    for batch in sockets.chunks(BATCH_SIZE) {
        let connections: Vec<_> = batch.iter().map(StatusSocket::connect).collect();
        let deadline = Instant::now() + timeout;
        for (socket, connection) in batch.iter().zip(connections) {
            let origin = Origin::read(&socket.instance);
            let origin = origin
                .inspect_err(|error| tracing::warn!("{error:#}"))
                .unwrap_or_default();
            match connection.and_then(|connection| read_answer(connection, deadline)) {
                Ok(answer) => grants.push(waived::add_to(identified(answer, socket, origin))),
                // The socket was left by a worker that has ended.
                Err(_) if socket.is_stale() => {}
                Err(error) => unresponsive.push(UnresponsiveWorker {
                    instance: socket.instance.clone(),
                    worker_pid: socket.pid,
                    workload: origin.map(|it| it.workload).unwrap_or_default(),
                    error: match error.kind() {
                        ErrorKind::WouldBlock => "no answer in time; is it stopped?".to_owned(),
                        _ => error.to_string(),
                    },
                }),
            }
        }
    }
    grants.sort_by(|a, b| (&a.name, &a.instance).cmp(&(&b.name, &b.instance)));
    unresponsive.sort_by_key(|worker| worker.worker_pid);
    Ok(StatusReport {
        version: StatusReport::VERSION,
        grants,
        unresponsive,
        ended: ended::all(),
    })
}

/// Replaces what an answer says of its grant's identity with what root has recorded. The answer is from the unprivileged
/// parser, which must not pass for another grant's.
fn identified(answer: GrantStatus, socket: &StatusSocket, origin: Option<Origin>) -> GrantStatus {
    let origin = origin.as_ref();
    GrantStatus {
        name: origin.map_or(answer.name, |it| it.name.clone()),
        instance: socket.instance.clone(),
        worker_pid: socket.pid,
        workload: origin.map(|it| it.workload.clone()).unwrap_or_default(),
        worker_version: origin.map(|it| it.worker_version.clone()),
        policy: origin.map(policy::examine).unwrap_or_default(),
        ..answer
    }
}

/// Reads and parses one worker's answer.
fn read_answer(connection: UnixStream, deadline: Instant) -> io::Result<GrantStatus> {
    // Past the deadline, an answer that has arrived is still taken. The timeout is at least 1 ms, since zero is
    // refused.
    let left = deadline.saturating_duration_since(Instant::now());
    connection.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
    let mut text = Vec::new();
    connection.take(MAX_ANSWER_LEN).read_to_end(&mut text)?;
    Ok(serde_json::from_slice(&text)?)
}
