//! Finds the container that a thread runs in, and its OCI spec.
//!
//! The id comes from the thread's cgroup, and the spec from the runtime's monitor: containerd's shim, or CRI-O's
//! conmon. A container that is not privileged can change neither.

use std::fs;
use std::path::{Path, PathBuf};

use ocispec::config::FILE_NAME;

/// The number of hexadecimal digits in a container's id.
const ID_LEN: usize = 64;
/// A tenant decides how deep its processes are nested.
const MAX_ANCESTORS: usize = 1024;
/// Where CRI-O keeps its bundles by default. conmon-rs, unlike conmon, names none in its arguments.
const CRIO_CONTAINERS: &str = "/run/containers/storage/overlay-containers";

/// A running container.
pub struct Container {
    pub id: String,
    /// Its `config.json`.
    pub spec: PathBuf,
}

impl Container {
    /// The thread must be waiting for our answer, so that its id is still its own.
    pub fn of(tid: u32) -> Option<Container> {
        Container::find(Path::new("/proc"), tid)
    }

    fn find(proc: &Path, tid: u32) -> Option<Container> {
        let thread = proc.join(tid.to_string());
        let cgroups = text(&thread, "cgroup")?;
        let parent = |process: &PathBuf| Some(proc.join(status(process, "PPid")?));
        // A process of the container is in its cgroup, and one of its pod in another pid namespace than ours.
        let is_monitor = |process: &PathBuf| {
            text(process, "cgroup").is_some_and(|its| its != cgroups)
                && status(process, "NSpid").is_some_and(|pids| !pids.contains('\t'))
        };
        let monitor = std::iter::successors(parent(&thread), parent)
            .take(MAX_ANCESTORS)
            .find(is_monitor)?;
        // Outermost first: a container may name the cgroups below its own as it likes.
        let words = cgroups.split(|c: char| !c.is_ascii_hexdigit());
        words.filter(|word| word.len() == ID_LEN).find_map(|id| {
            let mut specs = bundles(&monitor, id).map(|bundle| bundle.join(FILE_NAME));
            let spec = specs.find(|spec| spec.is_file())?;
            Some(Container {
                id: id.to_owned(),
                spec,
            })
        })
    }
}

/// Where the bundle of a monitor's container may be.
fn bundles(monitor: &Path, id: &str) -> impl Iterator<Item = PathBuf> {
    let seen_by_monitor = |path: &str| monitor.join("root").join(path.trim_start_matches('/'));
    // A shim runs in the bundle of its pod's first container, and the others are beside that.
    let of_shim = monitor.join("cwd/..").join(id);
    let arguments = text(monitor, "cmdline").unwrap_or_default();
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

/// A file of a process. Its name, which some of them hold, need not be UTF-8.
fn text(process: &Path, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(process.join(file)).ok()?).into_owned())
}

fn status(process: &Path, field: &str) -> Option<String> {
    let status = text(process, "status")?;
    let value = |line: &str| {
        Some(
            line.strip_prefix(field)?
                .strip_prefix(':')?
                .trim()
                .to_owned(),
        )
    };
    status.split('\n').find_map(value)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// A directory that stands for both `/` and `/proc`. Thread 30 is a child of 20, and that of the monitor, 10.
    struct Machine(tempfile::TempDir);

    impl Machine {
        fn new(cgroup: &str) -> Machine {
            let machine = Machine(tempfile::tempdir().unwrap());
            for (pid, cgroup, pids) in [
                (10, "monitor", "10"),
                (20, "pause", "20\t1"),
                (30, cgroup, "30\t7"),
            ] {
                machine.write(&format!("{pid}/cgroup"), &format!("0::/{cgroup}\n"));
                machine.write(
                    &format!("{pid}/status"),
                    &format!("PPid:\t{}\nNSpid:\t{pids}\n", pid - 10),
                );
            }
            machine.link("10/root", "");
            machine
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

        fn spec(&self) -> Option<String> {
            fs::read_to_string(Container::find(self.0.path(), 30)?.spec).ok()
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
            let machine = Machine::new(&cgroup);
            machine.link("10/cwd", "tasks/sandbox");
            machine.write(
                "10/cmdline",
                &format!("monitor\0-b\0/store/{id}/userdata\0"),
            );
            assert_eq!(machine.spec(), None);
            machine.write(&format!("{bundle}/{FILE_NAME}"), "own");
            assert_eq!(machine.spec().as_deref(), Some("own"), "{cgroup}");
        }
    }

    #[test]
    fn neither_a_process_of_the_pod_nor_an_inner_cgroup_leads_to_another_spec() {
        let [id, other] = ["c", "d"].map(|digit| digit.repeat(ID_LEN));
        let machine = Machine::new(&format!("kubepods/{id}/{other}"));
        machine.link("10/cwd", "tasks/sandbox");
        machine.link("20/cwd", "volume/sandbox");
        machine.write(&format!("tasks/{id}/{FILE_NAME}"), "own");
        machine.write(&format!("tasks/{other}/{FILE_NAME}"), "a neighbour's");
        machine.write(&format!("volume/{id}/{FILE_NAME}"), "the pod's copy");
        assert_eq!(machine.spec().as_deref(), Some("own"));
    }
}
