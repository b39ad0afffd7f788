//! `rdmaproxy oci`: previews what `rdmaproxy runtime`, the wrapper around runc, crun or runsc, does to a bundle,
//! and prints seccomp profiles. Its hidden subcommands are the OCI hooks, which a container runtime calls.

use std::ffi::OsString;
use std::path::PathBuf;

use oci::command_line::CommandLine;
use oci::hooks;
use oci::runsc::nodev;
use oci::wrapper::Wrapper;
use ocispec::config::Config;
use ocispec::host::HostRoot;
use ocispec::seccomp;
use serde_json::Value;

use super::runtime::RuntimeOptions;

/// The seccomp profile that the packages install.
const DEFAULT_PROFILE: &str = include_str!("../../../packaging/seccomp/rdmaproxy.json");

/// Inspect OCI bundles and seccomp profiles
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rdmaproxy oci rewrite ./bundle")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print, as JSON, what `rdmaproxy runtime` would do with a bundle. Nothing is started or changed
    #[command(
        after_help = "Example:\n  rdmaproxy oci rewrite --runtime runsc ./bundle -- --platform=kvm"
    )]
    Rewrite {
        /// A bundle's directory, or a spec's file
        #[arg(default_value = ".")]
        bundle: PathBuf,
        #[command(flatten)]
        options: RuntimeOptions,
        /// Judge by the sys/ and dev/ in this directory, instead of this machine's
        #[arg(long, value_name = "ROOT")]
        sysfs_root: Option<PathBuf>,
        /// The runtime's global flags
        #[arg(last = true)]
        flags: Vec<OsString>,
    },
    /// Print a seccomp profile that a standing grant admits on this host
    #[command(after_help = "Examples:
  rdmaproxy oci seccomp > rdmaproxy.json
  rdmaproxy oci seccomp /usr/share/containers/seccomp.json > rdmaproxy.json")]
    Seccomp {
        /// Print this profile, less what a container must not call, instead of rdmaproxy's own
        base: Option<PathBuf>,
        /// Add the rules that a kernel without mseal (before Linux 6.10) needs, even if this one has it
        #[arg(long)]
        without_mseal: bool,
    },
    /// The createRuntime hook of a standing grant: refuse a container that would break isolation
    #[command(hide = true)]
    Admit { grant: String },
    /// The createRuntime hook of the wrapper: finish setting up a container
    #[command(hide = true)]
    Created {
        #[arg(allow_hyphen_values = true)]
        container: String,
    },
    /// The poststop hook of the wrapper: clean up after a container
    #[command(hide = true)]
    Stopped {
        #[arg(allow_hyphen_values = true)]
        container: String,
    },
    /// The createContainer hook under runsc: make the container's other mounts nodev
    #[command(hide = true)]
    Nodev {
        root: PathBuf,
        exceptions: Vec<PathBuf>,
    },
}

/// Runs the subcommand or hook.
pub fn run(args: Args) -> anyhow::Result<()> {
    match args.action {
        Action::Rewrite {
            bundle,
            options,
            sysfs_root,
            flags,
        } => {
            let line = create_command_line(bundle, flags)?;
            print_json(&Wrapper::new(options.into(), HostRoot::at(sysfs_root), line)?.preview()?)
        }
        Action::Seccomp {
            base,
            without_mseal,
        } => {
            let mut profile = match &base {
                Some(base) => Config::read(base)?.0,
                None => serde_json::from_str(DEFAULT_PROFILE)?,
            };
            let denials = seccomp::Denials {
                // rdmaproxy's own profile denies that already.
                netlink: base.is_some(),
                low_addresses: without_mseal || !passthrough::has_mseal(),
            };
            seccomp::confine(&mut profile, denials)?;
            print_json(&profile)
        }
        Action::Admit { grant } => hooks::admit(&grant),
        Action::Created { container } => hooks::created(&container),
        Action::Stopped { container } => hooks::stopped(&container),
        Action::Nodev { root, exceptions } => nodev::apply(&root, &exceptions),
    }
}

/// Returns the command line with which an engine would have a runtime create a container from `bundle`, a directory
/// or a spec's file. `words` are the runtime's global flags.
fn create_command_line(bundle: PathBuf, mut words: Vec<OsString>) -> anyhow::Result<CommandLine> {
    words.extend(["create", "ID"].map(OsString::from));
    let mut line = CommandLine { words };
    let mut bundle = std::path::absolute(bundle)?;
    if bundle.is_file() {
        line.set_option(&["config"], &bundle);
        bundle.pop();
    }
    line.set_option(&["bundle"], bundle);
    Ok(line)
}

fn print_json(value: &Value) -> anyhow::Result<()> {
    super::print(&format!("{value:#}\n"))
}
