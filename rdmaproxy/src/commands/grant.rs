//! `rdmaproxy grant`: creates, lists and removes standing grants. A grant is some RDMA devices and a policy. A
//! standing one has a name, lasts until it is removed, and is asked for by containers as a Container Device
//! Interface (CDI) device.

use std::path::PathBuf;

use grants::{Grant, GrantRequest};
use serde_json::json;
use worker::SeccompSource;

use super::options::GrantOptions;

/// Manage standing grants, which containers ask for as CDI devices
#[derive(clap::Args)]
#[command(after_help = "Example:
  sudo rdmaproxy grant create training --device mlx5_0
  sudo docker run --device rdmaproxy.io/grant=training IMAGE ibv_devinfo")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Start a grant, and publish it as rdmaproxy.io/grant=NAME until it is removed or the host reboots
    #[command(after_help = "Example:\n  sudo rdmaproxy grant create training --device mlx5_0")]
    Create {
        /// The grant's name: letters and digits, with _ - . : between them
        name: String,
        #[command(flatten)]
        grant: GrantOptions,
        /// Where to write the CDI spec [default: /var/run/cdi]
        #[arg(long, value_name = "DIR")]
        cdi_dir: Option<PathBuf>,
    },
    /// Show the standing grants, and where their logs are
    #[command(after_help = "Example:\n  sudo rdmaproxy grant list --json")]
    #[command(visible_alias = "ls")]
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove a grant. Running containers keep their devices
    #[command(after_help = "Example:\n  sudo rdmaproxy grant remove training")]
    #[command(visible_alias = "rm")]
    Remove {
        /// The grant's name, as `rdmaproxy grant list` shows it
        name: String,
    },
    /// Create the grant that the device plugin asks for on standard input
    #[command(hide = true)]
    CreateRequested,
}

/// Runs the subcommand, and prints the new grant's CDI name or the list.
pub fn run(args: Args) -> anyhow::Result<()> {
    let text = match args.action {
        Action::Create {
            name,
            grant,
            cdi_dir,
        } => {
            let spec = grant.spec("grant", SeccompSource::Verified)?;
            let grant = grants::create(GrantRequest {
                name,
                devices: spec.devices,
                policy: spec.policy,
                policy_source: spec.policy_source,
                filter: spec.seccomp_source,
                trace: spec.trace,
                cdi: true,
                cdi_directory: cdi_dir,
                ..GrantRequest::default()
            })?;
            grant.cdi_name() + "\n"
        }
        Action::List { json: true } => as_json(&grants::list()?)?,
        Action::List { json: false } => as_table(&grants::list()?),
        Action::CreateRequested => return grants::create_requested(),
        Action::Remove { name } => return grants::remove(&name),
    };
    super::print(&text)
}

/// Formats the output of `grant list --json`. Scripts rely on its keys.
fn as_json(grants: &[Grant]) -> anyhow::Result<String> {
    let entry = |grant: &Grant| {
        json!({
            "name": grant.name,
            "alive": grant.is_alive(),
            "devices": grant.manifest.devices,
            "sandbox_names": grant.manifest.sandbox_names(),
            "isolation": grant.isolation,
            "owner": grant.owner,
            "cdi_device": grant.cdi_spec.as_ref().map(|_| grant.cdi_name()),
            "cdi_spec": grant.cdi_spec,
            "directory": grant.served.directory,
            "worker_pid": grant.manifest.worker_pid,
            "log": grant.log,
        })
    };
    let all = json!({"version": 1, "grants": Vec::from_iter(grants.iter().map(entry))});
    Ok(serde_json::to_string_pretty(&all)? + "\n")
}

/// Formats the output of `grant list`, with aligned columns and with control characters escaped.
fn as_table(grants: &[Grant]) -> String {
    let row = |grant: &Grant| {
        [
            grant.name.as_str(),
            if grant.is_alive() { "serving" } else { "dead" },
            &grant.manifest.devices.join(","),
            grant.owner.as_deref().unwrap_or("-"),
            &grant.log.to_string_lossy(),
        ]
        .map(|cell| cell.escape_debug().to_string())
    };
    let heading = ["NAME", "STATE", "DEVICES", "OWNER", "LOG"].map(String::from);
    let rows: Vec<_> = std::iter::once(heading)
        .chain(grants.iter().map(row))
        .collect();
    let widths: [usize; 5] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; 5]| {
        let cells = row.iter().zip(widths);
        let cells = cells.map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
