//! Makes a container's programs load the preload, our library without which libibverbs cannot use the proxy's device
//! nodes, through `/etc/ld.so.preload` and `LD_PRELOAD`.
//!
//! Whatever the image or the process already preloads is kept. Our library comes last, because its `fstat` goes
//! straight to the kernel, and so would bypass the `fstat` of any library after it.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, ensure};
use common::RUN_DIRECTORY;
use common::namespace::{self, NamespaceType};
use grants::served::DEVICES_VARIABLE;
use grants::{PRELOAD, PRELOAD_LIST};
use itertools::Itertools;
use ocispec::config::{self, Config};
use rustix::fs::{FileType, StatVfsMountFlags, fstat, statvfs};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_bind, mount_remount};
use serde_json::Value;
use worker::Mounts;

use crate::rootfs::{open_in, proc_path};

/// The largest `ld.so.preload`, in bytes, that is read from an image.
const MAX_LIST_LEN: u64 = 64 << 10;

/// Edits a process's `env`: sets the variable that names its `devices` and, if `preloads`, appends our library to
/// `LD_PRELOAD`. That is for musl, which reads no `ld.so.preload`.
pub fn set_variables(env: &mut Vec<Value>, devices: &[String], preloads: bool) {
    let mut take = |name: &str| {
        let prefix = format!("{name}=");
        let value_of = |entry: &Value| Some(entry.as_str()?.strip_prefix(&prefix)?.to_owned());
        let last = env.iter().rev().find_map(value_of);
        env.retain(|entry| value_of(entry).is_none());
        last
    };
    take(DEVICES_VARIABLE);
    if preloads {
        let own = take("LD_PRELOAD").unwrap_or_default();
        let others = own
            .split([':', ' '])
            .filter(|library| !["", PRELOAD].contains(library));
        env.push(format!("LD_PRELOAD={}", others.chain([PRELOAD]).join(":")).into());
    }
    env.push(format!("{DEVICES_VARIABLE}={}", devices.join(",")).into());
}

/// Returns what the container's `/etc/ld.so.preload` must hold: its own entries, then ours. Returns `None` if the
/// container has no such file and the file system is read-only, so that nothing can be mounted there.
pub fn merged_list(config: &Config, bundle: &Path) -> anyhow::Result<Option<Vec<u8>>> {
    let mounts = config.mounts()?;
    // The container's own list is in the last bind mount that covers the path, or else in the image.
    let from_mount = mounts.iter().rev().find_map(|mount| {
        let path = Path::new(PRELOAD_LIST)
            .strip_prefix(config::destination(mount))
            .ok()?;
        let source = bundle.join(config::bind_source(mount)?);
        let is_read_only = mount.options().iter().flatten().any(|word| word == "ro");
        // A mount from our run directory is a list that rdmaproxy made and not the container's own, so it is skipped.
        (!source.starts_with(RUN_DIRECTORY)).then_some((source, path, is_read_only))
    });
    let (root, path, is_read_only) = match from_mount {
        Some(found) => found,
        None => (config.root(bundle)?, Path::new(PRELOAD_LIST), false),
    };
    let own = read_list(&root, path)
        .with_context(|| format!("cannot read the container's {PRELOAD_LIST}"))?;
    let is_read_only = is_read_only
        || statvfs(&root).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::RDONLY));
    if own.is_none() && is_read_only {
        return Ok(None);
    }
    let mut list = own.unwrap_or_default();
    if !list.is_empty() && !list.ends_with(b"\n") {
        list.push(b'\n');
    }
    writeln!(list, "{PRELOAD}")?;
    Ok(Some(list))
}

/// Mounts the merged list over `/etc/ld.so.preload` in the mount namespace of `pid`, if the image has entries of its
/// own. The `createRuntime` hook of a standing grant (a named set of devices that any number of containers may use)
/// calls this, since those containers share one list, which names only our library.
pub fn keep_image_entries(config: &Config, bundle: &Path, pid: u32) -> anyhow::Result<()> {
    let is_more_than_ours = |list: &Vec<u8>| list.trim_ascii() != PRELOAD.as_bytes();
    let Some(list) = merged_list(config, bundle)?.filter(is_more_than_ours) else {
        return Ok(());
    };
    let mut file = tempfile::NamedTempFile::new_in(RUN_DIRECTORY)?;
    file.write_all(&list)?;
    file.as_file()
        .set_permissions(PermissionsExt::from_mode(0o444))?;
    Mounts::label_alike(file.path());
    let root = config.root(bundle)?;
    let cover = || {
        // The container has its mounts by now, but has not yet called `pivot_root`, so host paths still resolve.
        let target = || open_in(&root, Path::new(PRELOAD_LIST));
        mount_bind(file.path(), proc_path(&target()?))?;
        let flags =
            MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        // The target is opened again, so that the descriptor is in the new mount and not under it.
        mount_remount(proc_path(&target()?), MountFlags::BIND | flags, "")?;
        Ok(())
    };
    let mounts = format!("/proc/{pid}/ns/mnt");
    namespace::enter(mounts.as_ref(), NamespaceType::Mount, cover)
        .with_context(|| format!("cannot keep the image's own {PRELOAD_LIST}"))
}

/// Reads the list at `path` within `root`, if there is one. The image is untrusted, so anything but a small regular
/// file is refused.
fn read_list(root: &Path, path: &Path) -> anyhow::Result<Option<Vec<u8>>> {
    let file = match open_in(root, path) {
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
        file => file?,
    };
    let is_regular = FileType::from_raw_mode(fstat(&file)?.st_mode) == FileType::RegularFile;
    ensure!(is_regular, "it is not a regular file");
    let mut list = Vec::new();
    File::open(proc_path(&file))?
        .take(MAX_LIST_LEN + 1)
        .read_to_end(&mut list)?;
    ensure!(
        list.len() as u64 <= MAX_LIST_LEN,
        "it is larger than 64 KiB"
    );
    Ok(Some(list))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_link_in_the_image_cannot_reach_a_file_of_the_host() {
        let bundle = tempfile::tempdir().unwrap();
        let (root, outside) = (bundle.path().join("rootfs"), bundle.path().join("outside"));
        std::fs::create_dir_all(root.join("etc")).unwrap();
        std::fs::write(&outside, "host").unwrap();
        std::fs::write(root.join("outside"), "/lib/own.so").unwrap();
        std::os::unix::fs::symlink("../../outside", root.join("etc/ld.so.preload")).unwrap();
        let config = Config(json!({"root": {"path": "rootfs"}}));
        let list = merged_list(&config, bundle.path()).unwrap().unwrap();
        assert_eq!(list, format!("/lib/own.so\n{PRELOAD}\n").as_bytes());
    }

    #[test]
    fn variables_are_set_once_and_keep_what_was_preloaded() {
        let mut env = vec![json!("LD_PRELOAD=a.so b.so"), json!("A=1")];
        for _ in 0..2 {
            set_variables(&mut env, &["x".into(), "y".into()], true);
        }
        let preloads = format!("LD_PRELOAD=a.so:b.so:{PRELOAD}");
        assert_eq!(env, ["A=1", &preloads, "RDMAPROXY_DEVICES=x,y"]);
    }
}
