//! Records which runtime created each container, with or without RDMA devices, in `/run/rdmaproxy/creators`.
//!
//! When the command line of the wrapper, `rdmaproxy runtime`, names no real runtime, `runtime.toml` does. That file may
//! name another runtime later, or have a mistake in it. Neither must keep an engine from stopping a running container,
//! so later commands go to the recorded runtime.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use common::RUN_DIRECTORY;
use common::files::{self, Lock};
use grants::holders::Process;
use serde::{Deserialize, Serialize};

use crate::command_line::CommandLine;
use crate::runtime::Runtime;
use crate::shadow::Shadow;

/// The version of the stored format.
const VERSION: u32 = 1;

/// The stored record of one container. Its file is named by [`Shadow::of`], from the container's id and the runtime's
/// `--root`.
#[derive(Serialize, Deserialize)]
struct RuntimeRecord {
    version: u32,
    /// The absolute path of the runtime that created the container.
    runtime: PathBuf,
    /// The runtime's `--root`.
    root: Option<PathBuf>,
    /// The container's id.
    id: String,
    /// The user's bundle. Once that is gone, the container is taken to be gone too.
    bundle: PathBuf,
    /// A runtime process that may delete the container before it exits: that of a `run`, a `restore` or a `delete`.
    remover: Option<Process>,
}

impl RuntimeRecord {
    /// Reads the record called `name`. An unreadable one counts as missing, since users other than root may run the
    /// wrapper too.
    fn read(name: &str) -> Option<RuntimeRecord> {
        files::read_record(&directory().join(name), VERSION).ok()?
    }

    fn write(&self, name: &str) -> anyhow::Result<()> {
        files::replace(&directory().join(name), &serde_json::to_vec(self)?, 0o600)
    }

    /// Asks the recorded runtime whether the container still exists.
    fn has_container(&self) -> bool {
        let globals = match &self.root {
            Some(root) => vec!["--root".into(), root.into()],
            None => Vec::new(),
        };
        let path = self.runtime.clone();
        Runtime { path }.has_container(&globals, self.id.as_ref())
    }
}

/// Returns the runtime that created the container which `line` is about, if that is recorded and still installed.
/// Returns `None` for a command that creates a container.
pub fn look_up(line: &CommandLine) -> Option<PathBuf> {
    let record = RuntimeRecord::read(&name_of(line)?).filter(|_| !line.creates_a_container())?;
    Some(record.runtime).filter(|path| path.is_file())
}

/// Updates the container's record before this process executes `runtime` to create or delete it. Fails if another
/// runtime has a container with the same id. A record that cannot be locked or written is no error, since users other
/// than root may run the wrapper too.
pub fn update(line: &CommandLine, runtime: &Runtime) -> anyhow::Result<()> {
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
    let record = match RuntimeRecord::read(&name) {
        Some(old) if !creates => RuntimeRecord { remover, ..old },
        None if !creates => return Ok(()),
        old => {
            let id = line.id().unwrap_or_default().to_string_lossy();
            ensure!(
                !old.is_some_and(|old| old.runtime != runtime.path && old.has_container()),
                "the container {id:?} exists; delete it, or choose another id"
            );
            RuntimeRecord {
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

/// Removes the records of containers that are gone. This is done at the next `create`, because the wrapper executes
/// the runtime and so cannot clean up after a `delete`.
fn sweep() {
    let may_be_gone = |record: &RuntimeRecord| {
        !record.bundle.exists() || record.remover.is_some_and(|remover| !remover.is_running())
    };
    for name in files::names_in(&directory()).unwrap_or_default() {
        let read = || RuntimeRecord::read(&name).filter(may_be_gone);
        // Read the record again under the lock, since a new container may have taken the name meanwhile.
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

/// Returns the name of the record for the container that `line` is about.
fn name_of(line: &CommandLine) -> Option<String> {
    Some(Shadow::of(line.id()?, line.global("root")).name)
}

fn lock(name: &str) -> anyhow::Result<Lock> {
    Lock::take(&format!("creator-{name}"))
}

fn directory() -> PathBuf {
    Path::new(RUN_DIRECTORY).join("creators")
}
