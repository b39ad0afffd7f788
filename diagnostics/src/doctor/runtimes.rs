//! The doctor's checks of `runtime.toml`, which configures the wrapper `rdmaproxy runtime`, and of the OCI
//! runtimes that it names or that are on `PATH`.

use std::path::Path;

use oci::runsc::flags::{KnownFlags, PLATFORM, RDMAPROXY, SYSTRAP};
use oci::settings::{self, RunscProxy, WrapperSettings};
use oci::{Runtime, RuntimeKind};

use super::report::Finding;
use crate::kernel;

/// The name of this module's findings.
const CHECK: &str = "runtime";

/// Returns a finding for any error in `runtime.toml`, and then one for each runtime that is found.
pub fn findings() -> Vec<Finding> {
    let mut findings = Vec::new();
    let settings = WrapperSettings::load(None).unwrap_or_else(|error| {
        findings.push(Finding::of_error(CHECK, &error, "correct that file"));
        WrapperSettings::default()
    });
    let mut runtimes = Vec::new();
    if let Some(name) = &settings.runtime {
        match Runtime::find(Some(name)) {
            Ok(runtime) => runtimes.push((name.as_path(), runtime)),
            Err(error) => {
                let error = error.context(format!("in {}", settings::DEFAULT_PATH));
                findings.push(Finding::of_error(CHECK, &error, "correct that file"));
            }
        }
    }
    for name in ["runc", "crun", "runsc"].map(Path::new) {
        if let Ok(runtime) = Runtime::find(Some(name))
            && !runtimes.iter().any(|(_, known)| known.path == runtime.path)
        {
            runtimes.push((name, runtime));
        }
    }
    if runtimes.is_empty() {
        findings.push(Finding::warning(
            CHECK,
            "none on PATH; only `exec` and `mount` need none",
            "apt-get install runc",
        ));
    }
    findings.extend(runtimes.iter().map(|(name, runtime)| {
        let name = name.to_string_lossy();
        if let Err(error) = runtime.check_is_last() {
            return Finding::of_error("nvidia", &error, "correct runtime.toml");
        }
        match runtime.kind() {
            RuntimeKind::Runsc => {
                check_runsc(&name, &KnownFlags::of(runtime), settings.runsc_proxy)
            }
            _ => Finding::ok(CHECK, name),
        }
    }));
    findings
}

/// Reports whether a sandbox of this runsc, with its default flags, would use rdmaproxy or runsc's own RDMA proxy.
/// rdmaproxy carries traffic only on systrap, one of gVisor's ways ("platforms") to intercept system calls.
fn check_runsc(name: &str, flags: &KnownFlags, proxy: RunscProxy) -> Finding {
    let has_proxy = flags.has(RDMAPROXY);
    let is_systrap = flags.default(PLATFORM) == Some(SYSTRAP);
    let ok = |found: String| Finding::ok(CHECK, found);
    let warning = |found: String, fix: &str| Finding::warning(CHECK, found, fix);
    let native = |why| format!("{name} uses its own proxy, {why}; the policy does not apply");
    let ours = format!("{name}, on systrap: traffic goes through rdmaproxy");
    match proxy {
        RunscProxy::Runsc if has_proxy => ok(native("as runtime.toml says")),
        RunscProxy::Runsc => warning(
            format!("runtime.toml asks for the proxy of {name}, which lacks --rdmaproxy"),
            "remove `runsc_proxy`, or install a runsc that has --rdmaproxy",
        ),
        RunscProxy::Auto if has_proxy && !is_systrap => ok(native("since it is not on systrap")),
        _ if !is_systrap => warning(
            format!(
                "{name} is not on systrap, so its sandboxes can list and query devices, and not send"
            ),
            "install runsc 20240729 or later, which has systrap",
        ),
        // rdmaproxy watches a gVisor sandbox's shared memory with a userfaultfd, which needs Linux 5.19.
        _ if !kernel::is_at_least(&kernel::release(), 5, 19) => warning(
            format!("{name} is on systrap, but this kernel cannot watch a sandbox's memory"),
            "use Linux 5.19 or later",
        ),
        RunscProxy::Auto if has_proxy => {
            ok(ours + ", or with NVIDIA GPUs through runsc's own proxy")
        }
        _ => ok(ours),
    }
}
