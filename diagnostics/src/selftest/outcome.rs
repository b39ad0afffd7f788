//! Times the self-test's checks, and records how each one ended.

use std::time::Instant;

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// How one check ended. The process that ran it sends this to its parent as JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckOutcome {
    /// The check's name, by which its outcomes with and without the proxy are matched.
    pub check: String,
    /// Whether the check moves data. A device passes only if such a check worked.
    pub is_traffic: bool,
    /// Whether the check succeeded.
    pub worked: bool,
    /// What was found, or the error. The two runs must agree on it, so it holds nothing that varies.
    pub detail: String,
    /// How long the check took.
    pub microseconds: u64,
}

/// Runs checks, and collects their outcomes in order.
#[derive(Default)]
pub struct CheckRecorder(pub Vec<CheckOutcome>);

impl CheckRecorder {
    /// Runs the check `work`, which returns a value and a detail for the report. Returns the value if it
    /// worked.
    pub fn check_with_detail<T>(
        &mut self,
        check: &str,
        work: impl FnOnce() -> Result<(T, String)>,
    ) -> Option<T> {
        let started = Instant::now();
        let (value, detail) = match work() {
            Ok((value, detail)) => (Some(value), detail),
            Err(error) => (None, format!("{error:#}")),
        };
        let microseconds = started.elapsed().as_micros().try_into().unwrap_or(u64::MAX);
        self.0.push(CheckOutcome {
            check: check.to_owned(),
            is_traffic: false,
            worked: value.is_some(),
            detail,
            microseconds,
        });
        value
    }

    /// Runs a check that has no detail to report, and returns its value if it worked.
    pub fn check<T, E: Into<anyhow::Error>>(
        &mut self,
        check: &str,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Option<T> {
        self.check_with_detail(check, || Ok((work().map_err(Into::into)?, String::new())))
    }

    /// Runs a check that moves data.
    pub fn check_traffic(&mut self, check: &str, work: impl FnOnce() -> Result<()>) {
        self.check(check, work);
        if let Some(outcome) = self.0.last_mut() {
            outcome.is_traffic = true;
        }
    }
}
