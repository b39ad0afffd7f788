//! Copies a worker's log to ours, and to its container's.
//!
//! A refused program sees only an errno, and usually exits. Its owner can read neither the node's files nor our
//! log, so the reason has to be in `kubectl logs`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

use crate::ledger::Running;
use crate::pods::Container;

/// The most that is copied at a time. A tenant decides how often it is refused.
const MOST_BYTES: u64 = 8 << 10;

pub struct Relay {
    log: PathBuf,
    /// Of the file that `copied` counts in. A full log is renamed, and a new one begun.
    inode: u64,
    copied: u64,
    container: Option<Container>,
}

impl Relay {
    pub fn from_start(grant: &Running) -> Relay {
        Relay {
            log: grant.log.clone(),
            inode: 0,
            copied: 0,
            container: grant.container.clone(),
        }
    }

    pub fn from_end(grant: &Running) -> Relay {
        let (inode, copied) = fs::metadata(&grant.log).map_or((0, 0), |log| (log.ino(), log.len()));
        Relay {
            inode,
            copied,
            ..Relay::from_start(grant)
        }
    }

    pub fn copy(&mut self, pod_logs: &Path) {
        let lines = self.new_lines().unwrap_or_default();
        if lines.is_empty() {
            return;
        }
        let prefix = self
            .container
            .as_ref()
            .map(|container| format!("{container}: "))
            .unwrap_or_default();
        lines
            .iter()
            .for_each(|line| tracing::warn!("{prefix}{line}"));
        if let Some(path) = self
            .container
            .as_ref()
            .and_then(|container| current_log(pod_logs, container))
        {
            append(&path, &lines);
        }
    }

    fn new_lines(&mut self) -> io::Result<Vec<String>> {
        let log = File::open(&self.log)?;
        let (inode, length) = log.metadata().map(|log| (log.ino(), log.len()))?;
        if inode != self.inode || length < self.copied {
            (self.inode, self.copied) = (inode, 0);
        }
        let waiting = length - self.copied;
        let mut bytes = vec![0; waiting.min(MOST_BYTES) as usize];
        log.read_exact_at(&mut bytes, self.copied)?;
        let whole = bytes
            .iter()
            .rposition(|byte| *byte == b'\n')
            .map_or(0, |last| last + 1);
        let text = String::from_utf8_lossy(&bytes[..whole]);
        let message = |line: &str| {
            line.split_once("rdmaproxy: ")
                .map_or(line, |(_time, rest)| rest)
                .to_owned()
        };
        let mut lines: Vec<_> = text.lines().map(message).collect();
        if waiting > MOST_BYTES {
            lines.push(format!(
                "{} bytes of further messages were left out",
                waiting - whole as u64
            ));
            self.copied = length;
        } else {
            self.copied += whole as u64;
        }
        Ok(lines)
    }
}

/// `NAMESPACE_POD_UID/CONTAINER/RESTARTS.log`. We are not told the UID, and an earlier pod may have had the name.
fn current_log(pod_logs: &Path, container: &Container) -> Option<PathBuf> {
    let prefix = format!("{}_{}_", container.namespace, container.pod);
    let pods = fs::read_dir(pod_logs).ok()?.flatten();
    let pods = pods.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
    let pod = pods.max_by_key(|entry| {
        entry
            .metadata()
            .and_then(|metadata| metadata.modified())
            .ok()
    })?;
    let restarts = |path: &Path| {
        path.file_name()?
            .to_str()?
            .strip_suffix(".log")?
            .parse::<u64>()
            .ok()
    };
    let logs = fs::read_dir(pod.path().join(&container.name))
        .ok()?
        .flatten()
        .map(|entry| entry.path());
    Some(
        logs.filter_map(|path| Some((restarts(&path)?, path)))
            .max()?
            .1,
    )
}

/// In the runtimes' format, and in one write: the runtime appends to the same file.
fn append(path: &Path, lines: &[String]) {
    let mut now = String::new();
    let _ = SystemTime.format_time(&mut Writer::new(&mut now));
    let records: Vec<_> = lines
        .iter()
        .map(|line| format!("{now} stderr F rdmaproxy: {line}\n"))
        .collect();
    let file = File::options()
        .append(true)
        .custom_flags(libc::O_NOFOLLOW)
        .open(path);
    // The pod may have been deleted; our own log has the lines.
    let _ = file.and_then(|mut file| file.write_all(records.concat().as_bytes()));
}
