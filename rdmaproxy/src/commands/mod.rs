//! The command line, with a module for each command. Each has an `Args` for clap, and a `run`.
//!
//! clap turns the doc comments of those types and of their fields into `--help` and the manual pages, so they are
//! written for users.

mod admission_webhook;
mod device_plugin;
mod doctor;
mod dra_driver;
mod exec;
mod grant;
mod manual;
mod mount;
mod oci;
mod options;
pub mod runtime;
mod schema;
mod selftest;
mod snapshot;
mod status;
mod topology;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

/// Gives a sandbox the RDMA devices it was granted, without the host's driver
#[derive(clap::Parser)]
#[command(name = "rdmaproxy", version)]
#[command(after_help = "Example:\n  sudo rdmaproxy exec --device mlx5_0 -- ibv_devinfo")]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Exec(exec::Args),
    Mount(mount::Args),
    Runtime(runtime::Args),
    Grant(grant::Args),
    Oci(oci::Args),
    DevicePlugin(device_plugin::Args),
    DraDriver(dra_driver::Args),
    AdmissionWebhook(admission_webhook::Args),
    Doctor(doctor::Args),
    Selftest(selftest::Args),
    Status(status::Args),
    Topology(topology::Args),
    Schema(schema::Args),
    Snapshot(snapshot::Args),
    Manual(manual::Args),
}

/// Converts a command's result, which is either `()` or an exit status, to an exit status.
fn exit_code(result: anyhow::Result<impl std::process::Termination>) -> anyhow::Result<ExitCode> {
    result.map(std::process::Termination::report)
}

/// Writes a command's result to standard output. A broken pipe, as from `| head`, is no error.
fn print(text: &str) -> anyhow::Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

impl Cli {
    /// Runs the chosen command.
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self.command {
            Command::Exec(args) => exit_code(exec::run(args)),
            Command::Mount(args) => exit_code(mount::run(args)),
            Command::Runtime(args) => exit_code(runtime::run(args)),
            Command::Grant(args) => exit_code(grant::run(args)),
            Command::Oci(args) => exit_code(oci::run(args)),
            Command::DevicePlugin(args) => exit_code(device_plugin::run(args)),
            Command::DraDriver(args) => exit_code(dra_driver::run(args)),
            Command::AdmissionWebhook(args) => exit_code(admission_webhook::run(args)),
            Command::Doctor(args) => exit_code(doctor::run(args)),
            Command::Selftest(args) => exit_code(selftest::run(args)),
            Command::Status(args) => exit_code(status::run(args)),
            Command::Topology(args) => exit_code(topology::run(args)),
            Command::Schema(args) => exit_code(schema::run(args)),
            Command::Snapshot(args) => exit_code(snapshot::run(args)),
            Command::Manual(args) => exit_code(manual::run(args)),
        }
    }
}
