//! Writes the log from a thread of its own. Its reader may stall, and under `exec` the tenant can fill it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// How long a call waits for its line, so that the line comes before what the caller prints next.
const PATIENCE: Duration = Duration::from_secs(2);
const BACKLOG: usize = 256;

pub enum Line {
    Warning(String),
    Trace(String),
}

impl Line {
    pub fn print(self) {
        match self {
            Line::Warning(text) => tracing::warn!("{text}"),
            Line::Trace(text) => common::log::line(format_args!("{text}")),
        }
    }
}

/// A line, and a sender that is dropped once it is written.
type Entry = (Line, SyncSender<()>);

pub struct Outlet {
    print: fn(Line),
    /// Made with the first line, so the thread inherits the worker's seccomp filter.
    queue: OnceLock<SyncSender<Entry>>,
    /// Nobody waits for a log that is stuck, until it has caught up.
    is_stalled: Arc<AtomicBool>,
    lost: AtomicU64,
}

impl Outlet {
    pub fn new(print: fn(Line)) -> Outlet {
        Outlet {
            print,
            queue: OnceLock::new(),
            is_stalled: Arc::default(),
            lost: AtomicU64::new(0),
        }
    }

    pub fn send(&self, line: Line) {
        let (receipt, written) = mpsc::sync_channel(0);
        let queue = self.queue.get_or_init(|| self.start());
        if queue.try_send((line, receipt)).is_err() {
            self.lost.fetch_add(1, Ordering::Relaxed);
        } else if !self.is_stalled.load(Ordering::Relaxed)
            && written.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout)
        {
            self.is_stalled.store(true, Ordering::Relaxed);
        }
    }

    pub fn lost(&self) -> u64 {
        self.lost.load(Ordering::Relaxed)
    }

    fn start(&self) -> SyncSender<Entry> {
        let (queue, entries) = mpsc::sync_channel(BACKLOG);
        let (print, is_stalled) = (self.print, Arc::clone(&self.is_stalled));
        // Without the thread the queue is closed, and lines are counted as lost.
        let _ = std::thread::Builder::new()
            .name("journal".to_owned())
            .stack_size(128 << 10)
            .spawn(move || drain(&entries, print, &is_stalled));
        queue
    }
}

fn drain(entries: &Receiver<Entry>, print: fn(Line), is_stalled: &AtomicBool) {
    while let Ok(first) = entries.recv() {
        for (line, _receipt) in std::iter::once(first).chain(entries.try_iter()) {
            print(line);
        }
        is_stalled.store(false, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stuck_log_costs_lines_and_holds_no_call() {
        let outlet = Outlet::new(|_| {
            loop {
                std::thread::park();
            }
        });
        for _ in 0..10_000 {
            outlet.send(Line::Trace(String::new()));
        }
        assert!(outlet.lost() >= 10_000 - 1 - BACKLOG as u64);
    }
}
