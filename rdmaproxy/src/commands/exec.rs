//! `rdmaproxy exec`: runs one command with a grant (some RDMA devices, and a policy), without a container.
//!
//! It launches a worker (the process that serves the grant), binds the worker's mounts over `/dev/infiniband` and
//! `/sys` in a new mount namespace, and executes the command in place of this process.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, ensure};
use common::RUN_DIRECTORY;
use grants::launch::{Lifetime, LogTarget, launch};
use grants::served::{DEVICES_VARIABLE, Served};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Group, Uid, User};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use worker::{Mounts, SeccompSource, conditions};

use super::options::GrantOptions;

/// Run a command that sees only the granted devices
///
/// The command runs in a mount namespace of its own, with the proxy's nodes at /dev/infiniband, a filtered /sys
/// and the preload library. It replaces this process, so its exit status, signals and terminal are its own.
/// This is not a container: root, or a user with a process outside, can still reach the host's own nodes.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo rdmaproxy exec --device mlx5_0 -- ibv_devinfo
  sudo rdmaproxy exec --trace --user 1000 -- ibv_rc_pingpong -g 1")]
pub struct Args {
    #[command(flatten)]
    grant: GrantOptions,
    /// Run the command as this user, by name or number
    #[arg(long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Use what `rdmaproxy mount DIR` serves, and start no worker
    #[arg(long, value_name = "DIR", conflicts_with_all = ["devices", "policy", "trace"])]
    mount: Option<PathBuf>,
    /// The command to run, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// Executes the command. Returns only if that fails: with an error from the set-up, or as a shell does, with 127 if
/// the command is not found and 126 if it cannot be run.
pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    if let Some(user) = &args.user {
        let (uid, gid) = parse_user(user)?;
        command.uid(uid).gid(gid);
    }

    let mounts = match &args.mount {
        Some(directory) => {
            conditions::require_privileges()?;
            clone_mounts(&Served::at(directory))?
        }
        None => {
            let spec = args.grant.spec("exec", SeccompSource::Exec)?;
            launch(&spec, Lifetime::WhileMounted, LogTarget::Stderr)?.mounts
        }
    };
    let served = enter_namespace(mounts)?;
    let manifest = served.manifest()?;
    served.bind_over_host(&manifest)?;
    passthrough::confine(!manifest.shows_netlink, manifest.has_low_windows)
        .context("cannot install a seccomp filter")?;

    command
        .env(DEVICES_VARIABLE, manifest.sandbox_names().join(","))
        .env("LD_PRELOAD", ld_preload_with(&served.preload()));
    let error = command.exec();
    tracing::error!("cannot run {}: {error}", args.command[0].display());
    let is_missing = error.kind() == ErrorKind::NotFound;
    Ok(ExitCode::from(if is_missing { 127 } else { 126 }))
}

/// Returns unattached copies of the mounts that `rdmaproxy mount` has put in a directory.
fn clone_mounts(served: &Served) -> anyhow::Result<Mounts> {
    use rustix::mount::{OpenTreeFlags, open_tree};
    let has_nodes = !served.manifest()?.nodes.is_empty();
    ensure!(
        has_nodes,
        "{} serves no devices; mount it without --sysfs-only",
        served.directory.display()
    );
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let copy = |path| open_tree(rustix::fs::CWD, path, flags);
    Ok(Mounts {
        view: copy(served.view())?,
        nodes: copy(served.nodes())?,
        library: copy(served.library())?,
    })
}

/// Moves into a new mount namespace, and attaches the mounts on a tmpfs over `/run/rdmaproxy`, which also hides the
/// host's other grants.
fn enter_namespace(mounts: Mounts) -> anyhow::Result<Served> {
    unshare(CloneFlags::CLONE_NEWNS).context("cannot create a mount namespace")?;
    mount_change(
        "/",
        MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
    )?;
    std::fs::create_dir_all(RUN_DIRECTORY)
        .with_context(|| format!("cannot create {RUN_DIRECTORY}"))?;
    mount(
        "tmpfs",
        RUN_DIRECTORY,
        "tmpfs",
        MountFlags::NOSUID,
        c"mode=755,size=1m",
    )?;
    let served = Served::at(RUN_DIRECTORY);
    // The command's user must get through these directories, whatever our umask.
    let umask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    served.attach(mounts)?;
    rustix::process::umask(umask);
    Ok(served)
}

/// Returns `LD_PRELOAD` with our library added, which verbs programs need to work through the proxy. Ours comes
/// last because its `fstat` calls the kernel directly, and would bypass any library after it.
fn ld_preload_with(ours: &Path) -> OsString {
    let mut all = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    if !all.is_empty() {
        all.push(":");
    }
    all.push(ours);
    all
}

/// Resolves `USER[:GROUP]`, each a name or a number, to a uid and a gid. The group defaults to the user's primary
/// group, or to the uid if the user database has no such user.
fn parse_user(text: &str) -> anyhow::Result<(u32, u32)> {
    let (user, group) = text
        .split_once(':')
        .map_or((text, None), |(user, group)| (user, Some(group)));
    let (uid, own_gid) = match user.parse() {
        Ok(uid) => (
            uid,
            User::from_uid(Uid::from_raw(uid))?.map_or(uid, |entry| entry.gid.as_raw()),
        ),
        Err(_) => {
            let entry = User::from_name(user)?
                .with_context(|| format!("there is no user {user:?}; give a number"))?;
            (entry.uid.as_raw(), entry.gid.as_raw())
        }
    };
    let Some(group) = group else {
        return Ok((uid, own_gid));
    };
    let gid = match group.parse() {
        Ok(gid) => gid,
        Err(_) => Group::from_name(group)?
            .with_context(|| format!("there is no group {group:?}; give a number"))?
            .gid
            .as_raw(),
    };
    Ok((uid, gid))
}
