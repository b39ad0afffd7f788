//! The copy of this program that a grant's CDI hook runs. The original may be inside a pod's image, or be
//! replaced by an upgrade. Each grant has a hard link, so one copy serves all and goes with the last.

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
/// No grant's name starts like this.
const COPY_PREFIX: &str = "@";

/// The program that a grant's hook runs, once it is installed.
pub fn path(grant: &str) -> PathBuf {
    directory().join(grant)
}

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

/// From inside a pod, finds out now that the host cannot run the hook, and not as each container starts.
fn check_on_host(copy: &Path) -> anyhow::Result<()> {
    let identity = |path| fs::metadata(path).ok().map(|root| (root.dev(), root.ino()));
    if identity(HOST_ROOT).is_none_or(|host| Some(host) == identity("/")) {
        return Ok(());
    }
    let on_host = || {
        let entered = unshare(CloneFlags::CLONE_FS).and_then(|()| nix::unistd::chroot(HOST_ROOT));
        // Without the right to look, the first container will tell.
        entered.is_err()
            || Command::new(copy)
                .arg("--version")
                .output()
                .is_ok_and(|output| output.status.success())
    };
    ensure!(
        std::thread::scope(|scope| scope.spawn(on_host).join()).unwrap_or(false),
        "the host cannot run the hook {}; share {RUN_DIRECTORY} with the host in both directions, \
         and use a static build of rdmaproxy",
        copy.display()
    );
    Ok(())
}
