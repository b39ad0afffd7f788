//! What `status --json` prints. Fields may be added; any other change raises the version.

use std::collections::BTreeMap;

use proxycore::policy::Isolation;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub version: u32,
    pub grants: Vec<GrantStatus>,
    pub unresponsive: Vec<Unresponsive>,
    pub ended: Vec<Ended>,
}

impl Report {
    pub const VERSION: u32 = 1;
}

/// A worker outlives upgrades, so whatever an older one leaves out has a default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GrantStatus {
    pub name: String,
    pub instance: String,
    pub worker_pid: u32,
    pub isolation: Isolation,
    pub not_guaranteed: Vec<String>,
    /// What a tenant can see of others, though it can use none of it.
    pub notes: Vec<String>,
    /// Those that are on.
    pub features: Vec<String>,
    pub devices: Vec<DeviceStatus>,
    /// By the keys of `[limits]`.
    pub resources: BTreeMap<String, Usage>,
    pub refusals: Refusals,
    pub lost_log_lines: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceStatus {
    pub name: String,
    /// False once the host has lost it.
    pub present: bool,
    pub ports: Vec<PortStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortStatus {
    pub port: u32,
    /// Those that the sandbox can use as a source.
    pub gid_indexes: Vec<u32>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Usage {
    pub used: u64,
    pub limit: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Refusals {
    pub total: u64,
    pub kinds: Vec<RefusalKind>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RefusalKind {
    pub device: String,
    pub method: String,
    pub errno: String,
    pub count: u64,
    pub last_reason: String,
}

/// A worker that exists, and gave no answer in time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unresponsive {
    pub instance: String,
    pub worker_pid: u32,
    pub error: String,
}

/// A worker that has ended with a failure, or after refusals.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ended {
    pub name: String,
    pub instance: String,
    pub worker_pid: u32,
    /// As RFC 3339 writes it.
    pub time: String,
    /// The cause and the fix.
    pub failure: Option<String>,
    pub refusals: Refusals,
}
