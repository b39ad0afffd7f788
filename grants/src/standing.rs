//! Creates, lists and removes standing grants: named grants that last until they are removed, whether or not a
//! container uses them. A grant is a set of RDMA devices and a policy, served by one worker process. It is dead once
//! that worker has ended or lost its mounts.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, ensure};
use common::{files, handshake};
use proxycore::policy::Policy;
use serde::{Deserialize, Serialize};
use worker::status::Workload;
use worker::status::origin::PolicySource;
use worker::{SeccompSource, Spec, conditions};

use crate::grant::Grant;
use crate::launch::Lifetime;
use crate::paths::{all_grants, lock, served};
use crate::start::start;
use crate::{cdi, directory};

/// The most bytes in a standing grant's name.
const MAX_NAME_LEN: usize = 128;

/// The settings of a standing grant that is to be created.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GrantRequest {
    /// The grant's name, which must be valid as the name of a Container Device Interface (CDI) device.
    pub name: String,
    /// The devices to grant. Empty grants every device.
    pub devices: Vec<String>,
    /// The grant's limits, features and isolation level.
    pub policy: Policy,
    /// What the policy was read from, so that `rdmaproxy status` can tell whether that has changed.
    pub policy_source: Option<PolicySource>,
    /// Who uses the grant, for `rdmaproxy status`.
    pub workload: Workload,
    /// Who makes sure that the containers have the seccomp filter that isolation needs.
    pub filter: SeccompSource,
    /// Free text by which a program recognises its own grants in [`list`].
    pub owner: Option<String>,
    /// Whether to publish the grant as the CDI device `rdmaproxy.io/grant=NAME`, with the hook that checks each
    /// container.
    pub cdi: bool,
    /// The directory for the CDI spec, if not `/var/run/cdi`.
    pub cdi_directory: Option<PathBuf>,
    /// Whether the worker writes every call to the grant's log.
    pub trace: bool,
    /// The network namespace in which to look for the devices, if not this process's.
    pub network: Option<PathBuf>,
}

/// Starts a standing grant. A dead one of the same name is replaced; a live one is an error. This process must have
/// a single thread, since it forks.
pub fn create(request: GrantRequest) -> anyhow::Result<Grant> {
    let name = &request.name;
    check_name(name)?;
    conditions::require_privileges()?;
    let _lock = lock(name)?;
    ensure!(
        !Grant::read(name)?.is_some_and(|grant| grant.is_alive()),
        "the grant {name} exists; choose another name, or run `rdmaproxy grant remove {name}`"
    );
    directory::create(name)?;
    let mut spec = Spec::new(
        name.clone(),
        request.devices,
        request.policy,
        request.filter,
    );
    spec.policy_source = request.policy_source;
    spec.workload = request.workload;
    spec.trace = request.trace;
    spec.network = request.network;
    let cdi_spec = request
        .cdi
        .then(|| cdi::path(request.cdi_directory.as_deref(), name));
    start(&spec, Lifetime::WhileMounted, request.owner, cdi_spec)
        .and_then(|grant| cdi::publish(&grant).map(|()| grant))
        .inspect_err(|_| drop(directory::remove(name)))
}

/// Starts a standing grant for a process that has threads, and so cannot call [`create`]. A child does the work:
/// `rdmaproxy grant create-requested`, run from `/proc/self/exe` so that it is this version even after an upgrade.
pub fn create_in_child(request: &GrantRequest) -> anyhow::Result<Grant> {
    let (ours, theirs) = common::packet::pair()?;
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

/// Runs the child's side of [`create_in_child`]: reads a request from the socket on standard input, creates the
/// grant, and answers.
pub fn create_requested() -> anyhow::Result<()> {
    let (request, _) = handshake::receive(std::io::stdin())?;
    handshake::answer(create(request).map(drop), &[])
}

/// Returns the standing grants, dead ones too, sorted by name. One whose record cannot be read is left out with a
/// warning.
pub fn list() -> anyhow::Result<Vec<Grant>> {
    let mut names = files::names_in(&all_grants())?;
    names.retain(|name| check_name(name).is_ok());
    names.sort();
    let readable = |name: &String| {
        Grant::read(name)
            .inspect_err(|error| tracing::warn!("{error:#}"))
            .ok()?
    };
    Ok(names.iter().filter_map(readable).collect())
}

/// Returns the standing grant `name`, alive or dead. Fails if there is none.
pub fn find(name: &str) -> anyhow::Result<Grant> {
    check_name(name)?;
    Grant::read(name)?.with_context(|| no_such_grant(name))
}

/// Removes a standing grant. Containers that use it keep its worker until they end.
pub fn remove(name: &str) -> anyhow::Result<()> {
    check_name(name)?;
    ensure!(served(name).directory.exists(), no_such_grant(name));
    let _lock = lock(name)?;
    directory::remove(name)
}

fn no_such_grant(name: &str) -> String {
    format!("there is no grant named {name}; `rdmaproxy grant list` shows what there is")
}

/// Checks a name against CDI's rule for device names. A grant that the runtime wrapper makes for a container has an `@`
/// in its name, so it never passes for a standing grant's.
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
