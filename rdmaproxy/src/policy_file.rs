//! Reads the policy file.

use std::path::Path;

use proxycore::policy::Policy;

pub const DEFAULT_PATH: &str = "/etc/rdmaproxy/policy.toml";

/// The policy in `path`, or else in the default file if that exists, or else the defaults.
pub fn load(path: Option<&Path>) -> anyhow::Result<Policy> {
    anyhow::ensure!(
        path.is_none() && !Path::new(DEFAULT_PATH).exists(),
        "policy files are not read yet"
    );
    Ok(Policy::default())
}
