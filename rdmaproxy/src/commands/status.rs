//! `rdmaproxy status`: prints what every worker (the process that serves one sandbox's RDMA devices) reports, as
//! text, JSON or Prometheus metrics, or serves the metrics over HTTP.

use std::net::TcpListener;
use std::time::Duration;

use anyhow::Context;
use grants::status::metrics::to_metrics;
use grants::status::text::Text;
use grants::status::{collect, server};

/// Show each grant's pod, version, policy, devices, usable GID indexes, use against limits, refusals and isolation
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo rdmaproxy status
  sudo rdmaproxy status --listen 127.0.0.1:9464")]
pub struct Args {
    /// Print JSON
    #[arg(long, conflicts_with_all = ["metrics", "listen"])]
    json: bool,
    /// Print Prometheus metrics
    #[arg(long)]
    metrics: bool,
    /// Serve the metrics at http://ADDRESS/metrics, to whoever can reach it, until a signal
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
    /// How long workers have to answer
    #[arg(long, value_name = "SECONDS", default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..=3600))]
    timeout: u64,
}

/// Prints one report, or with `--listen` serves metrics until the process is killed.
pub fn run(args: Args) -> anyhow::Result<()> {
    let timeout = Duration::from_secs(args.timeout);
    // Collect once even with `--listen`, so that missing privileges are reported at the start.
    let report = collect(timeout)?;
    if let Some(address) = args.listen {
        let listener = TcpListener::bind(&address).with_context(|| {
            format!("cannot listen on {address:?} (give a free address and port, such as 127.0.0.1:9464)")
        })?;
        tracing::info!("serving http://{}/metrics", listener.local_addr()?);
        return Ok(server::serve(listener, move || {
            to_metrics(&collect(timeout)?)
        })?);
    }
    let text = if args.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else if args.metrics {
        to_metrics(&report)?
    } else {
        Text(&report).to_string()
    };
    super::print(&text)
}
