//! The record of where a grant (some RDMA devices and a policy) comes from: who uses it, which release serves it, and
//! what its policy was read from.
//!
//! It is the file `INSTANCE.origin` beside the worker's socket, and stays until the worker ends. Only root writes it,
//! so the parser, the unprivileged process that answers on that socket, cannot forge it. Later releases read it, so
//! its field names are a stored format.

use std::path::PathBuf;

use common::files::{self, Lock};
use proxycore::policy::Policy;
use serde::{Deserialize, Serialize};

use super::sockets::directory;
use super::workload::Workload;

/// The contents of `INSTANCE.origin`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// The [`Origin::VERSION`] of the worker that wrote the record.
    version: u32,
    /// The worker's unique id.
    instance: String,
    /// The grant's name.
    pub name: String,
    /// The version of the rdmaproxy that serves the grant.
    pub worker_version: String,
    /// Who uses the grant.
    pub workload: Workload,
    /// The policy with which the grant was made.
    pub policy: Policy,
    /// What that policy was read from, if that is known.
    pub policy_source: Option<PolicySource>,
    /// What a [`PolicySource::Driver`] has last reported. `None` until it does.
    pub configured: Option<Configured>,
}

/// What a grant's policy was read from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PolicySource {
    /// The host's default file, or the default policy while there is no such file.
    Default,
    /// The file at this absolute path.
    File(PathBuf),
    /// The configuration of a Kubernetes driver, in words such as `DeviceClass rdma`. Only the driver can read that,
    /// so it reports each change with [`set_configured`].
    Driver(String),
    /// The source of another grant, given by its worker's unique id. A gVisor pod has such a copy of a driver's grant.
    SameAs(String),
}

/// What the source of a grant's policy would give now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Configured {
    /// This policy.
    Policy(Policy),
    /// Nothing, since the source no longer exists.
    Gone,
    /// This error.
    Broken(String),
}

impl Origin {
    /// The format that this build writes, and the newest that it reads.
    const VERSION: u32 = 1;

    /// Reads the record of the worker whose unique id is `instance`. Returns `None` if it has none.
    pub fn read(instance: &str) -> anyhow::Result<Option<Origin>> {
        files::read_record(&path(instance), Origin::VERSION)
    }

    /// Returns the source to record for a new grant that takes this one's policy.
    pub fn source_of_copy(&self) -> Option<PolicySource> {
        match &self.policy_source {
            // A driver reports changes only to the grants that it has made.
            Some(PolicySource::Driver(_)) => Some(PolicySource::SameAs(self.instance.clone())),
            other => other.clone(),
        }
    }

    fn write(&self) -> anyhow::Result<()> {
        files::replace(&path(&self.instance), &serde_json::to_vec(self)?, 0o600)
    }
}

fn path(instance: &str) -> PathBuf {
    directory().join(format!("{instance}.origin"))
}

/// In the worker `instance`, once it has its socket, writes the record of its grant `name`.
pub(crate) fn create(
    instance: &str,
    name: &str,
    user: &Workload,
    policy: &Policy,
    policy_source: Option<&PolicySource>,
) -> anyhow::Result<()> {
    let mut workload = Workload::default();
    workload.add(user);
    let origin = Origin {
        version: Origin::VERSION,
        instance: instance.to_owned(),
        name: name.to_owned(),
        worker_version: env!("CARGO_PKG_VERSION").to_owned(),
        workload,
        policy: policy.clone(),
        policy_source: policy_source.cloned(),
        configured: None,
    };
    origin.write()
}

/// Records that `user` has been given the grant of the worker `instance`, besides those who had it.
pub fn add_workload(instance: &str, user: &Workload) -> anyhow::Result<()> {
    update(instance, |origin| origin.workload.add(user))
}

/// Records what the driver that made the grant of the worker `instance` would give it now.
pub fn set_configured(instance: &str, configured: Configured) -> anyhow::Result<()> {
    update(instance, |origin| origin.configured = Some(configured))
}

/// Rewrites a worker's record, if it has one and `change` makes a difference.
fn update(instance: &str, change: impl FnOnce(&mut Origin)) -> anyhow::Result<()> {
    let _lock = Lock::take(&format!("origin-{instance}"))?;
    let Some(before) = Origin::read(instance)? else {
        return Ok(());
    };
    let mut after = before.clone();
    change(&mut after);
    match after == before {
        true => Ok(()),
        false => after.write(),
    }
}
