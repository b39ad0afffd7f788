//! The steps that start any grant (a set of RDMA devices, with a policy), whether a user named it or it is made for one
//! container: launch the worker process that serves it, record that, and attach its mounts.

use std::path::PathBuf;

use worker::Spec;

use crate::edits;
use crate::grant::Grant;
use crate::launch::{Lifetime, LogTarget, launch};
use crate::paths::served;
use crate::process::Process;
use crate::record::GrantRecord;

/// Starts the worker of the grant that `spec` names. `owner` and `cdi_spec` are only recorded. The caller holds the
/// grant's lock, has created its directory, and removes that if this fails.
pub fn start(
    spec: &Spec,
    lifetime: Lifetime,
    owner: Option<String>,
    cdi_spec: Option<PathBuf>,
) -> anyhow::Result<Grant> {
    let name = &spec.grant;
    let launched = launch(spec, lifetime, LogTarget::GrantLog)?;
    edits::add_preload_list(&launched.mounts)?;
    let record = GrantRecord {
        version: GrantRecord::VERSION,
        owner,
        isolation: spec.policy.isolation,
        waive: spec.policy.waive.clone(),
        cdi_spec,
        worker: Process::of(launched.manifest.worker_pid)?,
        manifest: launched.manifest,
    };
    // The record comes first, so that whatever a crash leaves is listed and can be removed.
    record.write(name)?;
    served(name).attach(launched.mounts)?;
    Ok(Grant::from_record(name, record))
}
