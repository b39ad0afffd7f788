//! Records which waived conditions of isolation are really unmet in a grant, for `rdmaproxy status`.
//!
//! Whichever process lets a container in writes the record: the runtime wrapper, a hook, or the worker (the process
//! that serves the grant). Each condition is a file `INSTANCE.CONDITION.waived` beside the worker's socket, with
//! the latest cause. It stays until the worker ends, since what a container has gained it may have passed on.

use std::fs;
use std::path::PathBuf;

use anyhow::Context;
use ocispec::admission::Breach;
use proxycore::policy::{Condition, Isolation};

use super::report::GrantStatus;
use super::sockets::directory;

fn path(instance: &str, condition: Condition) -> PathBuf {
    directory().join(format!("{instance}.{}.waived", condition.key()))
}

/// Records `breaches` for the worker whose unique id is `instance`. If this fails the sandbox must be refused, or
/// `status` would call the grant strict.
pub fn record(instance: &str, breaches: &[Breach]) -> anyhow::Result<()> {
    breaches.iter().try_for_each(|breach| {
        let path = path(instance, breach.condition);
        fs::write(&path, &breach.cause).with_context(|| format!("cannot write {}", path.display()))
    })
}

/// In a worker, logs `breaches` and records them.
pub(crate) fn report(instance: &str, breaches: &[Breach]) -> anyhow::Result<()> {
    for breach in breaches {
        tracing::warn!("{}", breach.warning());
    }
    record(instance, breaches)
}

/// Adds the records of a worker to the status with which it has answered.
pub fn add_to(mut status: GrantStatus) -> GrantStatus {
    for condition in Condition::ALL {
        if let Ok(cause) = fs::read_to_string(path(&status.instance, *condition)) {
            status.isolation = Isolation::BestEffort;
            status.waived.push(condition.key().to_owned());
            status
                .not_guaranteed
                .push(Breach::new(*condition, cause).to_string());
        }
    }
    status
}
