//! Gives a sandbox the RDMA devices it was granted, without the host's driver.
//!
//! A command describes a grant in a [`worker::Spec`], and [`launch`] starts a [`worker`] for it under a
//! [`supervisor`]. The worker answers with mounts, which [`served`] puts in a directory and from there into
//! a sandbox.

pub mod commands;
pub mod conditions;
mod doctor;
mod fork;
pub mod grants;
pub mod kubelet;
pub mod launch;
mod log;
pub mod oci;
pub mod policy_file;
mod proc_stat;
pub mod served;
mod shell;
pub mod supervisor;
pub mod worker;

use std::process::ExitCode;

use clap::Parser;

/// Where workers keep their sockets, and grants their mounts. It does not outlive a reboot.
pub const RUN_DIRECTORY: &str = "/run/rdmaproxy";

/// The whole program. A test can put a model in place of the host's devices.
pub fn main(backend: worker::Backend) -> ExitCode {
    log::init();
    worker::BACKEND.get_or_init(|| backend);
    let cli = commands::Cli::parse_from(commands::runtime::command_line());
    cli.run()
        .inspect_err(log::failure)
        .unwrap_or(ExitCode::FAILURE)
}
