//! A configuration file that is read again and again, and whose last valid contents stay in force.
//!
//! The file is polled and not watched, because the kubelet updates a ConfigMap by swapping a link above it.

use std::path::{Path, PathBuf};

use anyhow::Context;

/// A file, and the configuration `T` that it last held.
pub struct ConfigFile<T> {
    /// The file's path.
    pub path: PathBuf,
    /// The last valid contents of the file.
    pub current: T,
    /// The warning that says why the last reload failed, if it did.
    pub reload_error: Option<String>,
    parse: fn(&str) -> anyhow::Result<T>,
}

impl<T: PartialEq> ConfigFile<T> {
    /// Reads the file at `path` with `parse`. An error names the file.
    pub fn read(path: &Path, parse: fn(&str) -> anyhow::Result<T>) -> anyhow::Result<Self> {
        let text = common::text::read(path)?;
        Ok(ConfigFile {
            path: path.to_owned(),
            current: parse(&text).with_context(|| path.display().to_string())?,
            reload_error: None,
            parse,
        })
    }

    /// Reads the file again. If it is invalid, the previous configuration stays, with a warning.
    pub fn reload(&mut self) {
        match ConfigFile::read(&self.path, self.parse) {
            Ok(new) => {
                if new.current != self.current {
                    tracing::info!("{} has been reloaded", self.path.display());
                }
                *self = new;
            }
            Err(error) => {
                self.reload_error = Some(format!("keeping the previous configuration: {error:#}"));
            }
        }
    }
}
