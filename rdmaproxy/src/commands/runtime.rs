//! `rdmaproxy runtime`: the wrapper that a container engine calls in place of runc, crun or runsc. [`oci::wrapper`]
//! does the work. This module parses the wrapper's own flags, recognises the names under which it is installed, and
//! reports errors where engines look for them.

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};

use common::{files, logs};
use oci::command_line::CommandLine;
use oci::wrapper::{self, Wrapper};
use ocispec::host::HostRoot;
use serde_json::json;

/// Run an OCI runtime, with the proxy in place of the RDMA devices that a spec lists
///
/// It takes runc's whole command line, and passes a spec with no RDMA device through untouched. Called as
/// rdmaproxy-runtime it is this command; as rdmaproxy-runc, -crun or -runsc it also names the runtime.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo rdmaproxy runtime --runtime runc run --bundle ./bundle job
  sudo podman --runtime rdmaproxy-runtime run --device /dev/infiniband/uverbs0 IMAGE ibv_devinfo")]
pub struct Args {
    #[command(flatten)]
    options: RuntimeOptions,
    /// The runtime's own arguments
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<OsString>,
}

// The wrapper's flags, which `oci rewrite` shares. clap would show a doc comment here as help.
#[derive(clap::Args)]
pub struct RuntimeOptions {
    /// The real runtime: runc, crun or runsc, by name or path [default: as in runtime.toml, or runc]
    #[arg(long, value_name = "PATH")]
    runtime: Option<PathBuf>,
    /// The wrapper's settings [default: /etc/rdmaproxy/runtime.toml, if that exists]
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// The policy [default: as in runtime.toml, or /etc/rdmaproxy/policy.toml if that exists]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Write every call, decoded, to the grant's log in /run/rdmaproxy/logs
    #[arg(long)]
    trace: bool,
}

impl From<RuntimeOptions> for wrapper::WrapperOptions {
    fn from(flags: RuntimeOptions) -> wrapper::WrapperOptions {
        wrapper::WrapperOptions {
            runtime: flags.runtime,
            settings: flags.settings,
            policy: flags.policy,
            trace: flags.trace,
        }
    }
}

/// Runs the wrapper, and copies any error to the engine's log.
pub fn run(args: Args) -> anyhow::Result<()> {
    let line = CommandLine { words: args.args };
    Wrapper::new(args.options.into(), HostRoot::at(None), line.clone())
        .and_then(Wrapper::run)
        .inspect_err(|error| write_to_engine_log(&line, error))
}

/// Appends an error to the file that the runtime's `--log` names, in runc's format. containerd and Docker look for
/// a runtime's error there, and not on standard error. A failure to write is ignored, since the error is printed
/// as well.
fn write_to_engine_log(line: &CommandLine, error: &anyhow::Error) {
    let Some(Ok(mut log)) = line
        .global("log")
        .map(|path| files::private_file(path.as_ref()))
    else {
        return;
    };
    let (time, message) = (logs::now(), format!("rdmaproxy: {error:#}"));
    let format = line.global("log-format");
    let entry = if format.is_some_and(|format| format == "json") {
        json!({"level": "error", "msg": message, "time": time}).to_string()
    } else {
        format!("time={time:?} level=error msg={message:?}")
    };
    let _ = log.write_all((entry + "\n").as_bytes());
}

/// Returns the program's arguments for clap. If it was called as `rdmaproxy-runtime`, or as `rdmaproxy-runc`,
/// `-crun` or `-runsc`, the name is expanded to the `rdmaproxy runtime` command that it stands for.
pub fn command_line() -> Vec<OsString> {
    let mut words: Vec<_> = std::env::args_os().collect();
    let program = words
        .first()
        .and_then(|word| Path::new(word).file_name()?.to_str());
    let implied = match program.and_then(|name| name.strip_prefix("rdmaproxy-")) {
        Some("runtime") => vec!["rdmaproxy", "runtime"],
        Some(name @ ("runc" | "crun" | "runsc")) => vec!["rdmaproxy", "runtime", "--runtime", name],
        _ => return words,
    };
    let implied: Vec<_> = implied.into_iter().map(OsString::from).collect();
    words.splice(..1, implied);
    words
}
