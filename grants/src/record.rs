//! What is stored of a grant. Later versions of rdmaproxy read it.

use std::path::PathBuf;

use common::files;
use proxycore::policy::Isolation;
use serde::{Deserialize, Serialize};
use worker::Manifest;

use crate::holders::Process;
use crate::served;

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub owner: Option<String>,
    pub isolation: Isolation,
    pub cdi_spec: Option<PathBuf>,
    pub worker: Process,
    pub manifest: Manifest,
}

impl Record {
    pub const VERSION: u32 = 1;

    pub fn read(name: &str) -> anyhow::Result<Option<Record>> {
        files::read_record(&path(name), Record::VERSION)
    }

    pub fn write(&self, name: &str) -> anyhow::Result<()> {
        files::replace(&path(name), &serde_json::to_vec(self)?, 0o644)
    }
}

fn path(name: &str) -> PathBuf {
    served(name).directory.join("grant.json")
}
