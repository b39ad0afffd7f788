//! Shadow bundles. A shadow bundle is the directory under `/run/rdmaproxy/bundles` that the real runtime is given
//! in place of the user's bundle. It holds the rewritten spec, and the record that our hooks read.
//!
//! The user's bundle is never written, so it may be read-only, run again, or run twice at once.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use common::RUN_DIRECTORY;
use common::files::{self, make_directories};
use common::namespace::on_a_thread;
use grants::holders::Process;
use nix::sched::{CloneFlags, unshare};
use ocispec::config::{self, Config};
use ocispec::host::HostRoot;
use rustix::fs::{Access, access};
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::names::unique_name;
use crate::record::ContainerRecord;

const RECORD_FILE: &str = "rdmaproxy.json";
/// How the names of the files from [`Shadow::write_input`] start. The rest identifies the process that reads one.
const INPUT_PREFIX: &str = "input-";

/// The name and place of one container's shadow bundle, which need not exist.
pub struct Shadow {
    /// The bundle's name. It also names the container's log and its grant (its devices, as one worker process serves
    /// them), unless the container shares its pod's grant.
    pub name: String,
    /// The bundle's directory.
    pub(crate) directory: PathBuf,
}

impl Shadow {
    /// Returns the shadow bundle of the container `id`. `root` is the runtime's `--root`, within which ids are
    /// unique.
    pub fn of(id: &OsStr, root: Option<&OsStr>) -> Shadow {
        let parts = [id, root.unwrap_or_default()].map(OsStr::as_bytes);
        Shadow::at(unique_name(&id.to_string_lossy(), &parts))
    }

    /// Returns the shadow bundle with this name, as a hook is given it. Fails if [`Self::of`] makes no such names.
    pub(crate) fn named(name: &str) -> anyhow::Result<Shadow> {
        ensure!(
            name.contains('@') && !name.contains('/'),
            "{name:?} is no container's name"
        );
        Ok(Shadow::at(name.to_owned()))
    }

    fn at(name: String) -> Shadow {
        Shadow {
            directory: bundles_directory().join(&name),
            name,
        }
    }

    /// The path of the rewritten spec.
    pub(crate) fn config(&self) -> PathBuf {
        self.directory.join(config::FILE_NAME)
    }

    /// The path of the file that is mounted on the container's `/etc/ld.so.preload`.
    pub(crate) fn preload_list(&self) -> PathBuf {
        self.directory.join("ld.so.preload")
    }

    /// The path on which [`Self::make_network`] mounts its namespace.
    pub(crate) fn network(&self) -> PathBuf {
        self.directory.join("netns")
    }

    /// Makes a network namespace for the container. A bind mount keeps it alive until the bundle is removed.
    pub(crate) fn make_network(&self) -> anyhow::Result<()> {
        let path = self.network();
        files::replace(&path, b"", 0o400)?;
        let made = on_a_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            anyhow::Ok(mount_bind("/proc/thread-self/ns/net", &path)?)
        })?;
        made.context("cannot make the container's network namespace")
    }

    /// Reads the container's record, if it has one.
    pub(crate) fn record(&self) -> anyhow::Result<Option<ContainerRecord>> {
        self.record_on(&HostRoot::at(None))
    }

    /// Reads the container's record, and fails if it has none.
    pub(crate) fn required_record(&self) -> anyhow::Result<ContainerRecord> {
        self.record()?
            .context("the wrapper has no record of this container")
    }

    /// Reads the container's record below the root of `host`, which for a preview may be a copy of another machine.
    pub(crate) fn record_on(&self, host: &HostRoot) -> anyhow::Result<Option<ContainerRecord>> {
        let path = host.path(self.directory.join(RECORD_FILE));
        files::read_record(&path, ContainerRecord::VERSION)
    }

    /// Stores the container's record, replacing any earlier one.
    pub(crate) fn write_record(&self, record: &ContainerRecord) -> anyhow::Result<()> {
        let path = self.directory.join(RECORD_FILE);
        files::replace(&path, &serde_json::to_vec(record)?, 0o600)
    }

    /// Stores the rewritten spec. Only its owner can read it, since its environment may hold secrets.
    pub(crate) fn write_config(&self, config: &Config) -> anyhow::Result<()> {
        files::replace(&self.config(), &serde_json::to_vec(&config.0)?, 0o600)
    }

    /// Stores a rewritten input of `exec` or `update` for the runtime that this process is about to execute, and
    /// returns its path. Also removes the inputs of runtimes that have exited.
    pub(crate) fn write_input(&self, input: &Config) -> anyhow::Result<PathBuf> {
        for name in files::names_in(&self.directory)? {
            let reader = name.strip_prefix(INPUT_PREFIX).and_then(Process::parse);
            if reader.is_some_and(|reader| !reader.is_running()) {
                files::remove(&self.directory.join(name))?;
            }
        }
        let reader = Process::of(std::process::id())?;
        let path = self.directory.join(format!("{INPUT_PREFIX}{reader}"));
        files::replace(&path, &serde_json::to_vec(&input.0)?, 0o600)?;
        Ok(path)
    }

    /// Removes the bundle, with its network namespace. A bundle that does not exist is no error.
    pub(crate) fn remove(&self) -> anyhow::Result<()> {
        let _ = unmount(self.network(), UnmountFlags::DETACH);
        match std::fs::remove_dir_all(&self.directory) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            result => result.with_context(|| format!("cannot remove {}", self.directory.display())),
        }
    }
}

/// Removes each shadow bundle whose original bundle is gone. A `create` that fails may run no hook to remove it.
pub(crate) fn sweep() -> anyhow::Result<()> {
    for (shadow, record) in all()? {
        if !record.bundle.exists() {
            shadow.remove()?;
        }
    }
    Ok(())
}

/// Whether this process may make shadow bundles. Under a rootless container engine it may not.
pub(crate) fn can_be_made() -> bool {
    let directory = bundles_directory();
    make_directories(&directory).is_ok() && access(&directory, Access::WRITE_OK).is_ok()
}

/// Lists every shadow bundle whose record can be read, with the record.
pub(crate) fn all() -> anyhow::Result<impl Iterator<Item = (Shadow, ContainerRecord)>> {
    let shadows = files::names_in(&bundles_directory())?
        .into_iter()
        .map(Shadow::at);
    Ok(shadows.filter_map(|shadow| {
        let record = shadow.record().ok()??;
        Some((shadow, record))
    }))
}

fn bundles_directory() -> PathBuf {
    Path::new(RUN_DIRECTORY).join("bundles")
}
