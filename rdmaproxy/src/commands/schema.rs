//! `rdmaproxy schema`: prints the allow-list, the calls that the proxy lets a sandbox make, as text or JSON.

mod json;
mod text;

use clap::builder::PossibleValuesParser;
use proxycore::schema::{Driver, drivers};

/// List the calls that a sandbox may make, by the kernel's names
///
/// Whatever is not listed never reaches the kernel. "needs" names a key under [features] in the policy.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  rdmaproxy schema --driver mlx5
  rdmaproxy schema --json")]
pub struct Args {
    /// List only this driver; may be repeated
    #[arg(long, value_name = "NAME", ignore_case = true,
          value_parser = PossibleValuesParser::new(drivers::ALL.iter().map(|driver| driver.name)))]
    driver: Vec<String>,
    /// Print JSON, with every attribute, length and field
    #[arg(long)]
    json: bool,
}

/// Prints the calls of the chosen drivers, or of all, and those of rdma_cm.
pub fn run(args: Args) -> anyhow::Result<()> {
    let is_wanted = |driver: &&Driver| {
        let names_it = |name: &String| name.eq_ignore_ascii_case(driver.name);
        args.driver.is_empty() || args.driver.iter().any(names_it)
    };
    let wanted = drivers::ALL.iter().copied().filter(is_wanted);
    let text = if args.json {
        serde_json::to_string_pretty(&json::listing(wanted))?
    } else {
        text::listing(wanted)
    };
    super::print(&(text + "\n"))
}

/// Returns the listings' word for where a call runs: in the worker, the host process that serves the sandbox, or
/// in a delegate, which is a task that shares the caller's address space.
fn place(needs_caller: bool) -> &'static str {
    if needs_caller { "delegate" } else { "worker" }
}
