//! Takes workers out of their launcher's cgroup, which systemd or a kubelet empties when the launcher stops, and
//! bounds their CPU and memory.
//!
//! Each worker has `rdmaproxy/INSTANCE`, and the supervisors share `rdmaproxy/supervisors`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// As the host sees it, also from a pod that shares its pid namespace. Mounting a cgroup2 of our own
/// would reset the options of the host's.
const HOST_MOUNT: &str = "/proc/1/root/sys/fs/cgroup";
const PARENT: &str = "rdmaproxy";
const SUPERVISORS: &str = "supervisors";
const MEMBERS: &str = "cgroup.procs";
/// Four CPUs, as a quota and a period in microseconds.
const CPU_MAX: &str = "400000 100000";

pub struct Cgroups {
    /// Our directory in the unified hierarchy.
    parent: Option<PathBuf>,
    /// The roots of the v1 hierarchies. Children there need setting up, so we use the roots themselves.
    legacy: Vec<PathBuf>,
}

impl Cgroups {
    /// Also enters the host's cgroup namespace: from inside another, nothing can be moved out of it.
    pub fn of_host() -> Cgroups {
        if let Ok(namespace) = File::open("/proc/1/ns/cgroup") {
            let kind = Some(LinkNameSpaceType::ControlGroup);
            let _ = move_into_link_name_space(namespace.as_fd(), kind);
        }
        let mount = PathBuf::from(HOST_MOUNT);
        let is_hierarchy = |path: &PathBuf| path.join(MEMBERS).exists();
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
        Cgroups {
            parent: unified.pop().map(|root| root.join(PARENT)),
            legacy,
        }
    }

    pub fn move_this_process(&self) -> anyhow::Result<()> {
        self.move_process(std::process::id(), SUPERVISORS)
    }

    pub fn move_process(&self, pid: u32, name: &str) -> anyhow::Result<()> {
        const ATTEMPTS: usize = 8;
        let join = |cgroup: &Path| fs::write(cgroup.join(MEMBERS), pid.to_string());
        let moved = || -> io::Result<()> {
            self.legacy.iter().try_for_each(|root| join(root))?;
            let Some(cgroup) = self.parent.as_ref().map(|parent| parent.join(name)) else {
                return Ok(());
            };
            let attempt = || fs::create_dir_all(&cgroup).and_then(|()| join(&cgroup));
            // Another supervisor's sweep may take the directory while it is still empty.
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

    /// Limits a worker's cgroup. With cgroups v1 alone there is none.
    pub fn bound(&self, name: &str, memory: u64) -> anyhow::Result<()> {
        let Some(parent) = &self.parent else {
            return Ok(());
        };
        let offered = fs::read_to_string(parent.with_file_name("cgroup.controllers"))?;
        for (controller, value) in [("memory", memory.to_string()), ("cpu", CPU_MAX.to_owned())] {
            if !offered
                .split_whitespace()
                .any(|offered| offered == controller)
            {
                continue;
            }
            let limit = parent.join(name).join(format!("{controller}.max"));
            let enable = |cgroup: &Path| {
                fs::write(
                    cgroup.join("cgroup.subtree_control"),
                    format!("+{controller}"),
                )
            };
            let set = || {
                if !limit.exists() {
                    parent
                        .parent()
                        .into_iter()
                        .chain([&**parent])
                        .try_for_each(enable)?;
                }
                File::options()
                    .write(true)
                    .open(&limit)?
                    .write_all(value.as_bytes())
            };
            // A worker that has ended already has no cgroup.
            if let Err(error) = set()
                && parent.join(name).exists()
            {
                return Err(error).with_context(|| {
                    format!(
                        "cannot limit the worker's {controller} in {}",
                        limit.display()
                    )
                });
            }
        }
        Ok(())
    }

    /// Removes the cgroups that are empty: this worker's, and those whose supervisor was killed.
    pub fn sweep(&self) {
        let entries = self.parent.iter().flat_map(fs::read_dir).flatten();
        for entry in entries.flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                let _ = fs::remove_dir(entry.path());
            }
        }
    }
}
