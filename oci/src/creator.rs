//! Remembers which runtime created each container, with or without RDMA devices.
//!
//! `runtime.toml` may name another runtime later, or have a mistake in it. Neither must keep an engine from
//! stopping a container that runs.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use common::RUN_DIRECTORY;
use common::files::{self, Lock};
use grants::holders::Process;
use serde::{Deserialize, Serialize};

use crate::command_line::CommandLine;
use crate::runtime::Runtime;
use crate::shadow::Shadow;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    runtime: PathBuf,
    /// The runtime's `--root`.
    root: Option<PathBuf>,
    id: String,
    bundle: PathBuf,
    /// A `run` or a `delete`, after which the container may be gone.
    remover: Option<Process>,
}

impl Record {
    /// One that cannot be read counts as none: a user other than root may run the wrapper too.
    fn read(name: &str) -> Option<Record> {
        files::read_record(&directory().join(name), VERSION).ok()?
    }

    fn write(&self, name: &str) -> anyhow::Result<()> {
        files::replace(&directory().join(name), &serde_json::to_vec(self)?, 0o600)
    }

    fn has_container(&self) -> bool {
        let root = self
            .root
            .iter()
            .flat_map(|root| ["--root".into(), root.into()]);
        let globals: Vec<OsString> = root.collect();
        let path = self.runtime.clone();
        Runtime { path }.has_container(&globals, self.id.as_ref())
    }
}

/// The runtime that created the container which a command is about, if it is known and still installed.
pub fn recall(line: &CommandLine) -> Option<PathBuf> {
    let record = Record::read(&name_of(line)?).filter(|_| !line.creates_a_container())?;
    Some(record.runtime).filter(|path| path.is_file())
}

/// Records what this process is about to do as `runtime`. It fails only if another runtime has the id.
pub fn note(line: &CommandLine, runtime: &Runtime) -> anyhow::Result<()> {
    let creates = line.creates_a_container();
    let Some(name) = name_of(line).filter(|_| creates || line.command() == Some("delete")) else {
        return Ok(());
    };
    if creates {
        sweep();
    }
    let Ok(_lock) = lock(&name) else {
        return Ok(());
    };
    let remover = Process::of(std::process::id()).ok();
    let record = match Record::read(&name) {
        Some(old) if !creates => Record { remover, ..old },
        None if !creates => return Ok(()),
        old => {
            let id = line.id().unwrap_or_default().to_string_lossy();
            ensure!(
                !old.is_some_and(|old| old.runtime != runtime.path && old.has_container()),
                "the container {id:?} exists; delete it, or choose another id"
            );
            Record {
                version: VERSION,
                runtime: std::path::absolute(&runtime.path)?,
                root: line.global("root").map(PathBuf::from),
                id: id.into_owned(),
                bundle: std::path::absolute(line.bundle()).unwrap_or_default(),
                remover: remover.filter(|_| line.command() != Some("create")),
            }
        }
    };
    let _ = record.write(&name);
    Ok(())
}

/// Removes the records of containers that are gone. The wrapper becomes the runtime, so it cannot do that after a
/// `delete`.
fn sweep() {
    let may_be_gone = |record: &Record| {
        !record.bundle.exists() || record.remover.is_some_and(|remover| !remover.is_running())
    };
    for name in files::names_in(&directory()).unwrap_or_default() {
        let read = || Record::read(&name).filter(may_be_gone);
        if read().is_some()
            && let Ok(_lock) = lock(&name)
            && let Some(mut record) = read()
        {
            record.remover = None;
            let _ = match record.bundle.exists() && record.has_container() {
                true => record.write(&name),
                false => files::remove(&directory().join(&name)),
            };
        }
    }
}

fn name_of(line: &CommandLine) -> Option<String> {
    Some(Shadow::of(line.id()?, line.global("root")).name)
}

fn lock(name: &str) -> anyhow::Result<Lock> {
    Lock::take(&format!("creator-{name}"))
}

fn directory() -> PathBuf {
    Path::new(RUN_DIRECTORY).join("creators")
}
