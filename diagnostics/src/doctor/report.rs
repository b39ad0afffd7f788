//! The results of `rdmaproxy doctor`, as text and as JSON.

use std::fmt;

use common::log::OneLine;
use serde::Serialize;

/// The version of the JSON form.
const JSON_VERSION: u32 = 1;

/// How serious a finding is, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// Nothing needs fixing.
    Ok,
    /// Sandboxes can be served, but some feature or guarantee is lost.
    Warning,
    /// No sandbox can be served.
    Failure,
}

/// The result of one check.
#[derive(Debug, Serialize)]
pub(super) struct Finding {
    /// The check's name, such as `kernel`. Several findings can share one.
    pub check: &'static str,
    /// How serious the result is.
    pub level: Level,
    /// What was observed.
    pub found: String,
    /// What the operator should do, unless the level is `Ok`.
    pub fix: Option<String>,
}

impl Finding {
    /// Makes a finding that needs no fix.
    pub(super) fn ok(check: &'static str, found: impl Into<String>) -> Finding {
        Finding {
            check,
            level: Level::Ok,
            found: found.into(),
            fix: None,
        }
    }

    /// Makes a finding of level [`Level::Warning`].
    pub(super) fn warning(
        check: &'static str,
        found: impl Into<String>,
        fix: impl Into<String>,
    ) -> Finding {
        Finding {
            level: Level::Warning,
            fix: Some(fix.into()),
            ..Finding::ok(check, found)
        }
    }

    /// Makes a finding of level [`Level::Failure`].
    pub(super) fn failure(
        check: &'static str,
        found: impl Into<String>,
        fix: impl Into<String>,
    ) -> Finding {
        Finding {
            level: Level::Failure,
            ..Finding::warning(check, found, fix)
        }
    }

    /// Makes a failure from one of rdmaproxy's errors, which read "cause; fix". `default_fix` is for an error
    /// that names no fix.
    pub(super) fn of_error(
        check: &'static str,
        error: &dyn fmt::Display,
        default_fix: &str,
    ) -> Finding {
        let text = format!("{error:#}");
        let (found, fix) = text.split_once("; ").unwrap_or((&text, default_fix));
        Finding::failure(check, found, fix)
    }
}

/// All the findings about a host. It serializes to the JSON report, and displays as the text report.
#[derive(Debug, Serialize)]
pub struct DoctorReport {
    version: u32,
    /// The most serious level among the findings.
    pub level: Level,
    findings: Vec<Finding>,
}

impl DoctorReport {
    /// Makes the report of `findings`, which keep their order.
    pub(super) fn new(findings: Vec<Finding>) -> DoctorReport {
        let levels = findings.iter().map(|finding| finding.level);
        DoctorReport {
            version: JSON_VERSION,
            level: levels.max().unwrap_or(Level::Ok),
            findings,
        }
    }
}

impl fmt::Display for DoctorReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for finding in &self.findings {
            let (check, found) = (finding.check, &finding.found);
            let level = match finding.level {
                Level::Ok => "ok",
                Level::Warning => "warn",
                Level::Failure => "FAIL",
            };
            writeln!(f, "{level:<5} {check:<11} {}", OneLine(found))?;
            if let Some(fix) = &finding.fix {
                writeln!(f, "{:<17} fix: {}", "", OneLine(fix))?;
            }
        }
        f.write_str(match self.level {
            Level::Ok => "\nThis host is ready.\n",
            Level::Warning => "\nThis host can serve sandboxes, with the warnings above.\n",
            Level::Failure => "\nThis host cannot serve sandboxes yet.\n",
        })
    }
}
