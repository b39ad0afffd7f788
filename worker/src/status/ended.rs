//! What `status` still knows of workers that have ended with a failure or with refusals.
//!
//! A worker keeps its refusals in a memfd of its supervisor's, which is its standard output. The supervisor
//! makes a record of that, so it does not matter how the worker ends.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::{RUN_DIRECTORY, files, logs};
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};

use super::{Ended, Refusals};

/// How many records are kept, and for how long.
const KEPT: usize = 32;
const KEPT_FOR: Duration = Duration::from_secs(24 * 3600);

fn directory() -> PathBuf {
    Path::new(RUN_DIRECTORY).join("ended")
}

/// The file to make a worker's standard output.
pub fn legacy_file() -> io::Result<File> {
    Ok(memfd_create("rdmaproxy-refusals", MemfdFlags::CLOEXEC)?.into())
}

/// In a worker, replaces the refusals that its supervisor will find.
pub fn bequeath(refusals: impl FnOnce() -> Refusals) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    if let Ok(text) = serde_json::to_vec(&refusals()) {
        let _ = rustix::io::pwrite(io::stdout(), &text, 0);
    }
}

/// In a supervisor, records its worker's end, if there is anything to tell.
pub fn record(
    name: &str,
    instance: &str,
    worker_pid: u32,
    failure: Option<String>,
    legacy: &File,
) -> anyhow::Result<()> {
    let mut text = vec![0; legacy.metadata()?.len() as usize];
    legacy.read_exact_at(&mut text, 0)?;
    // The end of a longer, earlier text may follow.
    let first = serde_json::Deserializer::from_slice(&text)
        .into_iter()
        .next();
    let refusals: Refusals = first.and_then(Result::ok).unwrap_or_default();
    if failure.is_none() && refusals.total == 0 {
        return Ok(());
    }
    let (name, instance, time) = (name.to_owned(), instance.to_owned(), logs::now());
    let path = directory().join(format!("{instance}.json"));
    let ended = Ended {
        name,
        instance,
        worker_pid,
        time,
        failure,
        refusals,
    };
    common::files::make_directories(&directory())?;
    files::replace(&path, &serde_json::to_vec(&ended)?, 0o600)?;
    all();
    Ok(())
}

/// The records, newest first. This removes those that are too old or too many.
pub fn all() -> Vec<Ended> {
    let read = |path: PathBuf| {
        let age = path
            .metadata()
            .ok()?
            .modified()
            .ok()?
            .elapsed()
            .unwrap_or_default();
        let ended: Ended = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
        Some((age, path, ended))
    };
    let paths = fs::read_dir(directory())
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let mut records: Vec<_> = paths
        .filter(|path| path.extension() == Some("json".as_ref()))
        .filter_map(read)
        .collect();
    records.sort_by_key(|(age, ..)| *age);
    let kept = records
        .partition_point(|(age, ..)| *age < KEPT_FOR)
        .min(KEPT);
    for (_, path, _) in records.drain(kept..) {
        let _ = fs::remove_file(path);
    }
    records.into_iter().map(|(_, _, ended)| ended).collect()
}
