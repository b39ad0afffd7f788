//! The log files, `/run/rdmaproxy/logs/NAME.log`: one for each grant, a set of devices that is given to a sandbox. Each
//! is rotated at a fixed size, and is kept after the grant's worker process has ended, since it is usually read after a
//! job has failed.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

use crate::RUN_DIRECTORY;
use crate::files::{self, make_directories};

/// The size in bytes at which a log is renamed to `NAME.log.1`, which replaces the previous file of that name.
const MAX_LEN: u64 = 512 << 10;
/// The most bytes of a line that are buffered. A longer line is written in pieces.
const MAX_LINE_LEN: u64 = 16 << 10;
/// How many files [`prune`] keeps of those that no process has open for writing.
const MAX_IDLE_LOGS: usize = 64;

/// Returns the path of a grant's log, which need not exist.
pub fn path(grant: &str) -> PathBuf {
    directory().join(format!("{grant}.log"))
}

fn directory() -> PathBuf {
    Path::new(RUN_DIRECTORY).join("logs")
}

/// Appends a line to a grant's log from a process other than its worker, such as a hook. Errors are ignored, since
/// a log that cannot be written must not stop a container.
pub fn note(grant: &str, text: &str) {
    if let Ok(mut log) = LogFile::open(path(grant)) {
        let text = text.replace(char::is_control, " ");
        log.append(format!("rdmaproxy: {grant}: {text}\n").as_bytes());
    }
}

/// Returns the current time in UTC, in the format of RFC 3339.
pub fn now() -> String {
    let mut time = String::new();
    let _ = SystemTime.format_time(&mut Writer::new(&mut time));
    time
}

/// A log that is open for appending.
pub struct LogFile {
    path: PathBuf,
    /// The open file. It holds a shared `flock`, which tells [`prune`] that the log is in use.
    file: File,
}

impl LogFile {
    /// Opens the log at `path`, and creates it and its directory if necessary.
    pub fn open(path: PathBuf) -> anyhow::Result<LogFile> {
        path.parent().map_or(Ok(()), make_directories)?;
        let file = files::private_file(&path).and_then(|file| file.lock_shared().map(|()| file));
        let file = file.with_context(|| format!("cannot open {}", path.display()))?;
        Ok(LogFile { path, file })
    }

    /// Copies lines from `source` until it ends. Lines that cannot be written are dropped, so a full disk never
    /// blocks the process that writes to `source`.
    pub fn follow(mut self, source: impl Read) {
        let mut source = BufReader::new(source);
        let mut line = Vec::new();
        while (&mut source)
            .take(MAX_LINE_LEN)
            .read_until(b'\n', &mut line)
            .is_ok_and(|count| count > 0)
        {
            self.append(&line);
            line.clear();
        }
    }

    /// Writes a line after a timestamp. A full log is rotated first.
    fn append(&mut self, line: &[u8]) {
        if self.file.metadata().is_ok_and(|file| file.len() >= MAX_LEN) {
            let _ = fs::rename(&self.path, self.path.with_extension("log.1"));
            match LogFile::open(self.path.clone()) {
                Ok(fresh) => *self = fresh,
                Err(_) => return,
            }
        }
        let _ = self
            .file
            .write_all(&[now().as_bytes(), b" ", line].concat());
    }
}

/// Removes logs that are not in use: the empty ones, and all but the newest 64 of the others. Errors are ignored.
pub fn prune() {
    prune_in(&directory());
}

fn prune_in(directory: &Path) {
    let mut idle = Vec::new();
    for name in files::names_in(directory).unwrap_or_default() {
        let path = directory.join(name);
        let Some(file) = File::open(&path).ok().filter(|f| f.try_lock().is_ok()) else {
            continue;
        };
        match file.metadata() {
            Ok(metadata) if metadata.len() == 0 => drop(fs::remove_file(path)),
            Ok(metadata) => idle.push((metadata.modified().ok(), path)),
            Err(_) => {}
        }
    }
    idle.sort();
    for (_, path) in idle.iter().rev().skip(MAX_IDLE_LOGS) {
        let _ = fs::remove_file(path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_is_bounded_and_keeps_its_last_lines() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("job.log");
        let lines = format!("{}\n", "x".repeat(1000)).repeat(4000) + "the last\n";
        LogFile::open(path.clone())
            .unwrap()
            .follow(lines.as_bytes());
        assert!(fs::read_to_string(&path).unwrap().ends_with("Z the last\n"));
        let names = files::names_in(directory.path()).unwrap();
        assert_eq!(names.len(), 2);
        for name in names {
            assert!(fs::metadata(directory.path().join(name)).unwrap().len() < MAX_LEN + 2000);
        }
    }

    #[test]
    fn pruning_spares_a_log_in_use() {
        let directory = tempfile::tempdir().unwrap();
        let in_use = LogFile::open(directory.path().join("live.log")).unwrap();
        fs::write(directory.path().join("empty.log"), "").unwrap();
        for number in 0..MAX_IDLE_LOGS + 5 {
            fs::write(directory.path().join(format!("{number}.log")), "x").unwrap();
        }
        prune_in(directory.path());
        assert!(in_use.path.exists());
        assert!(!directory.path().join("empty.log").exists());
        assert_eq!(
            files::names_in(directory.path()).unwrap().len(),
            MAX_IDLE_LOGS + 1
        );
    }
}
