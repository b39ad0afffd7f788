//! `rdmaproxy selftest`: the same checks on the bare device and behind `rdmaproxy exec`.

mod abi;
mod probe;
mod report;
mod verbs;

use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, ensure};

use report::{Comparison, Report, Run, Verdict};
use verbs::Library;

const JSON_VERSION: u32 = 1;

/// Compare a device behind the proxy with the bare device
///
/// Registers memory and sends traffic from each device to itself, both ways, and prints a report that
/// can be attached to an issue. It needs libibverbs on the host, and fails unless the two agree.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo rdmaproxy selftest
  sudo rdmaproxy selftest --device mlx5_0 --gid-index 3 --json")]
pub struct Args {
    /// Test only this device; may be repeated
    #[arg(long, value_name = "NAME")]
    device: Vec<String>,
    /// The policy for the proxied run, as for `exec`
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Use this port instead of the first that is active
    #[arg(long, value_name = "NUMBER")]
    port: Option<u8>,
    /// Use this GID instead of the first with an IPv4 address
    #[arg(long, value_name = "INDEX")]
    gid_index: Option<u8>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Be one of the two runs
    #[arg(long, value_name = "NAME", hide = true)]
    probe: Option<String>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let library = Library::load()?;
    if let Some(device) = &args.probe {
        let outcomes = probe::run(&library, device, args.port, args.gid_index);
        return Ok(serde_json::to_writer(io::stdout(), &outcomes)?);
    }
    let compare = |device: String| {
        let (bare, proxied) = (
            run_probe(&args, &device, false)?,
            run_probe(&args, &device, true)?,
        );
        anyhow::Ok(Comparison::new(device, bare, proxied))
    };
    let report = Report {
        version: JSON_VERSION,
        rdmaproxy: env!("CARGO_PKG_VERSION"),
        kernel: rustix::system::uname()
            .release()
            .to_string_lossy()
            .into_owned(),
        libibverbs: loaded_file().unwrap_or_else(|| "libibverbs".to_owned()),
        devices: chosen(&library, &args.device)?
            .into_iter()
            .map(compare)
            .collect::<Result<_, _>>()?,
    };
    let text = if args.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else {
        report.to_string()
    };
    super::print(&text)?;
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
fn run_probe(args: &Args, device: &str, proxied: bool) -> anyhow::Result<Run> {
    let own = env::current_exe().context("cannot find this program's file")?;
    let mut command = Command::new(&own);
    if proxied {
        command.args(["exec", &format!("--device={device}")]);
        if let Some(policy) = &args.policy {
            command.arg("--policy").arg(policy);
        }
        command.arg("--").arg(&own);
    }
    command.args(["selftest", &format!("--probe={device}")]);
    command.args(args.port.map(|port| format!("--port={port}")));
    command.args(args.gid_index.map(|index| format!("--gid-index={index}")));
    let output = command
        .stdin(Stdio::null())
        .output()
        .context("cannot run the checks")?;
    let printable = |line: &str| line.replace(char::is_control, " ");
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
