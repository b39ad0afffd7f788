//! The options that describe a grant (some RDMA devices, and a policy), which `exec`, `mount` and `grant create`
//! share.

use std::path::PathBuf;

use grants::policy_file;
use worker::{SeccompSource, Spec};

// The grant's devices, policy and tracing. clap would show a doc comment here as help.
#[derive(clap::Args)]
pub struct GrantOptions {
    /// Grant this device; repeat it, or use commas, for several [default: all]
    #[arg(long = "device", value_name = "NAME", value_delimiter = ',')]
    pub devices: Vec<String>,
    /// The policy [default: /etc/rdmaproxy/policy.toml, if that exists]
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// Print a decoded line for each call on standard error
    #[arg(long)]
    pub trace: bool,
}

impl GrantOptions {
    /// Loads the policy, and returns the spec of a worker, the process that will serve the grant. The grant is
    /// named `COMMAND-PID`. `filter` says who sees to the sandbox's seccomp filter.
    pub fn spec(self, command: &str, filter: SeccompSource) -> anyhow::Result<Spec> {
        let name = format!("{command}-{}", std::process::id());
        let policy = policy_file::load(self.policy.as_deref())?;
        Ok(Spec {
            policy_source: policy_file::source(self.policy.as_deref()),
            trace: self.trace,
            ..Spec::new(name, self.devices, policy, filter)
        })
    }
}
