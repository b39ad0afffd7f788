//! A container for the proxied run, made of the host's own libraries and this program.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;
use common::{NODES, logs};
use oci::shadow::Shadow;
use oci::{Kind, Runtime};
use serde_json::{Value, json};
use sysfsfs::Sysfs;
use tempfile::TempDir;

/// Where the container has this program.
const PROGRAM: &str = "/rdmaproxy";
/// What the container gets of the host, so that it loads the same libibverbs and drivers.
const HOST_PATHS: [&str; 6] = [
    "/usr",
    "/lib",
    "/lib64",
    "/opt",
    "/etc/ld.so.cache",
    "/etc/libibverbs.d",
];
const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";
/// Room for all that the checks register.
const MEMLOCK: u64 = 64 << 20;

/// A bundle in a temporary directory, which also holds the runtime's state.
pub struct Container {
    directory: TempDir,
    id: String,
}

impl Container {
    /// One that lists `device`, and runs this program with `arguments`.
    pub fn new(device: &str, arguments: &[String]) -> anyhow::Result<Container> {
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
                "devices": [node_of(device)?],
            },
        });
        fs::write(directory.path().join("config.json"), spec.to_string())?;
        let id = format!("selftest-{}", std::process::id());
        Ok(Container { directory, id })
    }

    /// The arguments of `rdmaproxy runtime` that follow its own options: `flags`, and those that run the container.
    pub fn add_arguments(&self, command: &mut Command, runtime: &Runtime, flags: &[OsString]) {
        if runtime.kind() == Kind::Runsc {
            // The checks use neither, and a host may be able to give neither.
            command.args(["--network=none", "--ignore-cgroups"]);
        }
        command.args(flags).arg("--root").arg(self.state());
        command.args(["run", "--bundle"]).arg(self.directory.path());
        command.arg(&self.id);
    }

    /// What its worker has logged.
    pub fn log(&self) -> String {
        let shadow = Shadow::of(self.id.as_ref(), Some(self.state().as_ref()));
        fs::read_to_string(logs::path(&shadow.name)).unwrap_or_default()
    }

    fn state(&self) -> PathBuf {
        self.directory.path().join("state")
    }
}

fn bind(source: &Path, destination: &Path) -> Value {
    json!({"destination": destination, "type": "bind", "source": source, "options": ["rbind", "ro"]})
}

/// A device's entry in `linux.devices`.
fn node_of(device: &str) -> anyhow::Result<Value> {
    let devices = Sysfs::host()?.select(&[device.to_owned()])?;
    let uverbs = devices.iter().find_map(|device| device.uverbs());
    let uverbs = uverbs.context("the device has no uverbs node; run `modprobe ib_uverbs`")?;
    let path = Path::new(NODES).join(&uverbs.name);
    Ok(json!({"path": path, "type": "c", "major": uverbs.major, "minor": uverbs.minor}))
}
