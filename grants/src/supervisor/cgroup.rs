//! Moves workers (the processes that serve sandboxes' RDMA calls) and their parents, the supervisors, out of the cgroup
//! of the process that launched them, and limits the workers' CPU and memory. systemd or a kubelet kills everything in
//! the launcher's cgroup when the launcher stops, and running sandboxes must not lose their devices then.
//!
//! In the unified hierarchy each worker has the cgroup `rdmaproxy/INSTANCE`, named after its unique id. Supervisors and
//! helpers share `rdmaproxy/supervisors`. `rdmaproxy` is directly under the root, or in our systemd slice if the operator
//! has started that.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use common::namespace::NamespaceType;
use common::task::Task;
use itertools::Itertools;

/// The host's cgroup mount, by a path that also works from a pod in the host's pid namespace. Mounting a cgroup2 of
/// our own would reset the options of the host's.
const HOST_MOUNT: &str = "/proc/1/root/sys/fs/cgroup";
/// The cgroup of the slice that the packages ship. It is opt-in: a limit on `system.slice` that has no room for workers
/// would let tenants push out the host's services.
const SLICE: &str = "system.slice/system-rdmaproxy.slice";
/// The cgroup that holds all of ours.
const PARENT: &str = "rdmaproxy";
const SUPERVISORS: &str = "supervisors";
const PROCS_FILE: &str = "cgroup.procs";
/// A worker's `cpu.max`: four CPUs, as a quota and a period in microseconds.
const CPU_MAX: &str = "400000 100000";

/// The host's cgroup hierarchies.
pub struct Cgroups {
    /// The `rdmaproxy` cgroup in the unified (v2) hierarchy, if the host has that hierarchy. It may not exist yet.
    parent: Option<PathBuf>,
    /// The roots of the v1 hierarchies. A new cgroup there would need setting up, so processes are moved to the
    /// roots.
    legacy: Vec<PathBuf>,
}

impl Cgroups {
    /// Finds the host's hierarchies. It also tries to move the calling thread into the host's cgroup namespace,
    /// since a process cannot be moved beyond the namespace of the thread that moves it.
    pub fn of_host() -> Cgroups {
        let _ = File::open("/proc/1/ns/cgroup")
            .and_then(|host| common::namespace::join(host, NamespaceType::Cgroup));
        let mount = PathBuf::from(HOST_MOUNT);
        let is_hierarchy = |path: &PathBuf| path.join(PROCS_FILE).exists();
        let roots = if is_hierarchy(&mount) {
            vec![mount]
        } else {
            let entries = fs::read_dir(mount).into_iter().flatten().flatten();
            entries.map(|entry| entry.path()).collect()
        };
        let (mut unified, legacy): (Vec<_>, _) = roots
            .into_iter()
            .filter(is_hierarchy)
            .partition(|root| root.join("cgroup.controllers").exists());
        let parent_in = |root: PathBuf| match root.join(SLICE) {
            slice if slice.is_dir() => slice.join(PARENT),
            _ => root.join(PARENT),
        };
        Cgroups {
            parent: unified.pop().map(parent_in),
            legacy,
        }
    }

    /// Moves this process into `rdmaproxy/supervisors`.
    pub fn move_this_process(&self) -> anyhow::Result<()> {
        self.move_process(std::process::id(), SUPERVISORS)
    }

    /// Moves a worker into `rdmaproxy/NAME`, with the children that it has forked so far. Later ones start there.
    pub(super) fn move_worker(&self, pid: u32, name: &str) -> anyhow::Result<()> {
        self.move_process(pid, name)?;
        let worker = File::open("/proc").and_then(|proc| Task::open(proc, pid));
        let children = worker.map(|worker| worker.children()).unwrap_or_default();
        children
            .into_iter()
            .try_for_each(|child| self.move_process(child, name))
    }

    /// Moves a process into `rdmaproxy/NAME`, which is created if necessary, and to the root of each v1 hierarchy.
    /// A process that has ended is no error.
    fn move_process(&self, pid: u32, name: &str) -> anyhow::Result<()> {
        const ATTEMPTS: usize = 8;
        let join = |cgroup: &Path| fs::write(cgroup.join(PROCS_FILE), pid.to_string());
        let moved = || -> io::Result<()> {
            self.legacy.iter().try_for_each(|root| join(root))?;
            let Some(cgroup) = self.parent.as_ref().map(|parent| parent.join(name)) else {
                return Ok(());
            };
            let attempt = || fs::create_dir_all(&cgroup).and_then(|()| join(&cgroup));
            // Another supervisor's `sweep` may remove the directory while it is still empty, so try again then.
            let was_swept = |error: &io::Error| {
                error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ENODEV)
            };
            let mut outcomes = std::iter::repeat_with(attempt).take(ATTEMPTS);
            outcomes
                .find(|outcome| !outcome.as_ref().is_err_and(was_swept))
                .unwrap_or(Err(ErrorKind::NotFound.into()))
        };
        match moved() {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
            outcome => outcome.context(
                "cannot leave the launcher's cgroup, so stopping its unit or pod will end this grant",
            ),
        }
    }

    /// Limits `rdmaproxy/NAME` to `memory` bytes and [`CPU_MAX`], enabling the controllers if necessary. A
    /// controller that the unified hierarchy lacks is skipped, so a host with only cgroups v1 sets no limit.
    pub(super) fn set_limits(&self, name: &str, memory: u64) -> anyhow::Result<()> {
        let Some(parent) = &self.parent else {
            return Ok(());
        };
        let offered = fs::read_to_string(parent.with_file_name("cgroup.controllers"))?;
        for (controller, value) in [("memory", memory.to_string()), ("cpu", CPU_MAX.to_owned())] {
            if !offered.split_whitespace().contains(controller) {
                continue;
            }
            let limit = parent.join(name).join(format!("{controller}.max"));
            let set = || {
                if !limit.exists() {
                    // Enable the controller in the root or the slice, and then in our parent cgroup.
                    let change = format!("+{controller}");
                    fs::write(parent.with_file_name("cgroup.subtree_control"), &change)?;
                    fs::write(parent.join("cgroup.subtree_control"), &change)?;
                }
                let mut file = File::options().write(true).open(&limit)?;
                file.write_all(value.as_bytes())
            };
            // A worker that has ended already has no cgroup.
            if let Err(error) = set()
                && parent.join(name).exists()
            {
                let limit = limit.display();
                return Err(error)
                    .context(format!("cannot limit the worker's {controller} in {limit}"));
            }
        }
        Ok(())
    }

    /// Removes every empty cgroup under `rdmaproxy`: that of the worker that has just ended, and those whose
    /// supervisor was killed.
    pub(super) fn sweep(&self) {
        let entries = self.parent.iter().flat_map(fs::read_dir).flatten();
        for entry in entries.flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                // The kernel refuses to remove a cgroup that still has a process.
                let _ = fs::remove_dir(entry.path());
            }
        }
    }
}
