//! Adds the preload to what an image or a process already preloads. Ours comes last: it calls the kernel's
//! `fstat`, not the next library's.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use common::RUN_DIRECTORY;
use common::namespace;
use grants::served::DEVICES_VARIABLE;
use grants::{PRELOAD, PRELOAD_LIST};
use ocispec::config::{self, Config};
use rustix::fs::{
    FileType, Mode, OFlags, ResolveFlags, StatVfsMountFlags, fstat, open, openat2, statvfs,
};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_bind, mount_remount};
use serde_json::Value;

const MAX_LIST_LEN: u64 = 64 << 10;

/// Sets our variables in a process's `env`. musl reads no `ld.so.preload`, so it needs `LD_PRELOAD`.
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
        let all: Vec<_> = others.chain([PRELOAD]).collect();
        env.push(format!("LD_PRELOAD={}", all.join(":")).into());
    }
    env.push(format!("{DEVICES_VARIABLE}={}", devices.join(",")).into());
}

/// What the container's `/etc/ld.so.preload` must hold. None if there is no such file and none can be made.
pub fn merged_list(config: &Config, bundle: &Path) -> anyhow::Result<Option<Vec<u8>>> {
    let mounts = config.mounts()?;
    let from_mount = mounts.iter().rev().find_map(|mount| {
        let below = Path::new(PRELOAD_LIST)
            .strip_prefix(config::destination(mount))
            .ok()?;
        let source = bundle.join(config::bind_source(mount)?);
        let is_read_only = mount
            .options()
            .iter()
            .flatten()
            .any(|option| option == "ro");
        // A grant's own list is what we are replacing.
        (!source.starts_with(RUN_DIRECTORY)).then_some((source, below, is_read_only))
    });
    let (top, below, is_read_only) = match from_mount {
        Some(found) => found,
        None => (config.root(bundle)?, Path::new(PRELOAD_LIST), false),
    };
    let own = read_list(&top, below)
        .with_context(|| format!("cannot read the container's {PRELOAD_LIST}"))?;
    let is_read_only = is_read_only
        || statvfs(&top).is_ok_and(|top| top.f_flag.contains(StatVfsMountFlags::RDONLY));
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

/// From a `createRuntime` hook, covers a standing grant's list with one that keeps the image's entries.
pub fn keep_image_entries(config: &Config, bundle: &Path, pid: u32) -> anyhow::Result<()> {
    let is_more_than_ours = |list: &Vec<u8>| list.trim_ascii() != PRELOAD.as_bytes();
    let Some(list) = merged_list(config, bundle)?.filter(is_more_than_ours) else {
        return Ok(());
    };
    let mut file = tempfile::NamedTempFile::new_in(RUN_DIRECTORY)?;
    file.write_all(&list)?;
    file.as_file()
        .set_permissions(PermissionsExt::from_mode(0o444))?;
    let root = config.root(bundle)?;
    let cover = || {
        // The container has its mounts by now, and has not yet left the host's root.
        let target = || open_in(&root, Path::new(PRELOAD_LIST));
        mount_bind(file.path(), path_of(&target()?))?;
        let flags =
            MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        Ok(mount_remount(
            path_of(&target()?),
            MountFlags::BIND | flags,
            "",
        )?)
    };
    namespace::enter(Path::new(&format!("/proc/{pid}/ns/mnt")), cover)
        .with_context(|| format!("cannot keep the image's own {PRELOAD_LIST}"))
}

/// The image is the tenant's: its links stay inside it, and nothing but a small regular file is opened.
fn read_list(top: &Path, below: &Path) -> anyhow::Result<Option<Vec<u8>>> {
    let place = match open_in(top, below) {
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
        place => place?,
    };
    let is_regular = FileType::from_raw_mode(fstat(&place)?.st_mode) == FileType::RegularFile;
    ensure!(is_regular, "it is not a regular file");
    let mut list = Vec::new();
    File::open(path_of(&place))?
        .take(MAX_LIST_LEN + 1)
        .read_to_end(&mut list)?;
    ensure!(
        list.len() as u64 <= MAX_LIST_LEN,
        "it is larger than 64 KiB"
    );
    Ok(Some(list))
}

/// Opens a path below `top` as a place, with `top` as the root of its links.
pub fn open_in(top: &Path, below: &Path) -> Result<OwnedFd, Errno> {
    const ATTEMPTS: usize = 64;
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let top = open(top, flags, Mode::empty())?;
    if below.as_os_str().is_empty() {
        return Ok(top);
    }
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    // The kernel gives up on a `..` if anything on the host is mounted or renamed meanwhile.
    std::iter::repeat_with(|| openat2(&top, below, flags, Mode::empty(), resolve))
        .take(ATTEMPTS)
        .find(|opened| !matches!(opened, Err(Errno::AGAIN)))
        .unwrap_or(Err(Errno::AGAIN))
}

fn path_of(place: &OwnedFd) -> PathBuf {
    format!("/proc/thread-self/fd/{}", place.as_raw_fd()).into()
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
