//! [`Grant`], the description of an existing grant, built from its stored record.
//!
//! A grant is a set of RDMA devices and a policy, served by one worker process. A standing grant is a named one that
//! lasts until it is removed; any other belongs to one container or pod.

use std::collections::BTreeSet;
use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::PathBuf;

use anyhow::Context;
use common::logs;
use oci_spec::runtime::LinuxIdMapping;
use proxycore::policy::{Condition, Isolation};
use worker::Manifest;

use crate::edits::Edits;
use crate::paths::served;
use crate::process::Process;
use crate::record::GrantRecord;
use crate::served::Served;

/// The kind under which standing grants are published as Container Device Interface (CDI) devices.
pub const CDI_KIND: &str = "rdmaproxy.io/grant";

/// A grant that has a directory under `/run/rdmaproxy/grants`. Its worker may have ended: see [`Grant::is_alive`].
pub struct Grant {
    /// The name of the grant, and of its directory.
    pub name: String,
    /// Free text by which the program that created a standing grant recognises it.
    pub owner: Option<String>,
    /// The grant's directory, which holds the worker's mounts.
    pub served: Served,
    /// What the worker serves, as it reported when it started.
    pub manifest: Manifest,
    /// The isolation level that the grant's policy asks for.
    pub isolation: Isolation,
    /// The conditions of isolation that its containers need not meet.
    pub waived: BTreeSet<Condition>,
    /// The path of its CDI spec, if it is published.
    pub cdi_spec: Option<PathBuf>,
    /// The path of the worker's log.
    pub log: PathBuf,
    worker: Process,
}

impl Grant {
    /// Reads the grant `name`, or returns `None` if it has no record.
    pub(crate) fn read(name: &str) -> anyhow::Result<Option<Grant>> {
        Ok(GrantRecord::read(name)?.map(|record| Grant::from_record(name, record)))
    }

    pub(crate) fn from_record(name: &str, record: GrantRecord) -> Grant {
        Grant {
            name: name.to_owned(),
            owner: record.owner,
            served: served(name),
            manifest: record.manifest,
            isolation: record.isolation,
            waived: record.isolation.waived(&record.waive),
            cdi_spec: record.cdi_spec,
            log: logs::path(name),
            worker: record.worker,
        }
    }

    /// Returns whether a new container could use the grant: its worker runs, and that worker's mounts are in place.
    pub fn is_alive(&self) -> bool {
        let is_mounted = |manifest: Manifest| manifest.instance == self.manifest.instance;
        self.worker.is_running() && self.served.manifest().is_ok_and(is_mounted)
    }

    /// Returns the name by which a container asks for the grant: `rdmaproxy.io/grant=NAME`.
    pub fn cdi_name(&self) -> String {
        format!("{CDI_KIND}={}", self.name)
    }

    /// Returns the mounts, device rules and environment that give the grant to a container that runs on the host's
    /// kernel, and not under gVisor.
    pub fn edits(&self) -> Edits {
        Edits::new(&self.served, &self.manifest, &self.manifest.covers)
    }

    /// Lets the root group of a container's user namespace pass through the grant's directory. runsc binds a
    /// container's mounts as that namespace's root, whereas runc and crun open them as the host's root. Does
    /// nothing if `gid_mappings` maps no root.
    pub fn open_to_root_of(&self, gid_mappings: &[LinuxIdMapping]) -> anyhow::Result<()> {
        let Some(root) = gid_mappings.iter().find(|range| range.container_id() == 0) else {
            return Ok(());
        };
        let directory = &self.served.directory;
        chown(directory, None, Some(root.host_id()))
            .and_then(|()| std::fs::set_permissions(directory, Permissions::from_mode(0o710)))
            .with_context(|| format!("cannot change the group of {}", directory.display()))
    }
}
