//! Records of workers (the processes that serve sandboxes) that ended with a failure or after refusing calls, which
//! `rdmaproxy status` still shows.
//!
//! A worker saves its counts of refusals and crashes to its standard output, which is a memfd that its supervisor (its parent)
//! made. When the worker has ended, however that happened, the supervisor writes the record from that file.

use std::fs::{self, File};
use std::io::{self, BufReader, Seek};
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::{RUN_DIRECTORY, files, logs};
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use serde::{Deserialize, Serialize};

use super::origin::Origin;
use super::report::{Crashes, EndedWorker, Refusals};
use super::workload::Workload;

/// How many records are kept.
const MAX_RECORDS: usize = 32;
/// How long a record is kept.
const MAX_AGE: Duration = Duration::from_secs(24 * 3600);

/// The directory of the records, each of which is `INSTANCE.json`.
fn directory() -> PathBuf {
    Path::new(RUN_DIRECTORY).join("ended")
}

/// The size of the file of counts. It is fixed, since the parser, which may be hostile, writes the file.
const COUNTS_LEN: u64 = 1 << 20;

/// What a worker saves while it runs.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Counts {
    pub refusals: Refusals,
    pub crashes: Crashes,
}

/// Creates the memfd that a supervisor gives its worker as standard output, and later passes to [`record`].
pub fn counts_file() -> io::Result<File> {
    let file = File::from(memfd_create(
        "rdmaproxy-counts",
        MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
    )?);
    file.set_len(COUNTS_LEN)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// In a worker, overwrites the counts in its [`counts_file`]. `counts` is called under a lock, so that older counts
/// never replace newer ones. A failure to write is ignored.
pub(crate) fn save_counts(counts: impl FnOnce() -> Counts) {
    static WRITING: Mutex<()> = Mutex::new(());
    let _writing = WRITING.lock();
    if let Ok(text) = serde_json::to_vec(&counts()) {
        let _ = rustix::io::pwrite(io::stdout(), &text, 0);
    }
}

/// Reads what was last saved in a [`counts_file`]. A file that is empty or damaged counts nothing.
pub(crate) fn saved_counts(mut file: &File) -> Counts {
    // Only the first JSON value counts: the end of a longer, older one may follow.
    let values = file
        .rewind()
        .map(|()| serde_json::Deserializer::from_reader(BufReader::new(file)).into_iter());
    values
        .ok()
        .and_then(|mut values| values.next()?.ok())
        .unwrap_or_default()
}

/// In a supervisor, writes the record of its worker, which served the grant `name`, made for `user`, and has ended.
/// Does nothing if the worker never failed, crashed or refused a call.
pub fn record(
    name: &str,
    user: &Workload,
    instance: &str,
    worker_pid: u32,
    failure: Option<String>,
    counts_file: &File,
) -> anyhow::Result<()> {
    let Counts { refusals, crashes } = saved_counts(counts_file);
    if failure.is_none() && refusals.total == 0 && crashes.count == 0 {
        return Ok(());
    }
    // The record has later users too, but another process may have removed it already.
    let origin = Origin::read(instance).unwrap_or_default();
    let mut workload = origin.map(|it| it.workload).unwrap_or_default();
    workload.add(user);
    let (name, instance, time) = (name.to_owned(), instance.to_owned(), logs::now());
    let path = directory().join(format!("{instance}.json"));
    let ended = EndedWorker {
        name,
        instance,
        worker_pid,
        workload,
        time,
        failure,
        refusals,
        crashes,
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
