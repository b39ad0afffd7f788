//! `rdmaproxy selftest`: the arguments of [`diagnostics::selftest`], which runs the same checks on a device
//! directly (bare) and through the proxy, and compares the results.

use std::ffi::OsString;
use std::path::PathBuf;

use diagnostics::selftest;

/// Compare a device behind the proxy with the bare device
///
/// Registers memory and sends traffic from each device to itself, both ways, and prints a report that
/// can be attached to an issue. It needs libibverbs on the host, and fails unless the two agree.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo rdmaproxy selftest
  sudo rdmaproxy selftest --device mlx5_0 --gid-index 3 --json
  sudo rdmaproxy selftest --runtime ./runsc -- --platform=systrap")]
pub struct Args {
    /// Test only this device; may be repeated
    #[arg(long, value_name = "NAME")]
    device: Vec<String>,
    /// The policy for the proxied run, as for `exec`
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Run the proxied checks in a container of this runtime: runsc, runc or crun, by name or path. Under
    /// runsc, also check what the proxy assumes of gVisor's memory
    #[arg(long, value_name = "PATH")]
    runtime: Option<PathBuf>,
    /// Use this port instead of the first that is active
    #[arg(long, value_name = "NUMBER")]
    port: Option<u8>,
    /// Use this GID instead of the first with an IPv4 address
    #[arg(long, value_name = "INDEX")]
    gid_index: Option<u8>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Internal: run the checks on this device, as the bare or the proxied run
    #[arg(long, value_name = "NAME", hide = true)]
    probe: Option<String>,
    /// Internal: the proxied run is under runsc
    #[arg(long, hide = true)]
    gvisor: bool,
    /// The runtime's global flags
    #[arg(last = true, requires = "runtime")]
    flags: Vec<OsString>,
}

/// Runs the self-test, and prints its report.
pub fn run(args: Args) -> anyhow::Result<()> {
    let options = selftest::Options {
        device: args.device,
        policy: args.policy,
        runtime: args.runtime,
        port: args.port,
        gid_index: args.gid_index,
        json: args.json,
        probe: args.probe,
        gvisor: args.gvisor,
        flags: args.flags,
    };
    selftest::run(options, super::print)
}
