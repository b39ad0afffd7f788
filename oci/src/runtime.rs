//! The real runtime.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use common::{RUN_DIRECTORY, files};

/// Engines run a runtime with little or no `PATH`.
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Runc,
    Runsc,
    /// crun, and whatever else runs containers on the host's kernel.
    Other,
}

pub struct Runtime {
    pub path: PathBuf,
}

impl Runtime {
    /// `name` is a path, or is looked up. With none, it is runc or else crun.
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
            identity(&path) != identity(Path::new("/proc/self/exe")),
            "the runtime {} is rdmaproxy itself; name runc, crun or runsc",
            path.display()
        );
        Ok(Runtime { path })
    }

    /// Its file's name nearly always tells, which saves running it.
    pub fn kind(&self) -> Kind {
        let named = |name: &str| match name {
            "runc" => Some(Kind::Runc),
            "runsc" => Some(Kind::Runsc),
            "crun" => Some(Kind::Other),
            _ => None,
        };
        let by_file = self.path.file_name().and_then(|name| named(name.to_str()?));
        by_file
            .or_else(|| named(self.version().split(' ').next()?))
            .unwrap_or(Kind::Other)
    }

    /// The first line of its `--version`, which starts with its name.
    pub fn version(&self) -> String {
        let answer = self.answer_to("--version");
        answer.lines().next().unwrap_or_default().to_owned()
    }

    pub fn has_container(&self, globals: &[OsString], id: &std::ffi::OsStr) -> bool {
        let mut state = Command::new(&self.path);
        state.args(globals).arg("state").arg(id);
        state.output().is_ok_and(|output| output.status.success())
    }

    /// What it prints for one argument. That is kept until its file changes: runsc is slow to start.
    pub fn answer_to(&self, argument: &str) -> String {
        let kept = Path::new(RUN_DIRECTORY).join("runtimes").join(format!(
            "{}{argument}",
            identity(&self.path).unwrap_or_default()
        ));
        if let Ok(answer) = std::fs::read_to_string(&kept) {
            return answer;
        }
        let mut command = Command::new(&self.path);
        let Ok(output) = command.arg(argument).stdin(Stdio::null()).output() else {
            return String::new();
        };
        let answer = [output.stdout, output.stderr].concat();
        if output.status.success() {
            let _ = files::replace(&kept, &answer, 0o644);
        }
        String::from_utf8_lossy(&answer).into_owned()
    }
}

fn look_up(name: &Path) -> Option<PathBuf> {
    if name.components().count() > 1 {
        return Some(name.to_owned()).filter(|path| path.is_file());
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .chain(std::env::split_paths(USUAL_PATH))
        .filter(|directory| directory.is_absolute())
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())
}

fn identity(path: &Path) -> Option<String> {
    let file = std::fs::metadata(path).ok()?;
    let changed = (file.ctime(), file.ctime_nsec());
    Some(format!(
        "{}-{}-{}.{}",
        file.dev(),
        file.ino(),
        changed.0,
        changed.1
    ))
}
