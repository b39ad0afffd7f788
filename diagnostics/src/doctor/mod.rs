//! `rdmaproxy doctor`: checks whether this host can serve sandboxes, and says how to fix what is lacking. It
//! changes nothing.

mod devices;
mod engines;
mod host;
mod report;
mod runtimes;

use proxycore::policy::Policy;

use report::Finding;
pub use report::{DoctorReport, Level};

/// Runs every check. `policy` is the limits, features and isolation level that sandboxes would get, or the error
/// from loading it, which is then reported while the other checks use the default policy.
pub fn examine(policy: anyhow::Result<Policy>) -> DoctorReport {
    let mut findings = Vec::new();
    let policy = policy.unwrap_or_else(|error| {
        findings.push(Finding::of_error("policy", &error, "correct that file"));
        Policy::default()
    });
    findings.extend(host::findings(&policy));
    findings.extend(devices::findings());
    findings.extend(runtimes::findings());
    findings.extend(engines::findings("/".as_ref()));
    DoctorReport::new(findings)
}
