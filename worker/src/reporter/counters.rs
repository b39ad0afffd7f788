//! Counts the calls that a worker, the host process that serves a sandbox, refuses, and decides which of them are
//! logged.
//!
//! The sandbox can cause refusals at will, so both the memory for the counts and the rate of log lines are bounded.
//! Refusals are of one kind if they have the same device, method and errno.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use proxycore::Errno;

use super::rate_limit::{Rate, RateLimiter};
use crate::status::{RefusalKind, Refusals};

/// How many kinds have a counter of their own. Refusals of further kinds show only in the total.
const MAX_KINDS: usize = 256;

/// A thread's refusal is not logged again within this time. Libraries try a refused call in several forms.
const REPEAT_WITHIN: Duration = Duration::from_secs(1);

/// The rate of log lines for each kind, so that a flood of one kind does not hide the first of another.
pub const KIND_RATE: Rate = Rate {
    burst: 10,
    interval: Duration::from_secs(10),
};
/// The rate of log lines for all kinds together.
const GRANT_RATE: Rate = Rate {
    burst: 200,
    interval: Duration::from_secs(1),
};

/// What identifies a kind of refusal.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct RefusalKey {
    /// The name of the device on which the call was made.
    pub device: String,
    /// The short name of the method or command, such as `REG_MR`.
    pub method: &'static str,
    /// The error that the caller got.
    pub errno: i32,
}

/// The refusals of one kind.
#[derive(Default)]
struct KindCounter {
    count: u64,
    /// How many have not been logged since the last that was.
    unlogged: u64,
    last_reason: String,
    /// The thread whose refusal was last logged, and when.
    last_logged: Option<(u32, Instant)>,
    limiter: RateLimiter,
}

/// The counts of all refusals of one worker.
#[derive(Default)]
pub struct RefusalCounters {
    total: u64,
    kinds: BTreeMap<RefusalKey, KindCounter>,
    /// The counter that all kinds past [`MAX_KINDS`] share, to limit their log lines.
    other_kinds: KindCounter,
    limiter: RateLimiter,
}

impl RefusalCounters {
    /// Counts a refusal of a call by the thread `tid`. Returns `None` if it is not to be logged, and otherwise how
    /// many of its kind went unlogged since the last line.
    pub fn count(&mut self, key: RefusalKey, tid: u32, reason: &str, now: Instant) -> Option<u64> {
        self.total += 1;
        let counter = if self.kinds.len() < MAX_KINDS || self.kinds.contains_key(&key) {
            self.kinds.entry(key).or_default()
        } else {
            &mut self.other_kinds
        };
        counter.count += 1;
        let is_repeat = counter.last_reason == reason
            && (counter.last_logged)
                .is_some_and(|(last, at)| last == tid && now < at + REPEAT_WITHIN);
        reason.clone_into(&mut counter.last_reason);
        if !is_repeat
            && counter.limiter.allow(KIND_RATE, now)
            && self.limiter.allow(GRANT_RATE, now)
        {
            counter.last_logged = Some((tid, now));
            return Some(std::mem::take(&mut counter.unlogged));
        }
        counter.unlogged += 1;
        None
    }

    /// Copies the counts into the format of `rdmaproxy status`.
    pub fn snapshot(&self) -> Refusals {
        let kinds = self.kinds.iter().map(|(key, counter)| RefusalKind {
            device: key.device.clone(),
            method: key.method.to_owned(),
            errno: Errno(key.errno).to_string(),
            count: counter.count,
            last_reason: counter.last_reason.clone(),
        });
        Refusals {
            total: self.total,
            kinds: kinds.collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(errno: i32) -> RefusalKey {
        RefusalKey {
            device: "rxe0".to_owned(),
            method: "REG_MR",
            errno,
        }
    }

    #[test]
    fn a_flood_is_counted_in_full_and_hides_no_other_kind() {
        let (mut counters, now) = (RefusalCounters::default(), Instant::now());
        let logged = (0..1000).filter_map(|tid| counters.count(key(1), tid, "", now));
        assert_eq!(logged.count(), 10);
        assert_eq!(counters.count(key(2), 1, "", now), Some(0));
        let later = now + KIND_RATE.interval;
        assert_eq!(counters.count(key(1), 1, "last", later), Some(990));
        assert_eq!(counters.count(key(1), 1, "last", later), None);
        let counter = &counters.kinds[&key(1)];
        assert_eq!((counter.count, &*counter.last_reason), (1002, "last"));
    }

    #[test]
    fn a_thread_that_repeats_itself_is_logged_once_a_second() {
        let (mut counters, now) = (RefusalCounters::default(), Instant::now());
        assert_eq!(counters.count(key(1), 1, "DEVX", now), Some(0));
        assert_eq!(counters.count(key(1), 1, "DEVX", now), None);
        assert_eq!(counters.count(key(1), 2, "DEVX", now), Some(1));
        assert_eq!(counters.count(key(1), 2, "other", now), Some(0));
        assert_eq!(
            counters.count(key(1), 2, "other", now + REPEAT_WITHIN),
            Some(0)
        );
    }

    #[test]
    fn many_kinds_are_bounded_in_memory_and_in_lines() {
        let (mut counters, now) = (RefusalCounters::default(), Instant::now());
        let logged = (0..5000).filter_map(|errno| counters.count(key(errno), 1, "", now));
        assert_eq!(logged.count(), GRANT_RATE.burst as usize);
        assert_eq!((counters.total, counters.kinds.len()), (5000, MAX_KINDS));
    }
}
