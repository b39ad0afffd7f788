//! Tracks the holders of a container's grant: the processes that keep the grant in existence. A grant is the
//! container's RDMA devices, as one worker process serves them.
//!
//! The runtime is a holder while it creates a container. The container's first process is one too, since another
//! container of its pod may still join the grant. Each holder is an empty file, `holders/PID-STARTED`, in the grant's
//! directory. The worker's parent, the supervisor, removes the grant when the last holder has ended, so nothing depends
//! on the runtime running its clean-up hooks.
//!
//! A grant's name can be reused while its previous worker still runs. So a supervisor passes its worker's unique id,
//! `instance`, and leaves the grant alone if the record names another.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use common::files::{self, make_directories};

use crate::directory;
use crate::paths::{lock, served};
pub use crate::process::{Process, has_argv0, is_sentry};
use crate::record::GrantRecord;

/// Adds a holder to the grant `name`. Fails if the grant has been removed.
pub fn add(name: &str, holder: Process) -> anyhow::Result<()> {
    let _lock = lock(name)?;
    ensure!(
        GrantRecord::read(name)?.is_some(),
        "the worker of {name} has ended; start the container again"
    );
    register(name, holder)
}

/// Creates a holder's file. The caller must have taken the grant's lock.
pub(crate) fn register(name: &str, holder: Process) -> anyhow::Result<()> {
    make_directories(&holders_directory(name))?;
    let path = holders_directory(name).join(holder.to_string());
    fs::write(&path, "").with_context(|| format!("cannot create {}", path.display()))
}

/// Returns a grant's holders, some of which may have ended. Returns none if the worker `instance` has been
/// replaced.
pub(crate) fn all(name: &str, instance: &str) -> anyhow::Result<Vec<Process>> {
    if is_replaced(name, instance) {
        return Ok(Vec::new());
    }
    let entries = files::names_in(&holders_directory(name))?;
    Ok(entries
        .iter()
        .filter_map(|entry| Process::parse(entry))
        .collect())
}

/// Waits until every holder has ended, and removes the grant, unless the worker `instance` has been replaced.
pub(crate) fn remove_grant_after_last(name: &str, instance: &str) -> anyhow::Result<()> {
    loop {
        let lock = lock(name)?;
        if is_replaced(name, instance) {
            return Ok(());
        }
        let Some(holder) = prune_and_find_running(name)? else {
            return directory::remove(name);
        };
        drop(lock);
        // Holders that are added during the wait are found by the next round.
        holder.wait();
    }
}

/// Removes the grant whatever holders it has, because its worker `instance` has ended. Does nothing if that worker
/// has been replaced.
pub(crate) fn remove_grant(name: &str, instance: &str) -> anyhow::Result<()> {
    let _lock = lock(name)?;
    if is_replaced(name, instance) {
        return Ok(());
    }
    directory::remove(name)
}

/// Returns whether the grant's record names a worker other than `instance`. A record that cannot be read counts as
/// another's, since a newer rdmaproxy may have written it.
fn is_replaced(name: &str, instance: &str) -> bool {
    GrantRecord::read(name).map_or(true, |record| {
        record.is_some_and(|record| record.manifest.instance != instance)
    })
}

/// Removes the files of holders that have ended, and returns one that still runs, if any does.
fn prune_and_find_running(name: &str) -> anyhow::Result<Option<Process>> {
    let mut running = None;
    for entry in files::names_in(&holders_directory(name))? {
        match Process::parse(&entry).filter(Process::is_running) {
            Some(holder) => running = Some(holder),
            None => files::remove(&holders_directory(name).join(entry))?,
        }
    }
    Ok(running)
}

fn holders_directory(name: &str) -> PathBuf {
    served(name).directory.join("holders")
}
