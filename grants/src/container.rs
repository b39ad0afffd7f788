//! Starts a container's grant: the RDMA devices that it may use, and the worker process that serves them. The grant
//! exists for as long as one of its [`holders`] (the runtime, and then the container) runs.

use worker::Spec;
use worker::status::origin;

use crate::grant::Grant;
use crate::launch::Lifetime;
use crate::paths::lock;
use crate::process::Process;
use crate::start::start;
use crate::{directory, holders};

/// Starts a container's grant, with this process as its first holder. The caller, `rdmaproxy runtime`, then executes
/// the runtime in the same process, so the runtime holds the grant.
///
/// With `is_shared`, as for the containers of a pod, this joins a live grant of the same name if there is one.
/// Otherwise any grant of that name is replaced.
pub fn hold(spec: &Spec, is_shared: bool) -> anyhow::Result<Grant> {
    let name = &spec.grant;
    let _lock = lock(name)?;
    let this_process = Process::of(std::process::id())?;
    if is_shared && let Some(grant) = Grant::read(name)?.filter(Grant::is_alive) {
        holders::register(name, this_process)?;
        // The container does not depend on what `status` calls it.
        if let Err(error) = origin::add_workload(&grant.manifest.instance, &spec.workload) {
            tracing::warn!("{error:#}");
        }
        return Ok(grant);
    }
    directory::create(name)?;
    holders::register(name, this_process)
        .and_then(|()| start(spec, Lifetime::WithHolders, None, None))
        .inspect_err(|_| drop(directory::remove(name)))
}
