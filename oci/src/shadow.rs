//! The bundle that the real runtime is given: the rewritten spec, and what our hooks need to know.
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
use serde::{Deserialize, Serialize};

use crate::limits::Limits;
use crate::plan::Mode;
use crate::runsc::{Sandbox, addresses};

const RECORD: &str = "rdmaproxy.json";
const INPUT_PREFIX: &str = "input-";

pub struct Shadow {
    /// Also the name of the container's grant, unless that is its pod's.
    pub name: String,
    pub directory: PathBuf,
}

/// A later version of rdmaproxy may run this container's hooks.
#[derive(Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub bundle: PathBuf,
    pub mode: Mode,
    pub devices: Vec<String>,
    /// The grant that the container is to hold, if it must outlast the runtime's `create`.
    pub holds: Option<String>,
    /// Those that the runtime will not apply.
    pub limits: Limits,
    pub netdevs: Vec<String>,
    /// The process that will give them back.
    pub lender: Option<Process>,
    /// Under runsc, the sandbox that the container is in.
    pub sandbox: Option<Sandbox>,
    /// Global flags for every command of the runtime's on this container.
    #[serde(default)]
    pub flags: Vec<String>,
    /// Set if runsc takes the addresses off the links when it starts this container.
    pub addresses: Option<addresses::Stage>,
}

impl Record {
    pub const VERSION: u32 = 1;
}

impl Shadow {
    /// A container's id is unique only within the runtime's `--root`.
    pub fn of(id: &OsStr, root: Option<&OsStr>) -> Shadow {
        let parts = [id, root.unwrap_or_default()].map(OsStr::as_bytes);
        Shadow::at(unique_name(&id.to_string_lossy(), &parts))
    }

    pub fn named(name: &str) -> anyhow::Result<Shadow> {
        ensure!(
            name.contains('@') && !name.contains('/'),
            "{name:?} is no container's name"
        );
        Ok(Shadow::at(name.to_owned()))
    }

    fn at(name: String) -> Shadow {
        Shadow {
            directory: all_shadows().join(&name),
            name,
        }
    }

    pub fn config(&self) -> PathBuf {
        self.directory.join(config::FILE_NAME)
    }

    pub fn preload_list(&self) -> PathBuf {
        self.directory.join("ld.so.preload")
    }

    /// Where [`Self::make_network`] keeps its namespace.
    pub fn network(&self) -> PathBuf {
        self.directory.join("netns")
    }

    /// Makes a network namespace for the container, which lasts as long as this bundle.
    pub fn make_network(&self) -> anyhow::Result<()> {
        let path = self.network();
        files::replace(&path, b"", 0o400)?;
        let made = on_a_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            anyhow::Ok(mount_bind("/proc/thread-self/ns/net", &path)?)
        })?;
        made.context("cannot make the container's network namespace")
    }

    pub fn record(&self) -> anyhow::Result<Option<Record>> {
        files::read_record(&self.directory.join(RECORD), Record::VERSION)
    }

    /// The record on a host that may be a copy of another's files.
    pub fn record_on(&self, host: &HostRoot) -> anyhow::Result<Option<Record>> {
        files::read_record(&host.path(self.directory.join(RECORD)), Record::VERSION)
    }

    pub fn write_record(&self, record: &Record) -> anyhow::Result<()> {
        files::replace(
            &self.directory.join(RECORD),
            &serde_json::to_vec(record)?,
            0o600,
        )
    }

    /// The spec's environment may hold secrets.
    pub fn write_config(&self, config: &Config) -> anyhow::Result<()> {
        files::replace(&self.config(), &serde_json::to_vec(&config.0)?, 0o600)
    }

    /// Stores a file for the runtime that this process is about to become, and removes those of earlier ones.
    pub fn write_input(&self, input: &Config) -> anyhow::Result<PathBuf> {
        for name in files::names_in(&self.directory)? {
            let reader = name.strip_prefix(INPUT_PREFIX).and_then(Process::parse);
            if reader.is_some_and(|reader| !reader.is_running()) {
                files::remove(&self.directory.join(name))?;
            }
        }
        let path = self.directory.join(format!(
            "{INPUT_PREFIX}{}",
            Process::of(std::process::id())?
        ));
        files::replace(&path, &serde_json::to_vec(&input.0)?, 0o600)?;
        Ok(path)
    }

    pub fn remove(&self) -> anyhow::Result<()> {
        let _ = unmount(self.network(), UnmountFlags::DETACH);
        match std::fs::remove_dir_all(&self.directory) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            result => result.with_context(|| format!("cannot remove {}", self.directory.display())),
        }
    }
}

/// Removes those whose own bundle is gone. A create that fails may run no hook.
pub fn sweep() -> anyhow::Result<()> {
    for (shadow, record) in all()? {
        if !record.bundle.exists() {
            shadow.remove()?;
        }
    }
    Ok(())
}

/// Whether this process may make shadow bundles.
pub fn can_be_made() -> bool {
    let directory = all_shadows();
    make_directories(&directory).is_ok() && access(&directory, Access::WRITE_OK).is_ok()
}

/// Every shadow bundle whose record can be read.
pub fn all() -> anyhow::Result<impl Iterator<Item = (Shadow, Record)>> {
    let shadows = files::names_in(&all_shadows())?.into_iter().map(Shadow::at);
    Ok(shadows.filter_map(|shadow| {
        let record = shadow.record().ok()??;
        Some((shadow, record))
    }))
}

/// `LABEL@HASH`, fit to be a file's name.
pub fn unique_name(label: &str, parts: &[&[u8]]) -> String {
    const LABEL_LEN: usize = 32;
    let plain = |c: char| {
        if c.is_ascii_alphanumeric() || c == '-' {
            c
        } else {
            '_'
        }
    };
    let label: String = label.chars().take(LABEL_LEN).map(plain).collect();
    format!("{label}@{:016x}", hash(parts))
}

/// FNV-1a, which unlike the standard library's hash is the same in every version.
pub fn hash(parts: &[&[u8]]) -> u64 {
    let bytes = parts.iter().flat_map(|part| part.iter().chain(&[0]));
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01b3)
    })
}

fn all_shadows() -> PathBuf {
    Path::new(RUN_DIRECTORY).join("bundles")
}
