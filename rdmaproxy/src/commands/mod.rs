//! The command line, with a file for each command.

mod device_plugin;
mod doctor;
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

use worker::Backend;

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
    Doctor(doctor::Args),
    Selftest(selftest::Args),
    Status(status::Args),
    Topology(topology::Args),
    Schema(schema::Args),
    Snapshot(snapshot::Args),
    Manual(manual::Args),
}

/// Lets a command return either nothing or an exit status.
fn status_of(result: anyhow::Result<impl std::process::Termination>) -> anyhow::Result<ExitCode> {
    result.map(std::process::Termination::report)
}

/// Prints a command's result. A reader that has seen enough, such as `head`, is no error.
fn print(text: &str) -> anyhow::Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

impl Cli {
    pub fn run(self, backend: Backend) -> anyhow::Result<ExitCode> {
        match self.command {
            Command::Exec(args) => status_of(exec::run(args, backend)),
            Command::Mount(args) => status_of(mount::run(args)),
            Command::Runtime(args) => status_of(runtime::run(args)),
            Command::Grant(args) => status_of(grant::run(args)),
            Command::Oci(args) => status_of(oci::run(args)),
            Command::DevicePlugin(args) => status_of(device_plugin::run(args)),
            Command::Doctor(args) => status_of(doctor::run(args)),
            Command::Selftest(args) => status_of(selftest::run(args)),
            Command::Status(args) => status_of(status::run(args)),
            Command::Topology(args) => status_of(topology::run(args)),
            Command::Schema(args) => status_of(schema::run(args)),
            Command::Snapshot(args) => status_of(snapshot::run(args)),
            Command::Manual(args) => status_of(manual::run(args)),
        }
    }
}
