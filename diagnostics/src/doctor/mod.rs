//! Checks a host, and says how to mend what it finds. It changes nothing.

mod devices;
mod host;
mod runtimes;

use std::fmt;

use common::log::OneLine;
use proxycore::policy::Policy;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// Some use, or some guarantee, is lost.
    Warning,
    /// No sandbox can be served.
    Failure,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub found: String,
    pub fix: Option<String>,
}

impl Finding {
    fn ok(check: &'static str, found: impl Into<String>) -> Finding {
        Finding {
            check,
            level: Level::Ok,
            found: found.into(),
            fix: None,
        }
    }

    fn warning(check: &'static str, found: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding {
            level: Level::Warning,
            fix: Some(fix.into()),
            ..Finding::ok(check, found)
        }
    }

    fn failure(check: &'static str, found: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding {
            level: Level::Failure,
            ..Finding::warning(check, found, fix)
        }
    }

    /// Our errors read "cause; fix".
    fn of_error(check: &'static str, error: &dyn fmt::Display, otherwise: &str) -> Finding {
        let text = format!("{error:#}");
        let (found, fix) = text.split_once("; ").unwrap_or((&text, otherwise));
        Finding::failure(check, found, fix)
    }
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub version: u32,
    /// The worst of the findings'.
    pub level: Level,
    pub findings: Vec<Finding>,
}

/// `policy` is what grants will use, or why it cannot be read.
pub fn examine(policy: anyhow::Result<Policy>) -> Report {
    let mut findings = Vec::new();
    let policy = policy.unwrap_or_else(|error| {
        findings.push(Finding::of_error("policy", &error, "correct that file"));
        Policy::default()
    });
    findings.extend(host::findings(&policy));
    findings.extend(devices::findings());
    findings.extend(runtimes::findings());
    let level = findings
        .iter()
        .map(|finding| finding.level)
        .max()
        .unwrap_or(Level::Ok);
    Report {
        version: 1,
        level,
        findings,
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Finding {
            check,
            level,
            found,
            fix,
        } in &self.findings
        {
            let level = match level {
                Level::Ok => "ok",
                Level::Warning => "warn",
                Level::Failure => "FAIL",
            };
            writeln!(f, "{level:<5} {check:<11} {}", OneLine(found))?;
            if let Some(fix) = fix {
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

/// A kernel setting, without its newline.
fn setting(path: &str) -> Option<String> {
    std::fs::read_to_string(path)
        .ok()
        .map(|text| text.trim_end_matches(['\n', '\0']).to_owned())
}

fn exists(path: &str) -> bool {
    std::path::Path::new(path).exists()
}
