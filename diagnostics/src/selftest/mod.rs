//! `rdmaproxy selftest`: the same checks on the bare device and behind the proxy.

mod abi;
mod container;
mod memory;
mod probe;
mod report;
mod verbs;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, ensure};
use oci::{Kind, Runtime};

use container::Container;
use report::{Comparison, Report, Run, Verdict};
use verbs::Library;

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
    /// The GID to use, if not the first with an IPv4 address.
    pub gid_index: Option<u8>,
    /// Whether the report is JSON.
    pub json: bool,
    /// If set, this process is one of the two runs, on this device.
    pub probe: Option<String>,
    /// Whether the proxied run is under runsc.
    pub gvisor: bool,
    /// The runtime's global flags.
    pub flags: Vec<OsString>,
}

/// Runs the test, and gives its report to `print`. Fails unless every device passed.
pub fn run(args: Options, print: impl FnOnce(&str) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let library = Library::load()?;
    if let Some(device) = &args.probe {
        let outcomes = probe::run(&library, device, args.port, args.gid_index, args.gvisor);
        return Ok(serde_json::to_writer(io::stdout(), &outcomes)?);
    }
    let runtime = args
        .runtime
        .as_deref()
        .map(|name| Runtime::find(Some(name)));
    let runtime = runtime.transpose()?;
    let report = Report {
        version: JSON_VERSION,
        rdmaproxy: env!("CARGO_PKG_VERSION"),
        kernel: rustix::system::uname()
            .release()
            .to_string_lossy()
            .into_owned(),
        libibverbs: loaded_file().unwrap_or_else(|| "libibverbs".to_owned()),
        runtime: runtime.as_ref().map(Runtime::version),
        devices: chosen(&library, &args.device)?
            .into_iter()
            .map(|device| compare(&args, runtime.as_ref(), device))
            .collect::<Result<_, _>>()?,
    };
    let text = if args.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else {
        report.to_string()
    };
    print(&text)?;
    let troubled = report
        .devices
        .iter()
        .filter(|device| device.verdict != Verdict::Passed)
        .count();
    ensure!(
        troubled == 0,
        "{troubled} of {} devices did not pass",
        report.devices.len()
    );
    Ok(())
}

fn chosen(library: &Library, wanted: &[String]) -> anyhow::Result<Vec<String>> {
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

/// The library's file name, which ends in its version.
fn loaded_file() -> Option<String> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let mut names = maps.lines().filter_map(|line| line.rsplit('/').next());
    names
        .find(|name| name.starts_with("libibverbs.so"))
        .map(str::to_owned)
}

/// Each run is a process of its own, so that one which crashes is reported too.
fn compare(
    args: &Options,
    runtime: Option<&Runtime>,
    device: String,
) -> anyhow::Result<Comparison> {
    let own = env::current_exe().context("cannot find this program's file")?;
    let mut probe = vec!["selftest".to_owned(), format!("--probe={device}")];
    probe.extend(args.port.map(|port| format!("--port={port}")));
    probe.extend(args.gid_index.map(|index| format!("--gid-index={index}")));
    if runtime.is_some_and(|runtime| runtime.kind() == Kind::Runsc) {
        probe.push("--gvisor".to_owned());
    }
    let bare = run_probe(Command::new(&own).args(&probe))?;

    let mut command = Command::new(&own);
    command.arg(if runtime.is_some() { "runtime" } else { "exec" });
    if let Some(policy) = &args.policy {
        command.arg("--policy").arg(policy);
    }
    let Some(runtime) = runtime else {
        command.args([&format!("--device={device}"), "--"]);
        let proxied = run_probe(command.arg(&own).args(&probe))?;
        return Ok(Comparison::new(device, bare, proxied));
    };
    let container = Container::new(&device, &probe)?;
    command.arg("--runtime").arg(&runtime.path);
    container.add_arguments(&mut command, runtime, &args.flags);
    let mut proxied = run_probe(&mut command)?;
    proxied.log.extend(container.log().lines().map(printable));
    Ok(Comparison::new(device, bare, proxied))
}

fn printable(line: &str) -> String {
    line.replace(char::is_control, " ")
}

fn run_probe(command: &mut Command) -> anyhow::Result<Run> {
    let output = command
        .stdin(Stdio::null())
        .output()
        .context("cannot run the checks")?;
    let mut log: Vec<_> = String::from_utf8_lossy(&output.stderr)
        .lines()
        .map(printable)
        .collect();
    if !output.status.success() {
        log.push(format!("it ended with {}", output.status));
    }
    let outcomes = serde_json::from_slice(&output.stdout)
        .ok()
        .filter(|_| output.status.success());
    Ok(Run {
        outcomes: outcomes.unwrap_or_default(),
        log,
    })
}
