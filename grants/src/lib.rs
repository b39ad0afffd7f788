//! Grants that have a directory under `/run/rdmaproxy/grants`.
//!
//! A standing grant lasts until it is removed. A container's grant, which the runtime wrapper makes, lasts
//! while one of its [`holders`] runs. Either way, containers that have bound its mounts keep the worker.

pub mod cdi;
mod edits;
mod fork;
pub mod helper;
pub mod holders;
mod hook_binary;
pub mod launch;
pub mod policy_file;
mod record;
pub mod served;
pub mod status;
pub mod supervisor;

use std::fs::{DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use common::RUN_DIRECTORY;
use common::files::make_directories;
use oci_spec::runtime::LinuxIdMapping;
use proxycore::policy::{Isolation, Policy};
use serde::{Deserialize, Serialize};
use worker::{Manifest, SeccompSource, Spec, conditions};

use crate::launch::{Launched, Lifetime, Log, launch};
use crate::served::Served;
use common::files::{self, Lock};
use common::{handshake, logs};
pub use edits::{Bind, DeviceNode, Edits, PRELOAD, PRELOAD_LIST};
use holders::Process;
use record::Record;

const MAX_NAME_LEN: usize = 128;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Request {
    pub name: String,
    /// None means all.
    pub devices: Vec<String>,
    pub policy: Policy,
    pub filter: SeccompSource,
    /// Free text, by which a program finds its own grants again.
    pub owner: Option<String>,
    /// Publish `rdmaproxy.io/grant=NAME`, with the admission hook.
    pub cdi: bool,
    /// Where to publish it, if not in `/var/run/cdi`.
    pub cdi_directory: Option<PathBuf>,
    pub trace: bool,
    /// As in [`Spec`].
    pub network: Option<PathBuf>,
}

pub struct Grant {
    pub name: String,
    pub owner: Option<String>,
    pub served: Served,
    pub manifest: Manifest,
    pub isolation: Isolation,
    /// Its CDI spec, if it is published.
    pub cdi_spec: Option<PathBuf>,
    pub log: PathBuf,
    worker: Process,
}

impl Grant {
    fn of(name: &str, record: Record) -> Grant {
        Grant {
            name: name.to_owned(),
            owner: record.owner,
            served: served(name),
            manifest: record.manifest,
            isolation: record.isolation,
            cdi_spec: record.cdi_spec,
            log: logs::path(name),
            worker: record.worker,
        }
    }

    /// Whether a new container could use it: its worker runs, and its mounts are in place.
    pub fn is_alive(&self) -> bool {
        let is_mounted = |manifest: Manifest| manifest.instance == self.manifest.instance;
        self.worker.is_running() && self.served.manifest().is_ok_and(is_mounted)
    }

    pub fn cdi_name(&self) -> String {
        format!("{}={}", cdi::KIND, self.name)
    }

    /// All that a runtime with no CDI and no hook needs.
    pub fn edits(&self) -> Edits {
        Edits::new(&self.served, &self.manifest, &self.manifest.covers)
    }

    /// Lets the root of a container's user namespace, by its group, pass through the grant's directory.
    /// runsc binds a container's mounts as that user, where runc and crun open them as the host's root.
    pub fn open_to_root_of(&self, gid_mappings: &[LinuxIdMapping]) -> anyhow::Result<()> {
        let Some(root) = gid_mappings.iter().find(|range| range.container_id() == 0) else {
            return Ok(());
        };
        let directory = &self.served.directory;
        chown(directory, None, Some(root.host_id()))
            .and_then(|()| std::fs::set_permissions(directory, Permissions::from_mode(0o710)))
            .with_context(|| format!("cannot change the group of {}", directory.display()))
    }

    pub fn worker(&self) -> Process {
        self.worker
    }
}

/// Starts a standing grant. A dead one of the same name is replaced; a live one is an error.
pub fn create(request: Request) -> anyhow::Result<Grant> {
    let name = &request.name;
    check_name(name)?;
    conditions::require_privileges()?;
    let _lock = lock(name)?;
    ensure!(
        !read(name)?.is_some_and(|grant| grant.is_alive()),
        "the grant {name} exists; choose another name, or run `rdmaproxy grant remove {name}`"
    );
    make_directory(name)?;
    let spec = Spec {
        trace: request.trace,
        network: request.network,
        ..Spec::new(
            name.clone(),
            request.devices,
            request.policy,
            request.filter,
        )
    };
    let cdi_spec = request
        .cdi
        .then(|| cdi::path(request.cdi_directory.as_deref(), name));
    let created = start(&spec, Lifetime::WhileMounted, request.owner, cdi_spec).and_then(|grant| {
        cdi::publish(&grant)?;
        Ok(grant)
    });
    created.inspect_err(|_| drop(clear(name)))
}

/// Does what [`create`] does, for a process that has threads and so cannot fork a worker. The work is done by
/// `rdmaproxy grant create-requested` of this very binary, even if an upgrade has replaced its file.
pub fn create_in_child(request: &Request) -> anyhow::Result<Grant> {
    let (ours, theirs) = handshake::pair()?;
    handshake::send(&ours, request, &[])?;
    Command::new("/proc/self/exe")
        .arg0("rdmaproxy")
        .args(["grant", "create-requested"])
        .stdin(theirs)
        .status()
        .context("cannot start a worker")?;
    handshake::await_answer::<()>(ours, "worker")?;
    find(&request.name)
}

/// The child's side of [`create_in_child`].
pub fn create_requested() -> anyhow::Result<()> {
    let (request, _) = handshake::receive(std::io::stdin())?;
    handshake::answer(create(request).map(drop), &[])
}

/// The standing grants by name, dead ones too.
pub fn list() -> anyhow::Result<Vec<Grant>> {
    let mut names = files::names_in(&all_grants())?;
    names.retain(|name| check_name(name).is_ok());
    names.sort();
    let readable = |name: &String| {
        read(name)
            .inspect_err(|error| tracing::warn!("{error:#}"))
            .ok()?
    };
    Ok(names.iter().filter_map(readable).collect())
}

pub fn find(name: &str) -> anyhow::Result<Grant> {
    check_name(name)?;
    read(name)?.with_context(|| no_such_grant(name))
}

/// Withdraws a standing grant. Containers that use it keep its worker until they end.
pub fn remove(name: &str) -> anyhow::Result<()> {
    check_name(name)?;
    ensure!(served(name).directory.exists(), no_such_grant(name));
    let _lock = lock(name)?;
    clear(name)
}

/// Starts a container's grant, held by this process and so by the runtime that it becomes. With
/// `is_shared`, it joins a live one of that name instead.
pub fn hold(spec: &Spec, is_shared: bool) -> anyhow::Result<Grant> {
    let name = &spec.grant;
    let _lock = lock(name)?;
    let this_process = Process::of(std::process::id())?;
    if is_shared && let Some(grant) = read(name)?.filter(Grant::is_alive) {
        holders::register(name, this_process)?;
        return Ok(grant);
    }
    make_directory(name)?;
    holders::register(name, this_process)
        .and_then(|()| start(spec, Lifetime::WhileUsed, None, None))
        .inspect_err(|_| drop(clear(name)))
}

fn start(
    spec: &Spec,
    lifetime: Lifetime,
    owner: Option<String>,
    cdi_spec: Option<PathBuf>,
) -> anyhow::Result<Grant> {
    let name = &spec.grant;
    let Launched {
        manifest, mounts, ..
    } = launch(spec, lifetime, Log::OfGrant)?;
    edits::add_preload_list(&mounts)?;
    let record = Record {
        version: Record::VERSION,
        owner,
        isolation: spec.policy.isolation,
        cdi_spec,
        worker: Process::of(manifest.worker_pid)?,
        manifest,
    };
    // The record comes first, so that whatever a crash leaves is listed and can be removed.
    record.write(name)?;
    served(name).attach(mounts)?;
    Ok(Grant::of(name, record))
}

/// Gives a grant an empty directory that only root can enter. The nodes in it are open to all, for the sake of a
/// container's users, so the directory is what keeps the host's users out. The caller holds the grant's lock.
fn make_directory(name: &str) -> anyhow::Result<()> {
    clear(name)?;
    make_directories(&all_grants())?;
    let directory = served(name).directory;
    DirBuilder::new()
        .mode(0o700)
        .create(&directory)
        .with_context(|| format!("cannot create {}", directory.display()))
}

/// Removes all traces of a grant but its log. The caller holds its lock.
fn clear(name: &str) -> anyhow::Result<()> {
    let served = served(name);
    if !served.directory.exists() {
        return Ok(());
    }
    if let Ok(Some(Record {
        cdi_spec: Some(spec),
        ..
    })) = Record::read(name)
    {
        cdi::withdraw(&spec, name)?;
    }
    // Removing a mount point also detaches the copies that other mount namespaces hold.
    served.unmount();
    served.remove_mount_points();
    std::fs::remove_dir_all(&served.directory)
        .with_context(|| format!("cannot remove {}", served.directory.display()))
}

fn read(name: &str) -> anyhow::Result<Option<Grant>> {
    Ok(Record::read(name)?.map(|record| Grant::of(name, record)))
}

fn all_grants() -> PathBuf {
    Path::new(RUN_DIRECTORY).join("grants")
}

/// Where the grant of that name is, or would be, served.
pub fn served(name: &str) -> Served {
    Served::at(all_grants().join(name))
}

fn lock(name: &str) -> anyhow::Result<Lock> {
    Lock::take(&format!("grant-{name}"))
}

fn no_such_grant(name: &str) -> String {
    format!("there is no grant named {name}; `rdmaproxy grant list` shows what there is")
}

/// CDI's rule for a device's name. A container's grant has an `@`, so the two kinds never meet.
fn check_name(name: &str) -> anyhow::Result<()> {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    ensure!(
        name.len() <= MAX_NAME_LEN
            && name.starts_with(is_plain)
            && name.ends_with(is_plain)
            && name.chars().all(|c| is_plain(c) || "_-.:".contains(c)),
        "{name:?} cannot name a grant; use up to {MAX_NAME_LEN} letters and digits, with _ - . : between them"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_cdi_device_names() {
        for name in ["a", "0", "team-a.job_1:x", &"x".repeat(MAX_NAME_LEN)] {
            assert!(check_name(name).is_ok(), "{name}");
        }
        let long = "x".repeat(MAX_NAME_LEN + 1);
        for name in ["", ".", "..", "a/b", "-a", "a-", "a b", "a@1", "é", &long] {
            assert!(check_name(name).is_err(), "{name}");
        }
    }
}
