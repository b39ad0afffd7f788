//! The stored record of a grant (a set of RDMA devices that one worker process serves): `grant.json` in its directory.
//! A grant can outlive an upgrade, so later versions of rdmaproxy read the record, and its field names must not change.

use std::collections::BTreeSet;
use std::path::PathBuf;

use common::files;
use proxycore::policy::{Condition, Isolation};
use serde::{Deserialize, Serialize};
use worker::Manifest;

use crate::paths::served;
use crate::process::Process;

/// The contents of `grant.json`.
#[derive(Serialize, Deserialize)]
pub struct GrantRecord {
    /// The [`GrantRecord::VERSION`] of the program that wrote the record.
    pub version: u32,
    /// Free text by which the program that created the grant recognises it. Only a standing grant, one that is created
    /// and removed by name, can have one.
    pub owner: Option<String>,
    /// The isolation level that the grant's policy asks for.
    pub isolation: Isolation,
    /// The conditions that the grant's policy waives by name.
    #[serde(default)]
    pub waive: BTreeSet<Condition>,
    /// The path of the grant's Container Device Interface spec, if it is published. The spec is removed with the grant.
    pub cdi_spec: Option<PathBuf>,
    /// The process that serves the grant.
    pub worker: Process,
    /// What the worker serves, as it reported when it started.
    pub manifest: Manifest,
}

impl GrantRecord {
    /// The format that this program writes, and the newest that it reads.
    pub const VERSION: u32 = 1;

    /// Reads the record of the grant `name`, or returns `None` if there is none.
    pub fn read(name: &str) -> anyhow::Result<Option<GrantRecord>> {
        files::read_record(&path(name), GrantRecord::VERSION)
    }

    /// Stores this as the record of the grant `name`, atomically.
    pub fn write(&self, name: &str) -> anyhow::Result<()> {
        files::replace(&path(name), &serde_json::to_vec(self)?, 0o644)
    }
}

fn path(name: &str) -> PathBuf {
    served(name).directory.join("grant.json")
}
