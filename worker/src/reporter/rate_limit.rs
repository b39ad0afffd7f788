//! A rate limiter for log lines: a token bucket, kept as one timestamp (the generic cell rate algorithm).

use std::time::{Duration, Instant};

/// A limit of `burst` events at once, and after that one in each `interval`.
#[derive(Clone, Copy)]
pub struct Rate {
    /// The size of the bucket, in events.
    pub burst: u32,
    /// The time in which the bucket regains one event.
    pub interval: Duration,
}

/// The state of one bucket. It starts full.
#[derive(Default)]
pub struct RateLimiter {
    /// When the bucket will be full again, if it has been used.
    full_at: Option<Instant>,
}

impl RateLimiter {
    /// Returns whether `rate` allows one more event at `now`, and if so counts it.
    pub fn allow(&mut self, rate: Rate, now: Instant) -> bool {
        let full_at = self.full_at.map_or(now, |full_at| full_at.max(now)) + rate.interval;
        let is_allowed = full_at <= now + rate.interval * rate.burst;
        if is_allowed {
            self.full_at = Some(full_at);
        }
        is_allowed
    }
}
