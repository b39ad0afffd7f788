//! Writes the log of the worker, the host process that serves a sandbox, from a thread of its own, so that a blocked
//! log cannot block the sandbox's calls.
//!
//! The log's reader may stall, and under `rdmaproxy exec` the sandbox shares the worker's standard error and can
//! fill it. Lines then wait in a bounded queue, and further ones are dropped and counted.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// How long a call waits for its line to be written. It waits so that the line comes before whatever the calling
/// program prints next.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);
/// How many lines can wait to be written.
const QUEUE_LEN: usize = 256;

/// A line for the worker's log.
pub enum LogLine {
    /// A warning, which gets the log's usual prefix.
    Warning(String),
    /// A line of `--trace`, which is written as it is.
    Trace(String),
}

impl LogLine {
    /// Writes the line to standard error, which may block.
    pub fn print(self) {
        match self {
            LogLine::Warning(text) => tracing::warn!("{text}"),
            LogLine::Trace(text) => common::log::line(format_args!("{text}")),
        }
    }
}

/// A line, and a sender that is dropped once the line is written, which wakes the thread that waits for that.
type QueuedLine = (LogLine, SyncSender<()>);

/// A queue of log lines, and the thread that writes them.
pub struct LogWriter {
    /// Writes one line. Tests replace [`LogLine::print`] here.
    print: fn(LogLine),
    /// The queue to the thread. Both are made with the first line, so that the thread inherits the seccomp filter
    /// that the worker has installed by then.
    queue: OnceLock<SyncSender<QueuedLine>>,
    /// Set when a write has timed out, until the queue is empty again. Meanwhile no call waits for its line.
    is_stalled: Arc<AtomicBool>,
    /// How many lines were dropped.
    lost: AtomicU64,
}

impl LogWriter {
    /// Makes a writer that passes each line to `print`. It starts no thread yet.
    pub fn new(print: fn(LogLine)) -> LogWriter {
        LogWriter {
            print,
            queue: OnceLock::new(),
            is_stalled: Arc::default(),
            lost: AtomicU64::new(0),
        }
    }

    /// Queues a line, and waits up to [`WRITE_TIMEOUT`] for it to be written. Drops the line if the queue is full.
    pub fn send(&self, line: LogLine) {
        let (done, written) = mpsc::sync_channel(0);
        let queue = self.queue.get_or_init(|| self.start());
        if queue.try_send((line, done)).is_err() {
            self.lost.fetch_add(1, Ordering::Relaxed);
        } else if !self.is_stalled.load(Ordering::Relaxed)
            && written.recv_timeout(WRITE_TIMEOUT) == Err(RecvTimeoutError::Timeout)
        {
            self.is_stalled.store(true, Ordering::Relaxed);
        }
    }

    /// How many lines have been dropped so far.
    pub fn lost(&self) -> u64 {
        self.lost.load(Ordering::Relaxed)
    }

    /// Starts the thread, and returns its queue.
    fn start(&self) -> SyncSender<QueuedLine> {
        let (queue, lines) = mpsc::sync_channel(QUEUE_LEN);
        let (print, is_stalled) = (self.print, Arc::clone(&self.is_stalled));
        // If the thread cannot start, the queue is closed, and every line is counted as lost.
        let thread = common::threads::small_thread("journal", 128);
        let _ = thread.spawn(move || drain(&lines, print, &is_stalled));
        queue
    }
}

/// Writes lines as they arrive, and clears `is_stalled` each time the queue is empty.
fn drain(lines: &Receiver<QueuedLine>, print: fn(LogLine), is_stalled: &AtomicBool) {
    while let Ok(first) = lines.recv() {
        for (line, _done) in std::iter::once(first).chain(lines.try_iter()) {
            print(line);
        }
        is_stalled.store(false, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blocked_log_drops_lines_and_does_not_block_calls() {
        let writer = LogWriter::new(|_| {
            loop {
                std::thread::park();
            }
        });
        for _ in 0..10_000 {
            writer.send(LogLine::Trace(String::new()));
        }
        assert!(writer.lost() >= 10_000 - 1 - QUEUE_LEN as u64);
    }
}
