//! `--install-on-host`: moves a driver out of its container, into the node's namespaces.
//!
//! The worker processes that serve pods' RDMA calls, their mounts, and the hook that the container runtime runs must
//! all outlive that container. Sharing mounts from inside it would take `privileged: true`, and would keep its image in
//! use for as long as any pod runs.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, anyhow, ensure};
use nix::sched::{CloneFlags, setns};
use rustix::process::{Pid, PidfdFlags, fchdir, pidfd_open};

/// The file name of the installed program.
const PROGRAM: &str = "rdmaproxy";
/// The names of the links to the program. Run by these names, it acts as the OCI runtime wrapper.
const RUNTIME_WRAPPERS: [&str; 2] = ["rdmaproxy-runtime", "rdmaproxy-runsc"];

/// Returns the path by which the program that [`move_to_host`] executes finds the container's file `path`.
///
/// Links above the file are resolved now, since an absolute one would lead into the node's root afterwards. The file's
/// own is not, since the kubelet updates a volume by swapping links.
pub fn path_after_move(path: &Path) -> anyhow::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let parts = path.parent().zip(path.file_name());
    let (directory, name) = parts.with_context(|| format!("{} is no file", path.display()))?;
    let directory = (directory.canonicalize())
        .with_context(|| format!("cannot open {}", directory.display()))?;
    Ok(Path::new(".").join(directory.strip_prefix("/")?).join(name))
}

/// Installs this program in `install_directory` of the node, and executes it there with `arguments`, in place of this
/// process. Returns only if that fails. The process must have a single thread, or it cannot change its mount namespace.
///
/// The new program starts in the container's root, and so still sees its volumes: see [`path_after_move`].
pub fn move_to_host(install_directory: &Path, arguments: &[OsString]) -> anyhow::Error {
    let install_directory = &Path::new("/").join(install_directory);
    let prepare = || {
        let mut program = File::open("/proc/self/exe")?;
        let directory = File::open("/")?;
        let mounts = File::open("/proc/self/ns/mnt")?;
        enter_namespaces()?;
        install(&mut program, install_directory).with_context(|| {
            format!(
                "cannot install {PROGRAM} in {} of the node",
                install_directory.display()
            )
        })?;
        fchdir(directory)?;
        anyhow::Ok(mounts)
    };
    let mounts = match prepare() {
        Ok(mounts) => mounts,
        Err(error) => return error,
    };
    let installed = install_directory.join(PROGRAM);
    // The volumes would be unmounted with the container's namespace, which no process is in any more. Standard input
    // keeps it, since that is the one descriptor that workers do not inherit.
    let error = Command::new(&installed)
        .args(arguments)
        .stdin(mounts)
        .exec();
    anyhow!(
        "cannot run {} on the node: {error}; it must be linked statically, and on a file system without noexec",
        installed.display()
    )
}

/// Joins the mount, cgroup and network namespaces of process 1, which with `hostPID` is the node's init. One `setns`
/// on a pidfd joins all three or none.
fn enter_namespaces() -> anyhow::Result<()> {
    const FIX: &str = "the pod needs hostPID: true, the capabilities SYS_ADMIN, SYS_CHROOT and SYS_PTRACE, \
        and no seccomp or AppArmor profile";
    let mount_namespace_of =
        |process| fs::metadata(format!("/proc/{process}/ns/mnt")).map(|namespace| namespace.ino());
    let is_separate = mount_namespace_of("1").context(FIX)? != mount_namespace_of("self")?;
    ensure!(
        is_separate,
        "process 1 has our own mounts, so it is not the node's; {FIX}"
    );
    let init = pidfd_open(Pid::INIT, PidfdFlags::empty()).context(FIX)?;
    let namespaces =
        CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWCGROUP | CloneFlags::CLONE_NEWNET;
    setns(init.as_fd(), namespaces).context(FIX)
}

/// Copies `program` into `directory`, and links the runtime wrapper's names to it. The copy is renamed into place, so
/// that a hook or a worker that starts meanwhile gets either the old program or the new one, whole.
fn install(program: &mut File, directory: &Path) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    let mut copy = tempfile::NamedTempFile::new_in(directory)?;
    io::copy(program, &mut copy)?;
    copy.as_file()
        .set_permissions(fs::Permissions::from_mode(0o755))?;
    copy.as_file().sync_all()?;
    copy.persist(directory.join(PROGRAM))?;
    for name in RUNTIME_WRAPPERS {
        match std::os::unix::fs::symlink(PROGRAM, directory.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            linked => linked?,
        }
    }
    Ok(())
}
