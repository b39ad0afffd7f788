//! The OCI runtimes on `PATH`.

use std::path::Path;

use super::Finding;
use crate::oci::Runtime;

pub fn findings() -> Vec<Finding> {
    let found = |name: &'static str| Some((name, Runtime::find(Some(Path::new(name))).ok()?));
    let findings: Vec<_> = ["runc", "crun", "runsc"]
        .into_iter()
        .filter_map(found)
        .map(|(name, runtime)| judge(name, &runtime))
        .collect();
    if findings.is_empty() {
        return vec![Finding::warning(
            "runtime",
            "none on PATH; only `exec` and `mount` need none",
            "apt-get install runc",
        )];
    }
    findings
}

fn judge(name: &str, runtime: &Runtime) -> Finding {
    match name {
        "runsc" if runtime.has_rdmaproxy() => Finding::ok(
            "runtime",
            "runsc, which has --rdmaproxy and carries the verbs itself",
        ),
        "runsc" => Finding::warning(
            "runtime",
            "runsc lacks --rdmaproxy, so its sandboxes can discover and query devices, and not send",
            "install a runsc that has --rdmaproxy",
        ),
        _ => Finding::ok("runtime", name),
    }
}
