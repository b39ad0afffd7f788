//! Records of workers (the processes that serve sandboxes) that ended with a failure or after refusing calls, which
//! `rdmaproxy status` still shows.
//!
//! A worker saves its counts of refusals to its standard output, which is a memfd that its supervisor (its parent)
//! made. When the worker has ended, however that happened, the supervisor writes the record from that file.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use abi::cast::to_usize;
use common::{RUN_DIRECTORY, files, logs};
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};

use super::report::{EndedWorker, Refusals};

/// How many records are kept.
const MAX_RECORDS: usize = 32;
/// How long a record is kept.
const MAX_AGE: Duration = Duration::from_secs(24 * 3600);

/// The directory of the records, each of which is `INSTANCE.json`.
fn directory() -> PathBuf {
    Path::new(RUN_DIRECTORY).join("ended")
}

/// Creates the memfd that a supervisor gives its worker as standard output, and later passes to [`record`].
pub fn refusals_file() -> io::Result<File> {
    Ok(memfd_create("rdmaproxy-refusals", MemfdFlags::CLOEXEC)?.into())
}

/// In a worker, overwrites the counts in its [`refusals_file`]. `refusals` is called under a lock, so that older counts
/// never replace newer ones. A failure to write is ignored.
pub(crate) fn save_refusals(refusals: impl FnOnce() -> Refusals) {
    static WRITING: Mutex<()> = Mutex::new(());
    let _writing = WRITING.lock();
    if let Ok(text) = serde_json::to_vec(&refusals()) {
        let _ = rustix::io::pwrite(io::stdout(), &text, 0);
    }
}

/// In a supervisor, writes the record of its worker, which served the grant `name` and has ended. Does nothing if the
/// worker neither failed nor refused a call.
pub fn record(
    name: &str,
    instance: &str,
    worker_pid: u32,
    failure: Option<String>,
    refusals_file: &File,
) -> anyhow::Result<()> {
    let mut text = vec![0; to_usize(refusals_file.metadata()?.len())];
    refusals_file.read_exact_at(&mut text, 0)?;
    // Only the first JSON value counts: the file is never truncated, so the end of a longer, older one may follow.
    let first = serde_json::Deserializer::from_slice(&text)
        .into_iter()
        .next();
    let refusals: Refusals = first.and_then(Result::ok).unwrap_or_default();
    if failure.is_none() && refusals.total == 0 {
        return Ok(());
    }
    let (name, instance, time) = (name.to_owned(), instance.to_owned(), logs::now());
    let path = directory().join(format!("{instance}.json"));
    let ended = EndedWorker {
        name,
        instance,
        worker_pid,
        time,
        failure,
        refusals,
    };
    files::replace(&path, &serde_json::to_vec(&ended)?, 0o600)?;
    // Listing the records removes the surplus.
    all();
    Ok(())
}

/// Returns the records, newest first, and removes those that are too old or too many.
pub fn all() -> Vec<EndedWorker> {
    let read = |path: PathBuf| {
        let written = path.metadata().ok()?.modified().ok()?;
        let ended: EndedWorker = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
        Some((written.elapsed().unwrap_or_default(), path, ended))
    };
    let names = files::names_in(&directory()).unwrap_or_default();
    let paths = names.iter().map(|name| directory().join(name));
    let mut records: Vec<_> = paths
        .filter(|path| path.extension() == Some("json".as_ref()))
        .filter_map(read)
        .collect();
    records.sort_by_key(|(age, ..)| *age);
    let kept = records
        .partition_point(|(age, ..)| *age < MAX_AGE)
        .min(MAX_RECORDS);
    for (_, path, _) in records.drain(kept..) {
        let _ = fs::remove_file(path);
    }
    records.into_iter().map(|(_, _, ended)| ended).collect()
}
