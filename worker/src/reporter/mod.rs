//! Where a worker counts and logs refusals, posts them for the sandbox, and prints traces.

mod board;
mod outlet;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use proxycore::{Caller, Errno, Refusal, Reporter, Traced, short_name};

use crate::status::{RefusalKind, Refusals, ended};
use crate::{Mounts, Spec};
use board::Board;
use outlet::{Line, Outlet};

/// Refusals of further kinds are counted only in the total.
const MAX_KINDS: usize = 256;
const MAX_REASON_CHARS: usize = 512;

/// Libraries try a refused call in several forms: libmlx5 asks for DEVX three times at every open.
const REPEAT_WITHIN: Duration = Duration::from_secs(1);

/// Each kind has its own rate, so that a flood of one does not hide the first of another.
const KIND_RATE: Rate = Rate {
    burst: 10,
    interval: Duration::from_secs(10),
};
const GRANT_RATE: Rate = Rate {
    burst: 200,
    interval: Duration::from_secs(1),
};

pub struct WorkerReporter {
    grant: String,
    traces: bool,
    book: Mutex<Book>,
    outlet: Outlet,
    board: Board,
}

impl WorkerReporter {
    pub fn new(spec: &Spec, mounts: &Mounts) -> anyhow::Result<WorkerReporter> {
        Ok(WorkerReporter {
            grant: spec.grant.clone(),
            traces: spec.trace,
            book: Mutex::default(),
            outlet: Outlet::new(Line::print),
            board: Board::new(mounts)?,
        })
    }

    pub fn refusals(&self) -> Refusals {
        let book = self.book.lock();
        let kinds = book.kinds.iter().map(|(kind, tally)| RefusalKind {
            device: kind.device.clone(),
            method: kind.method.to_owned(),
            errno: Errno(kind.errno).to_string(),
            count: tally.count,
            last_reason: tally.last_reason.clone(),
        });
        Refusals {
            total: book.total,
            kinds: kinds.collect(),
        }
    }

    /// Lines that were given up because nobody read the log.
    pub fn lost_lines(&self) -> u64 {
        self.outlet.lost()
    }
}

impl Reporter for WorkerReporter {
    fn refused(&self, caller: Caller, device: &str, operation: &'static str, refusal: &Refusal) {
        let (grant, method, errno) = (&self.grant, short_name(operation), refusal.errno);
        let reason: String = refusal.reason.chars().take(MAX_REASON_CHARS).collect();
        // Libraries try these first in a job that is healthy, and then do without.
        let is_probe = errno == Errno::EPROTONOSUPPORT
            || (method, errno) == ("GET_CONTEXT", Errno::EOPNOTSUPP);
        if !is_probe {
            self.board.post(
                errno,
                &format!("{method} on {device} failed with {errno}: {reason}"),
            );
        }
        let kind = Kind {
            device: device.to_owned(),
            method,
            errno: errno.0,
        };
        let unlogged = (self.book.lock()).enter(kind, caller.tid, &reason, Instant::now());
        let more = match unlogged {
            None => return,
            Some(0) => String::new(),
            Some(count) => format!(" ({count} more like it were not logged)"),
        };
        ended::bequeath(|| self.refusals());
        let process = describe(caller);
        self.outlet.send(Line::Warning(format!(
            "{grant}: refused {method} on {device} for {process} with {errno}: {reason}{more}"
        )));
    }

    fn revoked(&self, device: &str, what: &str) {
        // It is no refusal: a registration cache unmaps memory before it deregisters that.
        if self.traces
            || self
                .book
                .lock()
                .revocations
                .admits(KIND_RATE, Instant::now())
        {
            self.outlet.send(Line::Warning(format!(
                "{}: on {device}, {what}",
                self.grant
            )));
        }
    }

    fn traces(&self) -> bool {
        self.traces
    }

    fn trace(&self, line: &Traced<'_>) {
        self.outlet.send(Line::Trace(line.to_string()));
    }
}

/// The host's pid, and the name that the caller gave itself.
fn describe(caller: Caller) -> String {
    let status = std::fs::read(format!("/proc/{}/status", caller.tid)).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
    match field("Tgid:\t").zip(field("Name:\t")) {
        Some((pid, name)) => format!("{pid} ({name:?})"),
        None => caller.tid.to_string(),
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    device: String,
    method: &'static str,
    errno: i32,
}

#[derive(Default)]
struct Tally {
    count: u64,
    unlogged: u64,
    last_reason: String,
    /// For which thread, and when.
    last_logged: Option<(u32, Instant)>,
    pace: Pace,
}

#[derive(Default)]
struct Book {
    total: u64,
    kinds: BTreeMap<Kind, Tally>,
    other_kinds: Tally,
    revocations: Pace,
    pace: Pace,
}

impl Book {
    /// Counts a refusal. If it is to be logged, returns how many of its kind were not since the last.
    fn enter(&mut self, kind: Kind, tid: u32, reason: &str, now: Instant) -> Option<u64> {
        self.total += 1;
        let tally = if self.kinds.len() < MAX_KINDS || self.kinds.contains_key(&kind) {
            self.kinds.entry(kind).or_default()
        } else {
            &mut self.other_kinds
        };
        tally.count += 1;
        let is_repeat = tally.last_reason == reason
            && (tally.last_logged)
                .is_some_and(|(last, at)| last == tid && now < at + REPEAT_WITHIN);
        reason.clone_into(&mut tally.last_reason);
        if !is_repeat && tally.pace.admits(KIND_RATE, now) && self.pace.admits(GRANT_RATE, now) {
            tally.last_logged = Some((tid, now));
            return Some(std::mem::take(&mut tally.unlogged));
        }
        tally.unlogged += 1;
        None
    }
}

/// So many lines at once, and then one in each interval.
#[derive(Clone, Copy)]
struct Rate {
    burst: u32,
    interval: Duration,
}

/// The time by which the lines so far will have been earned.
#[derive(Default)]
struct Pace(Option<Instant>);

impl Pace {
    fn admits(&mut self, rate: Rate, now: Instant) -> bool {
        let earned = self.0.map_or(now, |earned| earned.max(now)) + rate.interval;
        let admits = earned <= now + rate.interval * rate.burst;
        if admits {
            self.0 = Some(earned);
        }
        admits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind(errno: i32) -> Kind {
        Kind {
            device: "rxe0".to_owned(),
            method: "REG_MR",
            errno,
        }
    }

    #[test]
    fn a_flood_is_counted_in_full_and_hides_no_other_kind() {
        let (mut book, now) = (Book::default(), Instant::now());
        let logged = (0..1000).filter_map(|tid| book.enter(kind(1), tid, "", now));
        assert_eq!(logged.count(), 10);
        assert_eq!(book.enter(kind(2), 1, "", now), Some(0));
        let later = now + KIND_RATE.interval;
        assert_eq!(book.enter(kind(1), 1, "last", later), Some(990));
        assert_eq!(book.enter(kind(1), 1, "last", later), None);
        let tally = &book.kinds[&kind(1)];
        assert_eq!((tally.count, &*tally.last_reason), (1002, "last"));
    }

    #[test]
    fn a_thread_that_repeats_itself_is_logged_once_a_second() {
        let (mut book, now) = (Book::default(), Instant::now());
        assert_eq!(book.enter(kind(1), 1, "DEVX", now), Some(0));
        assert_eq!(book.enter(kind(1), 1, "DEVX", now), None);
        assert_eq!(book.enter(kind(1), 2, "DEVX", now), Some(1));
        assert_eq!(book.enter(kind(1), 2, "other", now), Some(0));
        assert_eq!(
            book.enter(kind(1), 2, "other", now + REPEAT_WITHIN),
            Some(0)
        );
    }

    #[test]
    fn many_kinds_are_bounded_in_memory_and_in_lines() {
        let (mut book, now) = (Book::default(), Instant::now());
        let logged = (0..5000).filter_map(|errno| book.enter(kind(errno), 1, "", now));
        assert_eq!(logged.count(), GRANT_RATE.burst as usize);
        assert_eq!((book.total, book.kinds.len()), (5000, MAX_KINDS));
    }
}
