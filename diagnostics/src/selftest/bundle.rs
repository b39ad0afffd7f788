//! The OCI bundle in which `selftest --runtime` runs its checks behind the proxy. Its root file system has
//! only this program and the host's libraries.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;
use common::{NODES, logs};
use oci::shadow::Shadow;
use oci::{Runtime, RuntimeKind};
use serde_json::{Value, json};
use sysfsfs::Sysfs;
use tempfile::TempDir;

use super::dma_buf::UDMABUF;

/// The path of this program inside the container.
const PROGRAM: &str = "/rdmaproxy";
/// The host's paths that the container shares, so that it loads the same libibverbs and drivers.
const HOST_PATHS: [&str; 6] = [
    "/usr",
    "/lib",
    "/lib64",
    "/opt",
    "/etc/ld.so.cache",
    "/etc/libibverbs.d",
];
const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";
/// The container's `RLIMIT_MEMLOCK` in bytes, which is enough for all that the checks register.
const MEMLOCK: u64 = 64 << 20;

/// A bundle in a temporary directory, which also holds the runtime's state.
pub struct TestBundle {
    directory: TempDir,
    /// The container's id.
    id: String,
}

impl TestBundle {
    /// Writes a bundle whose container is given `device`, and in which `runtime` runs this program with `arguments`.
    pub fn new(
        device: &str,
        runtime: &Runtime,
        arguments: &[String],
    ) -> anyhow::Result<TestBundle> {
        let directory = tempfile::tempdir().context("cannot make a directory for a bundle")?;
        let root = directory.path().join("rootfs");
        fs::create_dir_all(root.join("etc"))?;
        let mut mounts = vec![
            json!({"destination": "/proc", "type": "proc", "source": "proc"}),
            json!({"destination": "/dev", "type": "tmpfs", "source": "tmpfs"}),
            json!({"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"]}),
            bind(&std::env::current_exe()?, Path::new(PROGRAM)),
        ];
        let library_path = std::env::var(LIBRARY_PATH).unwrap_or_default();
        let libraries = std::env::split_paths(&library_path).filter(|path| {
            path.is_absolute() && !HOST_PATHS.iter().any(|top| path.starts_with(top))
        });
        for path in HOST_PATHS.map(PathBuf::from).into_iter().chain(libraries) {
            match fs::read_link(&path) {
                // `/lib` is usually a link into `/usr`.
                Ok(target) if path.parent() == Some(Path::new("/")) => {
                    symlink(target, root.join(path.strip_prefix("/")?))?;
                }
                _ if path.exists() => mounts.push(bind(&path, &path)),
                _ => {}
            }
        }
        let mut devices = vec![node_of(device)?];
        let mut rules = vec![json!({"allow": false, "access": "rwm"})];
        // The checks make a dma-buf with this node, if the host has it. Under runsc they make none.
        if runtime.kind() != RuntimeKind::Runsc
            && let Ok(node) = fs::metadata(UDMABUF)
        {
            let (major, minor) = (libc::major(node.rdev()), libc::minor(node.rdev()));
            devices.push(json!({"path": UDMABUF, "type": "c", "major": major, "minor": minor}));
            rules.push(
                json!({"allow": true, "type": "c", "major": major, "minor": minor, "access": "rw"}),
            );
        }
        let spec = json!({
            "ociVersion": "1.0.2",
            "root": {"path": "rootfs", "readonly": true},
            "process": {
                "args": ([&[PROGRAM.to_owned()], arguments].concat()),
                "cwd": "/",
                "env": ["PATH=/usr/bin", format!("{LIBRARY_PATH}={library_path}")],
                "user": {"uid": 0, "gid": 0},
                "capabilities": {},
                "noNewPrivileges": true,
                "rlimits": [{"type": "RLIMIT_MEMLOCK", "soft": MEMLOCK, "hard": MEMLOCK}],
            },
            "mounts": mounts,
            "linux": {
                "namespaces": [{"type": "pid"}, {"type": "mount"}],
                "devices": devices,
                "resources": {"devices": rules},
            },
        });
        fs::write(directory.path().join("config.json"), spec.to_string())?;
        let id = format!("selftest-{}", std::process::id());
        Ok(TestBundle { directory, id })
    }

    /// Appends the runtime's arguments to an `rdmaproxy runtime` command: the global `flags`, and then those
    /// that run the container.
    pub fn add_arguments(&self, command: &mut Command, runtime: &Runtime, flags: &[OsString]) {
        if runtime.kind() == RuntimeKind::Runsc {
            // The checks need no network stack and no cgroup, and a host may be unable to provide them.
            command.args(["--network=none", "--ignore-cgroups"]);
        }
        command.args(flags).arg("--root").arg(self.state());
        command.args(["run", "--bundle"]).arg(self.directory.path());
        command.arg(&self.id);
    }

    /// Returns the log of the worker, the host process that served the container's RDMA calls, or "" if there is
    /// none.
    pub fn log(&self) -> String {
        let shadow = Shadow::of(self.id.as_ref(), Some(self.state().as_ref()));
        fs::read_to_string(logs::path(&shadow.name)).unwrap_or_default()
    }

    /// The runtime's `--root` directory.
    fn state(&self) -> PathBuf {
        self.directory.path().join("state")
    }
}

/// Returns an entry of `mounts` that binds `source` read-only.
fn bind(source: &Path, destination: &Path) -> Value {
    json!({"destination": destination, "type": "bind", "source": source, "options": ["rbind", "ro"]})
}

/// Returns the entry of `linux.devices` for a device's uverbs node, by which a spec asks for the device.
fn node_of(device: &str) -> anyhow::Result<Value> {
    let devices = Sysfs::host()?.select(&[device.to_owned()])?;
    let uverbs = devices.iter().find_map(|device| device.uverbs());
    let uverbs = uverbs.context("the device has no uverbs node; run `modprobe ib_uverbs`")?;
    let path = Path::new(NODES).join(&uverbs.name);
    Ok(json!({"path": path, "type": "c", "major": uverbs.major, "minor": uverbs.minor}))
}
