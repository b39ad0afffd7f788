//! The command line of rdmaproxy, which gives a sandbox only the RDMA devices that it was granted.
//!
//! This crate parses arguments and prints results. The other crates do the work: start at [`grants`] for what a
//! grant is and how one is started, and at [`worker`] for the processes that serve it.

mod commands;

use std::process::ExitCode;

use clap::Parser;
use common::log;

fn main() -> ExitCode {
    log::init();
    let cli = commands::Cli::parse_from(commands::runtime::command_line());
    cli.run()
        .inspect_err(log::failure)
        .unwrap_or(ExitCode::FAILURE)
}
