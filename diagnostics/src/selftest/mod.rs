//! `rdmaproxy selftest`: runs the same verbs checks on the bare device (without the proxy) and behind the proxy,
//! and compares them.
//!
//! Each of the two runs is a child process, called a probe: this program again, as `selftest --probe=DEVICE`.
//! It prints its outcomes as JSON for the parent to read.

mod bundle;
mod checks;
mod dma_buf;
mod loopback;
mod memory;
mod outcome;
mod report;
mod route;
mod verbs;

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use grants::served::DEVICES_VARIABLE;
use oci::{Runtime, RuntimeKind};
use procfs::process::{MMapPath, Process};

use bundle::TestBundle;
use report::{Comparison, Run, SelftestReport, Verdict};
use verbs::Library;

/// The version of the report's JSON form.
const JSON_VERSION: u32 = 1;

/// What to test, and how.
pub struct Options {
    /// The devices to test. Empty tests every device.
    pub device: Vec<String>,
    /// The policy file for the proxied run.
    pub policy: Option<PathBuf>,
    /// The OCI runtime of the proxied run. Without one, `rdmaproxy exec` runs it.
    pub runtime: Option<PathBuf>,
    /// The port to use, if not the first that is active.
    pub port: Option<u8>,
    /// The index of the port's address (GID) to use, if not the first with an IPv4 address.
    pub gid_index: Option<u8>,
    /// Whether the report is JSON.
    pub json: bool,
    /// If set, this process is a probe: it runs the checks on this device, and prints their outcomes.
    pub probe: Option<String>,
    /// Whether the proxied run is under runsc. Both probes are told, so that they run comparable checks.
    pub gvisor: bool,
    /// The runtime's global flags.
    pub flags: Vec<OsString>,
}

/// Runs the self-test, and passes its report to `print`. Fails unless every device passed.
pub fn run(options: Options, print: impl FnOnce(&str) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let library = Library::load()?;
    if let Some(device) = &options.probe {
        // Behind the proxy the probe has one device, which the policy's `stable_names` may have renamed.
        let granted = env::var(DEVICES_VARIABLE).ok();
        let device = granted.as_ref().unwrap_or(device);
        let (port, gid_index) = (options.port, options.gid_index);
        let outcomes = checks::run(&library, device, port, gid_index, options.gvisor);
        // The outcomes get a line of their own, since libmlx5 prints each failed completion there too.
        let line = serde_json::to_string(&outcomes)?;
        return Ok(writeln!(io::stdout(), "\n{line}")?);
    }
    let find = |name| Runtime::find(Some(name));
    let runtime = options.runtime.as_deref().map(find).transpose()?;
    let report = SelftestReport {
        version: JSON_VERSION,
        rdmaproxy: env!("CARGO_PKG_VERSION"),
        kernel: crate::kernel::release(),
        libibverbs: libibverbs_file_name().unwrap_or_else(|| "libibverbs".to_owned()),
        runtime: runtime.as_ref().map(Runtime::version),
        devices: select_devices(&library, &options.device)?
            .into_iter()
            .map(|device| compare(&options, runtime.as_ref(), device))
            .collect::<Result<_, _>>()?,
    };
    let text = if options.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else {
        report.to_string()
    };
    print(&text)?;
    let verdicts = report.devices.iter().map(|device| device.verdict);
    let all = verdicts.len();
    let failed = verdicts.filter(|each| *each != Verdict::Passed).count();
    ensure!(failed == 0, "{failed} of {all} devices did not pass");
    Ok(())
}

/// Returns the sorted names of the `wanted` devices, or of all if none is named. Fails if libibverbs does not
/// find one of them, or finds none.
fn select_devices(library: &Library, wanted: &[String]) -> anyhow::Result<Vec<String>> {
    let mut present = library.device_names();
    present.sort();
    ensure!(
        !present.is_empty(),
        "libibverbs finds no device: load ib_uverbs and the device's driver, and install its user-space driver (ibverbs-providers)"
    );
    for name in wanted {
        ensure!(
            present.contains(name),
            "libibverbs finds no device {name:?}; it has {present:?}"
        );
    }
    present.retain(|name| wanted.is_empty() || wanted.contains(name));
    Ok(present)
}

/// Returns the file name of the libibverbs that is loaded, which ends in its version.
fn libibverbs_file_name() -> Option<String> {
    let maps = Process::myself().ok()?.maps().ok()?;
    maps.iter().find_map(|map| {
        let MMapPath::Path(path) = &map.pathname else {
            return None;
        };
        let name = path.file_name()?.to_str()?;
        name.starts_with("libibverbs.so").then(|| name.to_owned())
    })
}

/// Runs a probe on the bare device and one behind the proxy: under `rdmaproxy exec`, or in a container of
/// `runtime`. Each is a process of its own, so that a crash is reported too.
fn compare(
    options: &Options,
    runtime: Option<&Runtime>,
    device: String,
) -> anyhow::Result<Comparison> {
    let program = env::current_exe().context("cannot find this program's file")?;
    let mut probe = vec!["selftest".to_owned(), format!("--probe={device}")];
    probe.extend(options.port.map(|port| format!("--port={port}")));
    if let Some(index) = options.gid_index {
        probe.push(format!("--gid-index={index}"));
    }
    if runtime.is_some_and(|runtime| runtime.kind() == RuntimeKind::Runsc) {
        probe.push("--gvisor".to_owned());
    }
    let bare = run_probe(
        Command::new(&program)
            .args(&probe)
            .env_remove(DEVICES_VARIABLE),
    )?;

    let mut command = Command::new(&program);
    command.arg(if runtime.is_some() { "runtime" } else { "exec" });
    if let Some(policy) = &options.policy {
        command.arg("--policy").arg(policy);
    }
    let Some(runtime) = runtime else {
        command.args([&format!("--device={device}"), "--"]);
        let proxied = run_probe(command.arg(&program).args(&probe))?;
        return Ok(Comparison::new(device, bare, proxied));
    };
    let bundle = TestBundle::new(&device, runtime, &probe)?;
    command.arg("--runtime").arg(&runtime.path);
    bundle.add_arguments(&mut command, runtime, &options.flags);
    let mut proxied = run_probe(&mut command)?;
    proxied.log.extend(printable_lines(&bundle.log()));
    Ok(Comparison::new(device, bare, proxied))
}

/// Splits a log into lines, and replaces the control characters in them with spaces.
fn printable_lines(log: &str) -> Vec<String> {
    let printable = |line: &str| line.replace(char::is_control, " ");
    log.lines().map(printable).collect()
}

/// Runs a probe's command, and collects its outcomes and standard error. A probe that fails, or whose output does
/// not parse, has no outcomes. The wait has no time limit.
fn run_probe(command: &mut Command) -> anyhow::Result<Run> {
    let output = command
        .stdin(Stdio::null())
        .output()
        .context("cannot run the checks")?;
    let mut log = printable_lines(&String::from_utf8_lossy(&output.stderr));
    let mut outcomes = Vec::new();
    if output.status.success() {
        let mut lines = output.stdout.split(|byte| *byte == b'\n');
        let parsed = lines.find_map(|line| serde_json::from_slice(line).ok());
        outcomes = parsed.unwrap_or_default();
    } else {
        log.push(format!("it ended with {}", output.status));
    }
    Ok(Run { outcomes, log })
}
