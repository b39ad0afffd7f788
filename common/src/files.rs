//! Locks, atomic writes and versioned JSON records, for files that many short-lived processes share. Most are under
//! `/run/rdmaproxy`.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::RUN_DIRECTORY;

/// A named, exclusive lock between processes: an `flock` on `/run/rdmaproxy/locks/NAME`. It is released when it is
/// dropped or the process ends.
pub struct Lock {
    path: PathBuf,
    _file: File,
}

impl Lock {
    /// Takes the lock `name`, waiting for as long as it is held elsewhere.
    pub fn take(name: &str) -> anyhow::Result<Lock> {
        Lock::take_with(name, File::lock)
    }

    /// Takes the lock `name`, or fails if it is still held elsewhere after `timeout`.
    pub fn take_within(name: &str, timeout: Duration) -> anyhow::Result<Lock> {
        let deadline = Instant::now() + timeout;
        Lock::take_with(name, |file| {
            loop {
                match file.try_lock() {
                    Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                        std::thread::sleep(Duration::from_millis(20));
                    }
                    outcome => return Ok(outcome?),
                }
            }
        })
    }

    /// Opens the lock file and calls `lock` on it, until the file that is locked is still the one at its path.
    fn take_with(name: &str, lock: impl Fn(&File) -> io::Result<()>) -> anyhow::Result<Lock> {
        let directory = Path::new(RUN_DIRECTORY).join("locks");
        make_directories(&directory)?;
        let path = directory.join(name);
        let attempt = || -> io::Result<Option<File>> {
            let file = private_file(&path)?;
            lock(&file)?;
            // Releasing a lock unlinks its file. A lock on an unlinked file excludes nobody, so try again.
            Ok((file.metadata()?.nlink() > 0).then_some(file))
        };
        loop {
            let taken = attempt().with_context(|| format!("cannot lock {}", path.display()))?;
            if let Some(_file) = taken {
                return Ok(Lock { path, _file });
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Opens a file for appending. If it is new, only its owner can read it.
pub fn private_file(path: &Path) -> io::Result<File> {
    File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)
}

/// Writes a file atomically, with the permissions `mode`, and creates its directory if necessary. A reader sees the
/// old contents or the new, never a part.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> anyhow::Result<()> {
    let directory = path.parent().unwrap_or(Path::new("/"));
    make_directories(directory)?;
    let write = || -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(contents)?;
        file.as_file()
            .set_permissions(Permissions::from_mode(mode))?;
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Removes a file. A file that does not exist is no error.
pub fn remove(path: &Path) -> anyhow::Result<()> {
    if_present(fs::remove_file(path))
        .map(drop)
        .with_context(|| format!("cannot remove {}", path.display()))
}

/// Reads a JSON record, or returns `None` if the file does not exist. Fails if its `version` field is above
/// `newest`.
pub fn read_record<T: DeserializeOwned>(path: &Path, newest: u32) -> anyhow::Result<Option<T>> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }

    let read = || {
        let Some(text) = if_present(fs::read(path))? else {
            return Ok(None);
        };
        let Versioned { version } = serde_json::from_slice(&text)?;
        ensure!(
            version <= newest,
            "a newer rdmaproxy wrote it (format {version}); use that one"
        );
        Ok(Some(serde_json::from_slice(&text)?))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Lists the names in a directory, in no particular order. A missing directory counts as empty, and names that are
/// not UTF-8 are left out.
pub fn names_in(directory: &Path) -> anyhow::Result<Vec<String>> {
    let entries = if_present(fs::read_dir(directory))
        .with_context(|| format!("cannot list {}", directory.display()))?;
    let entries = entries.into_iter().flatten().flatten();
    Ok(entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect())
}

/// Turns a "not found" error into `None`.
fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Creates a directory and its missing parents with mode 0755 whatever the umask, so that a sandbox's user can pass
/// through them.
pub fn make_directories(path: &Path) -> anyhow::Result<()> {
    if path.is_dir() || path.as_os_str().is_empty() {
        return Ok(());
    }
    path.parent().map_or(Ok(()), make_directories)?;
    match fs::create_dir(path) {
        Ok(()) => fs::set_permissions(path, fs::Permissions::from_mode(0o755)),
        Err(_) if path.is_dir() => Ok(()),
        failure => failure,
    }
    .with_context(|| format!("cannot create {}", path.display()))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn a_newer_record_is_refused_and_a_missing_one_is_none() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("new/record.json");
        assert!(read_record::<Value>(&path, 1).unwrap().is_none());
        replace(&path, br#"{"version": 2}"#, 0o600).unwrap();
        assert!(read_record::<Value>(&path, 2).unwrap().is_some());
        let error = read_record::<Value>(&path, 1).unwrap_err();
        assert!(format!("{error:#}").contains("a newer rdmaproxy wrote it"));
    }
}
