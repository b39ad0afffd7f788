//! Finds and queries the real OCI runtime, which the wrapper, `rdmaproxy runtime`, executes: runc, crun or runsc.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use common::{RUN_DIRECTORY, files};

/// The directories that are searched after `PATH`. Engines run a runtime with a short `PATH`, or with none.
pub const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The fix for a wrapper that is set up to execute NVIDIA's runtime.
pub const NVIDIA_ORDER: &str = "name runc, crun or runsc as the wrapper's runtime, have the engine run NVIDIA's, and \
    put `runtimes = [\"rdmaproxy-runtime\"]` in the toolkit's config.toml";
/// The variable that holds the path of the runtime which a wrapper has executed. That runtime may be another wrapper,
/// which is set up to execute ours again.
const CALLED_VARIABLE: &str = "RDMAPROXY_CALLED_RUNTIME";

/// The runtimes that the wrapper treats differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuntimeKind {
    /// runc, which applies `linux.resources.rdma` and denies devices by default.
    Runc,
    /// gVisor's runsc.
    Runsc,
    /// crun, or any other runtime that runs containers on the host's kernel.
    Other,
}

impl RuntimeKind {
    fn named(name: &str) -> Option<RuntimeKind> {
        match name {
            "runc" => Some(RuntimeKind::Runc),
            "runsc" => Some(RuntimeKind::Runsc),
            "crun" => Some(RuntimeKind::Other),
            _ => None,
        }
    }
}

/// An installed OCI runtime.
pub struct Runtime {
    /// The path of the runtime's executable.
    pub path: PathBuf,
}

impl Runtime {
    /// Finds a runtime by its path or its name. Without `name`, finds runc or else crun. Fails if the runtime is
    /// this program, or has executed it, since either would go on for ever.
    pub fn find(name: Option<&Path>) -> anyhow::Result<Runtime> {
        let path = match name {
            Some(name) => look_up(name).with_context(|| {
                format!("cannot find the runtime {name:?}; install it, or give its whole path")
            })?,
            None => look_up(Path::new("runc"))
                .or_else(|| look_up(Path::new("crun")))
                .context(
                    "cannot find runc or crun; name a runtime with --runtime, or in runtime.toml",
                )?,
        };
        ensure!(
            file_identity(&path) != file_identity(Path::new("/proc/self/exe")),
            "the runtime {} is rdmaproxy itself; name runc, crun or runsc",
            path.display()
        );
        ensure!(
            std::env::var_os(CALLED_VARIABLE).is_none_or(|called| called != path),
            "the runtime {} runs rdmaproxy again; name runc, crun or runsc as the wrapper's runtime",
            path.display()
        );
        Ok(Runtime { path })
    }

    /// Fails if this is NVIDIA's runtime. That edits the spec after the wrapper has checked it, and adds the host's RDMA
    /// nodes for any container that sets a variable.
    pub fn check_is_last(&self) -> anyhow::Result<()> {
        let is_nvidias = is_nvidia_runtime(&self.path)
            || (self.kind_by_name().is_none() && self.version().starts_with("NVIDIA"));
        ensure!(
            !is_nvidias,
            "the wrapper's runtime {} is NVIDIA's, which could add the host's RDMA nodes after the check; {NVIDIA_ORDER}",
            self.path.display()
        );
        Ok(())
    }

    /// Returns a command that runs the runtime.
    pub(crate) fn command(&self) -> Command {
        let mut command = Command::new(&self.path);
        command.env(CALLED_VARIABLE, &self.path);
        command
    }

    /// Identifies the runtime by its file name, which saves running it, or else by its `--version`.
    pub fn kind(&self) -> RuntimeKind {
        self.kind_by_name()
            .or_else(|| RuntimeKind::named(self.version().split(' ').next()?))
            .unwrap_or(RuntimeKind::Other)
    }

    fn kind_by_name(&self) -> Option<RuntimeKind> {
        RuntimeKind::named(self.path.file_name()?.to_str()?)
    }

    /// Returns the first line of the runtime's `--version`, which starts with its name. It is empty if the runtime
    /// cannot be run.
    pub fn version(&self) -> String {
        let text = self.cached_output("--version");
        text.lines().next().unwrap_or_default().to_owned()
    }

    /// Whether the runtime, given the global flags `globals`, has a container called `id`. This runs its `state`
    /// command, and takes any failure for "no".
    pub(crate) fn has_container(&self, globals: &[OsString], id: &std::ffi::OsStr) -> bool {
        let mut state = self.command();
        state.args(globals).arg("state").arg(id);
        state.output().is_ok_and(|output| output.status.success())
    }

    /// Runs the runtime with one argument, and returns its standard output and error, or nothing if it cannot be
    /// run. runsc is slow to start, so the output of a successful run is cached until the executable changes.
    pub(crate) fn cached_output(&self, argument: &str) -> String {
        let name = file_identity(&self.path).unwrap_or_default() + argument;
        let cache_file = Path::new(RUN_DIRECTORY).join("runtimes").join(name);
        if let Ok(text) = std::fs::read_to_string(&cache_file) {
            return text;
        }
        let mut command = self.command();
        let Ok(output) = command.arg(argument).stdin(Stdio::null()).output() else {
            return String::new();
        };
        let text = [output.stdout, output.stderr].concat();
        if output.status.success() {
            let _ = files::replace(&cache_file, &text, 0o644);
        }
        String::from_utf8_lossy(&text).into_owned()
    }
}

/// Whether `program`, or the file that it links to, has the name of NVIDIA's runtime. That may end in a mode, such as
/// `.cdi`.
pub fn is_nvidia_runtime(program: &Path) -> bool {
    let is_named_so = |path: &Path| path.file_stem() == Some("nvidia-container-runtime".as_ref());
    is_named_so(program) || program.canonicalize().is_ok_and(|file| is_named_so(&file))
}

/// Finds an executable as a shell would, but searches no relative directory, and ends with [`SEARCH_PATH`].
fn look_up(name: &Path) -> Option<PathBuf> {
    if name.components().count() > 1 {
        return Some(name.to_owned()).filter(|path| path.is_file());
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .chain(std::env::split_paths(SEARCH_PATH))
        .filter(|directory| directory.is_absolute())
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())
}

/// Returns a string that changes whenever the file is replaced or modified: its device, inode and ctime.
fn file_identity(path: &Path) -> Option<String> {
    let file = std::fs::metadata(path).ok()?;
    let (device, inode) = (file.dev(), file.ino());
    let (seconds, nanoseconds) = (file.ctime(), file.ctime_nsec());
    Some(format!("{device}-{inode}-{seconds}.{nanoseconds}"))
}
