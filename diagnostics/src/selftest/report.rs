//! The self-test's report, which compares the run on the bare device (without the proxy) with the run behind the
//! proxy.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::outcome::CheckOutcome;

/// The whole report. It serializes to the JSON form, and displays as the text form.
#[derive(Serialize)]
pub struct SelftestReport {
    /// The version of the JSON form.
    pub version: u32,
    /// This program's version.
    pub rdmaproxy: &'static str,
    /// The kernel's release.
    pub kernel: String,
    /// The library's file name, which ends in its version.
    pub libibverbs: String,
    /// The version of the runtime that ran the proxied checks, if one did.
    pub runtime: Option<String>,
    /// The comparison for each device.
    pub devices: Vec<Comparison>,
}

/// The results of one run of the checks.
#[derive(Serialize)]
pub struct Run {
    /// The outcome of each check, in order. A run that crashed has none.
    pub outcomes: Vec<CheckOutcome>,
    /// The lines of the run's standard error, and of the proxy's log, which names what it refused.
    pub log: Vec<String>,
}

/// The conclusion about one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The runs agree, errors included, and they moved data.
    Passed,
    /// The runs differ, or the proxied run failed a check that the bare run does not have.
    Failed,
    /// The runs agree, but moved no data.
    Inconclusive,
}

/// The two runs on one device.
#[derive(Serialize)]
pub struct Comparison {
    device: String,
    /// The conclusion from the two runs.
    pub verdict: Verdict,
    bare: Run,
    proxied: Run,
}

impl Run {
    fn find(&self, check: &str) -> Option<&CheckOutcome> {
        self.outcomes.iter().find(|outcome| outcome.check == check)
    }

    /// Returns the outcomes of the checks that `other` did not run.
    fn not_in<'a>(&'a self, other: &Run) -> impl Iterator<Item = &'a CheckOutcome> {
        let is_new = |outcome: &&CheckOutcome| other.find(&outcome.check).is_none();
        self.outcomes.iter().filter(is_new)
    }

    /// Whether this run has the same check as `other`, with the same result and detail.
    fn agrees_with(&self, other: &CheckOutcome) -> bool {
        self.find(&other.check)
            .is_some_and(|own| (own.worked, &own.detail) == (other.worked, &other.detail))
    }
}

impl Comparison {
    /// Compares the two runs, and decides the verdict.
    pub fn new(device: String, bare: Run, proxied: Run) -> Comparison {
        let agrees = bare.outcomes.iter().all(|each| proxied.agrees_with(each));
        let moved_data = |each: &CheckOutcome| each.is_traffic && each.worked;
        let verdict = if !agrees || proxied.not_in(&bare).any(|each| !each.worked) {
            Verdict::Failed
        } else if bare.outcomes.iter().any(moved_data) {
            Verdict::Passed
        } else {
            Verdict::Inconclusive
        };
        Comparison {
            device,
            verdict,
            bare,
            proxied,
        }
    }
}

/// Formats one run's column for one check.
fn cell(outcome: Option<&CheckOutcome>) -> String {
    match outcome {
        Some(outcome) if outcome.worked => {
            let seconds = Duration::from_micros(outcome.microseconds).as_secs_f64();
            format!("ok {:>8.1} ms", seconds * 1000.0)
        }
        Some(_) => "error".to_owned(),
        None => "not run".to_owned(),
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.device.escape_debug().to_string();
        writeln!(f, "{device:<32} {:<16} proxied", "bare")?;
        let mut row = |check: &str, bare: &str, proxied: &str, note: &str| {
            let line = format!("  {check:<30} {bare:<16} {proxied:<16} {note}");
            writeln!(f, "{}", line.trim_end())
        };
        for bare in &self.bare.outcomes {
            let proxied = self.proxied.find(&bare.check);
            let note = match proxied {
                _ if self.proxied.agrees_with(bare) => bare.detail.clone(),
                Some(proxied) => format!(
                    "DIFFERS: bare {:?}, proxied {:?}",
                    bare.detail, proxied.detail
                ),
                None => "DIFFERS".to_owned(),
            };
            row(&bare.check, &cell(Some(bare)), &cell(proxied), &note)?;
        }
        for proxied in self.proxied.not_in(&self.bare) {
            row(&proxied.check, "", &cell(Some(proxied)), &proxied.detail)?;
        }
        for (name, run) in [("bare", &self.bare), ("proxied", &self.proxied)] {
            for line in &run.log {
                writeln!(f, "  {name} log: {line}")?;
            }
        }
        f.write_str(match self.verdict {
            Verdict::Passed => "PASSED: the proxy behaves as the bare device does\n",
            Verdict::Failed => "FAILED: the proxy differs from the bare device; please attach this report to an issue\n",
            Verdict::Inconclusive => "INCONCLUSIVE: the bare device moved no data either; check its link, or try --port and --gid-index\n",
        })
    }
}

impl fmt::Display for SelftestReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "rdmaproxy {}, Linux {}, {}",
            self.rdmaproxy, self.kernel, self.libibverbs
        )?;
        if let Some(runtime) = &self.runtime {
            writeln!(f, "{runtime}")?;
        }
        self.devices
            .iter()
            .try_for_each(|device| write!(f, "\n{device}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(outcomes: &[(&str, bool, &str)]) -> Run {
        let outcomes = outcomes.iter().map(|(check, worked, detail)| CheckOutcome {
            check: (*check).to_owned(),
            is_traffic: *check == "send",
            worked: *worked,
            detail: (*detail).to_owned(),
            microseconds: 0,
        });
        Run {
            outcomes: outcomes.collect(),
            log: Vec::new(),
        }
    }

    #[test]
    fn a_pass_needs_agreement_and_traffic() {
        let verdict =
            |bare, proxied| Comparison::new(String::new(), run(bare), run(proxied)).verdict;
        let healthy = &[("send", true, ""), ("probe", false, "EOPNOTSUPP")][..];
        let down = &[("send", false, "ENODEV")][..];
        assert_eq!(verdict(healthy, healthy), Verdict::Passed);
        assert_eq!(
            verdict(healthy, &[("send", true, ""), ("probe", false, "EINVAL")]),
            Verdict::Failed
        );
        assert_eq!(verdict(healthy, &[]), Verdict::Failed);
        let sends = &healthy[..1];
        assert_eq!(verdict(sends, healthy), Verdict::Failed);
        assert_eq!(
            verdict(sends, &[("send", true, ""), ("fork", true, "")]),
            Verdict::Passed
        );
        assert_eq!(verdict(down, down), Verdict::Inconclusive);
        assert_eq!(verdict(&[], &[]), Verdict::Inconclusive);
    }
}
