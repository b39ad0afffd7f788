//! The format of `rdmaproxy status --json`. A worker answers with a [`GrantStatus`], and an [`EndedWorker`] is
//! also stored on disk. Fields may be added; any other change raises [`StatusReport::VERSION`].

use std::collections::BTreeMap;

use proxycore::policy::Isolation;
use serde::{Deserialize, Serialize};

use super::workload::Workload;

/// The state of every worker on the host. A worker is the process that serves one grant: the devices and the policy
/// that a sandbox was given.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StatusReport {
    /// The version of the format: [`StatusReport::VERSION`].
    pub version: u32,
    /// The answers of the running workers.
    pub grants: Vec<GrantStatus>,
    /// The workers that are running but did not answer.
    pub unresponsive: Vec<UnresponsiveWorker>,
    /// The workers that recently ended with a failure or after refusals, newest first.
    pub ended: Vec<EndedWorker>,
}

impl StatusReport {
    /// The version of the format that this build prints.
    pub const VERSION: u32 = 1;
}

/// A running worker's description of its grant. A worker keeps running through an upgrade, so each field has a
/// default for an older worker that leaves it out.
///
/// The client takes `name`, `workload`, `worker_version` and `policy` from root's record, and not from the answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GrantStatus {
    /// The grant's name.
    pub name: String,
    /// The worker's unique id.
    pub instance: String,
    /// The worker's process id, in its own pid namespace.
    pub worker_pid: u32,
    /// Who uses the grant.
    #[serde(flatten)]
    pub workload: Workload,
    /// The version of the rdmaproxy that serves the grant. `None` if it is too old to have recorded that.
    pub worker_version: Option<String>,
    /// Where the grant's policy came from, and whether that has changed since.
    pub policy: PolicyStatus,
    /// The isolation that holds: the policy's, or best-effort if `not_guaranteed` has an entry.
    pub isolation: Isolation,
    /// A sentence for each condition of strict isolation that is not met.
    pub not_guaranteed: Vec<String>,
    /// The names of the conditions that the policy waives, and that the host or a container has left unmet.
    pub waived: Vec<String>,
    /// A sentence for each way in which the sandbox may see other grants, though it can use nothing of theirs.
    pub notes: Vec<String>,
    /// The policy keys of the features that are on.
    pub features: Vec<String>,
    /// The granted devices.
    pub devices: Vec<DeviceStatus>,
    /// The use of each resource, by its key in the policy's `[limits]`.
    pub resources: BTreeMap<String, Usage>,
    /// The calls that the worker has refused since it started.
    pub refusals: Refusals,
    /// How many log lines were dropped because the log's reader did not keep up.
    pub lost_log_lines: u64,
    /// The process id of the parser, the worker's unprivileged child that answers the sandbox.
    pub parser_pid: u32,
    /// The process id of the broker, the worker's privileged child.
    pub broker_pid: u32,
    /// The crashes of those two.
    pub crashes: Crashes,
}

/// How the policy that is in force compares with what its source would give now.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PolicyStatus {
    /// A file's path, or a Kubernetes driver's words for a part of its configuration.
    pub source: Option<String>,
    /// The result of the comparison.
    pub state: PolicyState,
    /// The keys to which the source now gives other values.
    pub changed_keys: Vec<String>,
    /// Why the source could not be compared.
    pub error: Option<String>,
}

/// What has become of the source of a grant's policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PolicyState {
    /// It gives a policy with the same meaning.
    Unchanged,
    /// It gives another policy.
    Changed,
    /// It no longer exists.
    Gone,
    /// It has a mistake, or is no text file.
    Broken,
    /// It was not recorded, or was a pipe, or this process may not read it.
    #[default]
    Unknown,
}

impl PolicyState {
    /// The state's spelling in JSON and in metrics.
    pub const fn key(self) -> &'static str {
        match self {
            PolicyState::Unchanged => "unchanged",
            PolicyState::Changed => "changed",
            PolicyState::Gone => "gone",
            PolicyState::Broken => "broken",
            PolicyState::Unknown => "unknown",
        }
    }
}

/// The crashes after which a worker has replaced its parser and its broker.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Crashes {
    /// How many there were.
    pub count: u64,
    /// Which process ended in the latest, and how.
    pub last_cause: Option<String>,
}

/// One granted device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceStatus {
    /// The device's name on the host, such as `mlx5_0`.
    pub name: String,
    /// The device's name in the sandbox, if the policy asks for stable names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stable_name: Option<String>,
    /// Whether the device still exists. False once it is removed, or moved to another network namespace.
    pub present: bool,
    /// The device's ports.
    pub ports: Vec<PortStatus>,
}

/// One port of a granted device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortStatus {
    /// The port's number, as verbs and sysfs count it.
    pub port: u32,
    /// The indexes in the port's GID table that the sandbox can use as a source address.
    pub gid_indexes: Vec<u32>,
}

/// How much of one resource a grant holds: bytes for pinned memory, and otherwise a number of objects.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Usage {
    /// The amount that is held now.
    pub used: u64,
    /// The most that may be held. `None` if the grant has no limit.
    pub limit: Option<u64>,
}

/// Counts of the calls that a worker has refused.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Refusals {
    /// The number of all refusals. It can exceed the sum over `kinds`, since that list has a maximum length.
    pub total: u64,
    /// The refusals, grouped by device, method and errno.
    pub kinds: Vec<RefusalKind>,
}

impl Refusals {
    /// Adds the refusals that an earlier parser of the same worker had counted.
    pub(crate) fn add_earlier(&mut self, earlier: &Refusals) {
        self.total = self.total.saturating_add(earlier.total);
        let key =
            |kind: &RefusalKind| (kind.device.clone(), kind.method.clone(), kind.errno.clone());
        for old in &earlier.kinds {
            match self.kinds.iter_mut().find(|kind| key(kind) == key(old)) {
                Some(kind) => kind.count = kind.count.saturating_add(old.count),
                None => self.kinds.push(old.clone()),
            }
        }
    }
}

/// The refusals that share a device, a method and an errno.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RefusalKind {
    /// The host's name of the device on which the calls were made.
    pub device: String,
    /// The short name of the method or command, such as `REG_MR`.
    pub method: String,
    /// The name of the error that the caller got, such as `ENOMEM`.
    pub errno: String,
    /// How many such calls were refused, whether or not they were logged.
    pub count: u64,
    /// Why the latest of them was refused.
    pub last_reason: String,
}

/// A worker whose socket exists, and which gave no valid answer in time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UnresponsiveWorker {
    /// The worker's unique id, from the name of its socket.
    pub instance: String,
    /// The worker's process id, from the name of its socket.
    pub worker_pid: u32,
    /// Who uses the grant.
    #[serde(flatten)]
    pub workload: Workload,
    /// What went wrong when it was asked.
    pub error: String,
}

/// The record of a worker that has ended with a failure, or after it refused calls.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EndedWorker {
    /// The name of the grant that the worker served.
    pub name: String,
    /// The worker's unique id.
    pub instance: String,
    /// The process id that the worker had.
    pub worker_pid: u32,
    /// Who used the grant.
    #[serde(flatten)]
    pub workload: Workload,
    /// When the worker ended, in RFC 3339 format.
    pub time: String,
    /// How the worker failed, and what to do about it. `None` if it ended normally.
    pub failure: Option<String>,
    /// The worker's refusals, as it last saved them.
    pub refusals: Refusals,
    /// The crashes that the worker had recovered from.
    pub crashes: Crashes,
}
