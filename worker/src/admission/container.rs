//! Finds the container that a thread runs in, and the file with its OCI spec.
//!
//! The container's id comes from the thread's cgroup. The spec is found through the container's monitor, its nearest
//! ancestor on the host: containerd's shim, or CRI-O's conmon. A container that is not privileged can change neither.

use std::fs;
use std::path::{Path, PathBuf};

use common::proc_status::ProcStatus;
use common::{RUN_DIRECTORY, files};
use ocispec::config::FILE_NAME;

/// The number of hexadecimal digits in a container's id.
const ID_LEN: usize = 64;
/// How many ancestors are searched for the monitor. A container decides how deep its processes are nested.
const MAX_ANCESTORS: usize = 1024;
/// Where CRI-O keeps its bundles by default. conmon-rs, unlike conmon, names none in its arguments.
const CRIO_CONTAINERS: &str = "/run/containers/storage/overlay-containers";

/// A container that containerd or CRI-O is running.
pub struct RunningContainer {
    /// The runtime's id for the container.
    pub id: String,
    /// The path of the container's OCI spec, `config.json`. It leads through the monitor's directory in `/proc`.
    pub config_path: PathBuf,
}

impl RunningContainer {
    /// Finds the container of the thread `tid`. The thread must be waiting for an answer from the worker (this
    /// process), so that its id cannot have been reused.
    pub fn of(tid: u32) -> Option<RunningContainer> {
        RunningContainer::find(Path::new("/proc"), tid)
    }

    /// Finds the container of the thread `tid` in the procfs at `proc`, which tests replace.
    fn find(proc: &Path, tid: u32) -> Option<RunningContainer> {
        let thread = proc.join(tid.to_string());
        let cgroups = read_lossy(&thread, "cgroup")?;
        let parent = |process: &PathBuf| Some(proc.join(status(process)?.field("PPid")?));
        // The monitor is in another cgroup, unlike the container's processes, and in the worker's pid namespace,
        // unlike those of the container's pod. `NSpid` has an id for each nested pid namespace.
        let has_one_pid = |status: &ProcStatus| {
            status
                .field("NSpid")
                .is_some_and(|pids| !pids.contains('\t'))
        };
        let is_monitor = |process: &PathBuf| {
            read_lossy(process, "cgroup").is_some_and(|its| its != cgroups)
                && status(process).is_some_and(|status| has_one_pid(&status))
        };
        let monitor = std::iter::successors(parent(&thread), parent)
            .take(MAX_ANCESTORS)
            .find(is_monitor)?;
        // The outermost id is tried first, since a container may name the cgroups below its own as it likes.
        let words = cgroups.split(|c: char| !c.is_ascii_hexdigit());
        words.filter(|word| word.len() == ID_LEN).find_map(|id| {
            let mut specs = bundles(&monitor, id).map(|bundle| bundle.join(FILE_NAME));
            let config_path = specs.find(|spec| spec.is_file())?;
            Some(RunningContainer {
                id: id.to_owned(),
                config_path: rewritten_spec(&monitor, id).unwrap_or(config_path),
            })
        })
    }
}

/// The directories that may be the bundle of the container `id`, which holds its spec. `monitor` is the monitor's
/// directory in `/proc`.
fn bundles(monitor: &Path, id: &str) -> impl Iterator<Item = PathBuf> {
    let seen_by_monitor = |path: &str| monitor.join("root").join(path.trim_start_matches('/'));
    // A shim's working directory is the bundle of its pod's first container, and the other bundles are beside it.
    let of_shim = monitor.join("cwd/..").join(id);
    let arguments = read_lossy(monitor, "cmdline").unwrap_or_default();
    let mut from_flag = arguments
        .split('\0')
        .skip_while(|word| !matches!(*word, "-b" | "--bundle"));
    let of_conmon = from_flag
        .nth(1)
        .filter(|path| path.contains(id))
        .map(seen_by_monitor);
    let of_crio = seen_by_monitor(CRIO_CONTAINERS).join(id).join("userdata");
    [Some(of_shim), of_conmon, Some(of_crio)]
        .into_iter()
        .flatten()
}

/// Returns the spec that the runtime wrapper gave the runtime in place of the engine's, if it did. The name of that
/// bundle starts with the first half of the container's `id`.
fn rewritten_spec(monitor: &Path, id: &str) -> Option<PathBuf> {
    let run_directory = RUN_DIRECTORY.trim_start_matches('/');
    let all = monitor.join("root").join(run_directory).join("bundles");
    let prefix = format!("{}@", &id[..ID_LEN / 2]);
    let mut names = files::names_in(&all).ok()?.into_iter();
    let name = names.find(|name| name.starts_with(&prefix))?;
    Some(all.join(name).join(FILE_NAME))
}

/// Reads a file in a process's directory in `/proc`. The `procfs` crate would fail on a cgroup's name or an argument
/// that is not UTF-8, and a container can choose those.
fn read_lossy(process: &Path, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(process.join(file)).ok()?).into_owned())
}

/// Reads the `status` file in a process's directory in `/proc`.
fn status(process: &Path) -> Option<ProcStatus> {
    Some(ProcStatus::new(&fs::read(process.join("status")).ok()?))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// A directory that stands for both `/` and `/proc`. Thread 30 is in the container. Its parent 20 is another
    /// process of the pod, and the parent of that is the monitor, 10.
    struct FakeHost(tempfile::TempDir);

    impl FakeHost {
        fn new(cgroup: &str) -> FakeHost {
            let host = FakeHost(tempfile::tempdir().unwrap());
            for (pid, cgroup, pids) in [
                (10, "monitor", "10"),
                (20, "pause", "20\t1"),
                (30, cgroup, "30\t7"),
            ] {
                host.write(&format!("{pid}/cgroup"), &format!("0::/{cgroup}\n"));
                host.write(
                    &format!("{pid}/status"),
                    &format!("PPid:\t{}\nNSpid:\t{pids}\n", pid - 10),
                );
            }
            host.link("10/root", "");
            host
        }

        fn write(&self, path: &str, text: &str) {
            let path = self.0.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }

        fn link(&self, path: &str, directory: &str) {
            let directory = self.0.path().join(directory);
            fs::create_dir_all(&directory).unwrap();
            symlink(directory, self.0.path().join(path)).unwrap();
        }

        /// The text of the spec that is found for thread 30.
        fn spec(&self) -> Option<String> {
            fs::read_to_string(RunningContainer::find(self.0.path(), 30)?.config_path).ok()
        }
    }

    #[test]
    fn the_spec_is_found_under_each_runtime_and_cgroup_driver() {
        let id = "c".repeat(ID_LEN);
        let by_crio = format!("{}/{id}/userdata", &CRIO_CONTAINERS[1..]);
        for (cgroup, bundle) in [
            (format!("kubepods/pod12/{id}"), format!("tasks/{id}")),
            (
                format!("kubepods.slice/cri-containerd-{id}.scope"),
                format!("tasks/{id}"),
            ),
            (
                format!("kubepods.slice/crio-{id}.scope/container"),
                format!("store/{id}/userdata"),
            ),
            (format!("kubepods/crio-{id}"), by_crio),
        ] {
            let host = FakeHost::new(&cgroup);
            host.link("10/cwd", "tasks/sandbox");
            host.write(
                "10/cmdline",
                &format!("monitor\0-b\0/store/{id}/userdata\0"),
            );
            assert_eq!(host.spec(), None);
            host.write(&format!("{bundle}/{FILE_NAME}"), "own");
            assert_eq!(host.spec().as_deref(), Some("own"), "{cgroup}");
        }
    }

    #[test]
    fn the_wrappers_spec_takes_the_place_of_the_engines() {
        let [id, other] = ["c", "d"].map(|digit| digit.repeat(ID_LEN));
        let host = FakeHost::new(&format!("kubepods/{id}"));
        let shadow = |id: &str| format!("run/rdmaproxy/bundles/{}@01/{FILE_NAME}", &id[..32]);
        host.link("10/cwd", "tasks/sandbox");
        host.write(&format!("tasks/{id}/{FILE_NAME}"), "the engine's");
        host.write(&shadow(&other), "a neighbour's");
        assert_eq!(host.spec().as_deref(), Some("the engine's"));
        host.write(&shadow(&id), "rewritten");
        assert_eq!(host.spec().as_deref(), Some("rewritten"));
    }

    #[test]
    fn neither_a_process_of_the_pod_nor_an_inner_cgroup_leads_to_another_spec() {
        let [id, other] = ["c", "d"].map(|digit| digit.repeat(ID_LEN));
        let host = FakeHost::new(&format!("kubepods/{id}/{other}"));
        host.link("10/cwd", "tasks/sandbox");
        host.link("20/cwd", "volume/sandbox");
        host.write(&format!("tasks/{id}/{FILE_NAME}"), "own");
        host.write(&format!("tasks/{other}/{FILE_NAME}"), "a neighbour's");
        host.write(&format!("volume/{id}/{FILE_NAME}"), "the pod's copy");
        assert_eq!(host.spec().as_deref(), Some("own"));
    }
}
