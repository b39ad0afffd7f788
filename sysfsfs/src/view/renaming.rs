//! Shows the granted devices under their stable names, in the paths, link texts, listings and values of the view (the
//! filtered sysfs).
//!
//! A path is translated to the host's first, and the rules that hide files apply to the result. So no name leads to a
//! device that was not granted, even if the host has one of that name.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};

use rustix::io::{Errno, Result};

use super::View;
use super::rules::{VisibilityRule, rules_on};
use crate::Device;
use crate::device::owner_name;
use crate::names::{file_name, is_rdma_class, parent};
use crate::tree::FileKind;

/// A file whose value has a device's name in it.
#[derive(Clone, Copy)]
pub(super) enum NamingFile {
    /// `ibdev` of a `uverbsN` or the like, which holds only the name.
    Ibdev,
    /// A device's `uevent`, which has the line `NAME=…`.
    Uevent,
}

impl View {
    /// Returns the host's path for one of the view's. Fails with ENOENT if it names a device that the view does not
    /// have now.
    pub(super) fn host_path<'a>(&self, path: &'a Path) -> Result<Cow<'a, Path>> {
        if self.renamed.is_empty() {
            return Ok(path.into());
        }
        let host_name = |directory: &Path| {
            let name = Some(directory.file_name()?.to_str()?);
            let device = self.renamed.iter().find(|it| it.stable_name() == name)?;
            Some(device.directory()?.file_name()?.to_owned())
        };
        replace_device_names(path, host_name).ok_or(Errno::NOENT)
    }

    /// Returns the view's text for a link whose `text` on the host leads to `target`.
    pub(super) fn shown_link_text(&self, text: PathBuf, target: &Path) -> Option<PathBuf> {
        if self.renamed.is_empty() {
            return Some(text);
        }
        let stable_name =
            |directory: &Path| Some(self.granted_at(directory)?.sandbox_name().into());
        let Cow::Owned(target) = replace_device_names(target, stable_name)? else {
            return Some(text);
        };
        // The text climbs, and then has the last few components of the target.
        let (names, climb): (Vec<_>, Vec<_>) =
            (text.components()).partition(|part| matches!(part, Component::Normal(_)));
        let above = target.iter().count().checked_sub(names.len())?;
        let names = target.components().skip(above);
        Some(climb.into_iter().chain(names).collect())
    }

    /// Returns the view's name for a visible entry, given its path on the host and the rule that guards it.
    pub(super) fn shown_name(
        &self,
        path: &Path,
        rule: Option<&VisibilityRule>,
        host_name: OsString,
    ) -> Option<OsString> {
        match rule {
            Some(VisibilityRule::RdmaDevice) if !self.renamed.is_empty() => {
                Some(self.granted_at(path)?.sandbox_name().into())
            }
            _ => Some(host_name),
        }
    }

    /// Puts the listing of an RDMA class in the order of the stable names. Without netlink, libibverbs lists its devices
    /// in the order of `infiniband_verbs`, and many programs take the first.
    pub(super) fn sort_members(&self, directory: &Path, entries: &mut [(OsString, FileKind, u64)]) {
        if self.renamed.is_empty() || !is_rdma_class(file_name(directory)) {
            return;
        }
        let owner = |name: &OsStr| match file_name(directory) {
            "infiniband" => self.renamed.iter().find(|it| name == it.sandbox_name()),
            _ => self.granted_by_host_name(&owner_name(
                &self.tree,
                &self.tree.resolve(directory.join(name))?.0,
            )?),
        };
        entries.sort_by_cached_key(|(name, ..)| {
            let owner = owner(name)?;
            self.renamed.iter().position(|device| device == owner)
        });
    }

    /// Tells whether the value of the host's file at `path`, which has these `rules`, must be rewritten.
    pub(super) fn naming_file(
        &self,
        path: &Path,
        rules: &[(VisibilityRule, &Path)],
    ) -> Option<NamingFile> {
        let (rule, guarded) = rules.last().filter(|_| !self.renamed.is_empty())?;
        let file = match (rule, file_name(path)) {
            (VisibilityRule::RdmaNode, "ibdev") => NamingFile::Ibdev,
            (VisibilityRule::RdmaDevice, "uevent") => NamingFile::Uevent,
            _ => return None,
        };
        (*guarded == parent(path)).then_some(file)
    }

    /// Returns the view's value for the `file` at `path` on the host, or `None` if its device has just gone.
    pub(super) fn shown_value(
        &self,
        file: NamingFile,
        path: &Path,
        value: &[u8],
    ) -> Option<String> {
        let value = String::from_utf8_lossy(value);
        let (device, key) = match file {
            NamingFile::Ibdev => (self.granted_by_host_name(value.trim())?, ""),
            NamingFile::Uevent => (self.granted_at(parent(path))?, "NAME="),
        };
        let shown = |line: &str| match line.starts_with(key) {
            true => format!("{key}{}\n", device.sandbox_name()),
            false => format!("{line}\n"),
        };
        Some(value.lines().map(shown).collect())
    }

    fn granted_by_host_name(&self, name: &str) -> Option<&Device> {
        self.granted_at(&Path::new("class/infiniband").join(name))
    }
}

/// Replaces each component of `path` that is a device's name with what `rename` returns for the path up to there. The
/// result is borrowed if there is no such component, and `None` if `rename` returns that.
fn replace_device_names(
    path: &Path,
    rename: impl Fn(&Path) -> Option<OsString>,
) -> Option<Cow<'_, Path>> {
    let mut result = Cow::Borrowed(path);
    for (rule, directory) in rules_on(path) {
        if rule == VisibilityRule::RdmaDevice {
            let name = rename(directory)?;
            let mut names: Vec<_> = result.iter().collect();
            names[directory.iter().count() - 1] = &name;
            result = Cow::Owned(names.into_iter().collect());
        }
    }
    Some(result)
}
