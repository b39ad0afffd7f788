//! The command line of rdmaproxy, which gives a sandbox only the RDMA devices that it was granted.
//!
//! This crate parses arguments and prints results. The other crates do the work: start at [`grants`] for what a
//! grant is and how one is started, and at [`worker`] for the process that serves it. The program is a library so
//! that the tests can build it around a model of a device.

mod commands;

use std::process::ExitCode;

use clap::Parser;
use common::log;

/// Runs the program, and returns its exit status. `backend` opens what stands behind each device that `exec`
/// grants: the host's node, or in tests a model.
pub fn main(backend: worker::Backend) -> ExitCode {
    log::init();
    let cli = commands::Cli::parse_from(commands::runtime::command_line());
    cli.run(backend)
        .inspect_err(log::failure)
        .unwrap_or(ExitCode::FAILURE)
}
