//! `rdmaproxy doctor`: prints the findings of [`diagnostics::doctor`], which checks whether this host can serve
//! sandboxes.

use std::path::PathBuf;
use std::process::ExitCode;

use diagnostics::doctor::{Level, examine};
use grants::policy_file;

/// Check this host, and say how to fix what is lacking
///
/// Exits with 0 if sandboxes can be served, and with 1 if not.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  sudo rdmaproxy doctor")]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Exit with 1 on a warning too
    #[arg(long)]
    strict: bool,
    /// The policy to judge by [default: /etc/rdmaproxy/policy.toml, if that exists]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
}

/// Prints the findings, and returns the exit status. A policy that cannot be loaded is one of the findings.
pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let report = examine(policy_file::load(args.policy.as_deref()));
    super::print(&if args.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else {
        report.to_string()
    })?;
    let tolerated = if args.strict {
        Level::Ok
    } else {
        Level::Warning
    };
    Ok(if report.level <= tolerated {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
