//! Gives a sandbox the RDMA devices it was granted, without the host's driver.
//!
//! A command describes a grant in a [`worker::Spec`], and [`launch`] starts a [`worker`] for it under a
//! [`supervisor`]. The worker answers with mounts, which [`served`] puts in a directory and from there into
//! a sandbox.

pub mod commands;

use std::process::ExitCode;

use clap::Parser;
use common::log;

/// The whole program. `backend` stands behind the devices of `exec`, so that a test can put a model there.
pub fn main(backend: worker::Backend) -> ExitCode {
    log::init();
    let cli = commands::Cli::parse_from(commands::runtime::command_line());
    cli.run(backend)
        .inspect_err(log::failure)
        .unwrap_or(ExitCode::FAILURE)
}
