//! Leaves the plugin's container for the node's namespaces.
//!
//! Workers, their mounts and the CDI hook must outlive that container. Sharing mounts from inside it would take
//! `privileged: true`, and would keep its image in use for as long as any pod runs.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, anyhow, ensure};
use nix::sched::{CloneFlags, setns};
use rustix::process::{Pid, PidfdFlags, fchdir, pidfd_open};

const PROGRAM: &str = "rdmaproxy";
const RUNTIME: &str = "rdmaproxy-runtime";

/// Installs this program in `install_directory` of the node, and runs it from there in place of this process.
/// Its working directory is the container's `directory`, which is how it goes on seeing the ConfigMap.
pub fn move_to_host(
    install_directory: &Path,
    directory: &Path,
    arguments: &[OsString],
) -> anyhow::Error {
    let prepare = || {
        let mut program = File::open("/proc/self/exe")?;
        let directory = File::open(directory)
            .with_context(|| format!("cannot open {}", directory.display()))?;
        enter_namespaces()?;
        install(&mut program, install_directory).with_context(|| {
            format!(
                "cannot install {PROGRAM} in {} of the node",
                install_directory.display()
            )
        })?;
        anyhow::Ok(fchdir(directory)?)
    };
    if let Err(error) = prepare() {
        return error;
    }
    let installed = install_directory.join(PROGRAM);
    let error = Command::new(&installed).args(arguments).exec();
    anyhow!(
        "cannot run {} on the node: {error}; it must be linked statically, and on a file system without noexec",
        installed.display()
    )
}

fn enter_namespaces() -> anyhow::Result<()> {
    const FIX: &str = "the pod needs hostPID: true, the capabilities SYS_ADMIN, SYS_CHROOT and SYS_PTRACE, \
        and no seccomp or AppArmor profile";
    let mounts_of =
        |process| fs::metadata(format!("/proc/{process}/ns/mnt")).map(|namespace| namespace.ino());
    let is_apart = mounts_of("1").context(FIX)? != mounts_of("self")?;
    ensure!(
        is_apart,
        "process 1 has our own mounts, so it is not the node's; {FIX}"
    );
    let init = pidfd_open(Pid::INIT, PidfdFlags::empty()).context(FIX)?;
    let namespaces =
        CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWCGROUP | CloneFlags::CLONE_NEWNET;
    setns(init.as_fd(), namespaces).context(FIX)
}

/// By renaming, so that a hook or a worker that runs meanwhile has the old program or the new.
fn install(program: &mut File, directory: &Path) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    let mut copy = tempfile::NamedTempFile::new_in(directory)?;
    io::copy(program, &mut copy)?;
    copy.as_file()
        .set_permissions(fs::Permissions::from_mode(0o755))?;
    copy.as_file().sync_all()?;
    copy.persist(directory.join(PROGRAM))?;
    match std::os::unix::fs::symlink(PROGRAM, directory.join(RUNTIME)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        linked => linked,
    }
}
