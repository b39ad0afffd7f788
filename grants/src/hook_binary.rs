//! Installs the copy of this program that the hook in a grant's CDI (Container Device Interface) spec runs. That hook
//! checks each container that asks for the grant, a named set of RDMA devices.
//!
//! The hook cannot run the original, which may be inside a pod's image, or be replaced by an upgrade.
//! `/run/rdmaproxy/hooks` has one copy for each build, and for each grant a hard link to a copy. A copy is removed
//! with its last link.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use common::RUN_DIRECTORY;
use common::files::{self, Lock, make_directories};
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::mount::{MountFlags, mount};

const THIS_PROGRAM: &str = "/proc/self/exe";
const HOST_ROOT: &str = "/proc/1/root";
/// The start of a copy's file name, which tells it from the links: no grant with a CDI spec has an `@` in its name.
const COPY_PREFIX: &str = "@";

/// Returns the path of a grant's link, which its hook runs.
pub fn path(grant: &str) -> PathBuf {
    directory().join(grant)
}

/// Makes a grant's link, and first the copy if there is none of this build. If the directory is `noexec`, as `/run`
/// often is, a tmpfs is mounted on it.
pub fn install(grant: &str) -> anyhow::Result<()> {
    let _lock = Lock::take("hooks")?;
    let directory = directory();
    make_directories(&directory)?;
    let flags = statvfs(&directory)?.f_flag;
    if flags.contains(StatVfsMountFlags::NOEXEC) {
        let flags = MountFlags::NOSUID | MountFlags::NODEV;
        mount("tmpfs", &directory, "tmpfs", flags, c"mode=755")
            .with_context(|| format!("cannot mount on {}", directory.display()))?;
    }
    let original = fs::metadata(THIS_PROGRAM)?;
    let (inode, time, size) = (original.ino(), original.ctime(), original.len());
    let copy = directory.join(format!("{COPY_PREFIX}{inode:x}-{time:x}-{size:x}"));
    if !copy.exists() {
        files::replace(&copy, &fs::read(THIS_PROGRAM)?, 0o755)?;
        check_on_host(&copy).inspect_err(|_| drop(files::remove(&copy)))?;
    }
    let link = path(grant);
    files::remove(&link)?;
    fs::hard_link(&copy, &link).with_context(|| format!("cannot create {}", link.display()))
}

/// Removes a grant's link, and every copy that no link refers to.
pub fn uninstall(grant: &str) -> anyhow::Result<()> {
    let _lock = Lock::take("hooks")?;
    files::remove(&path(grant))?;
    for name in files::names_in(&directory())? {
        let path = directory().join(&name);
        if name.starts_with(COPY_PREFIX) && fs::metadata(&path)?.nlink() == 1 {
            files::remove(&path)?;
        }
    }
    Ok(())
}

fn directory() -> PathBuf {
    Path::new(RUN_DIRECTORY).join("hooks")
}

/// Checks, when this process is in a pod, that `copy` runs in the host's root directory. This reports a problem
/// once and early, and not as each container starts.
fn check_on_host(copy: &Path) -> anyhow::Result<()> {
    let identity = |path| fs::metadata(path).ok().map(|root| (root.dev(), root.ino()));
    if identity(HOST_ROOT).is_none_or(|host| Some(host) == identity("/")) {
        return Ok(());
    }
    let on_host = || {
        let entered = unshare(CloneFlags::CLONE_FS).and_then(|()| nix::unistd::chroot(HOST_ROOT));
        // Without the right to enter the host's root, skip the check. A problem then shows when a container starts.
        entered.is_err()
            || Command::new(copy)
                .arg("--version")
                .output()
                .is_ok_and(|output| output.status.success())
    };
    ensure!(
        common::namespace::on_a_thread(on_host)?,
        "the host cannot run the hook {}; share {RUN_DIRECTORY} with the host in both directions, \
         and use a static build of rdmaproxy",
        copy.display()
    );
    Ok(())
}
