//! `rdmaproxy manual`: generates the manual pages and the shell completions from clap's description of the command
//! line.

use std::path::PathBuf;

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

use super::Cli;

/// Write the manual pages and the shell completions into a directory
#[derive(clap::Args)]
#[command(after_help = "Example:\n  sudo rdmaproxy manual /usr/local/share")]
pub struct Args {
    /// The directory in which to create man/, bash-completion/, zsh/ and fish/
    #[arg(value_name = "DIR")]
    share: PathBuf,
}

/// Writes the files, in the layout of `/usr/share`.
pub fn run(args: Args) -> anyhow::Result<()> {
    let directory = |name: &str| {
        let path = args.share.join(name);
        std::fs::create_dir_all(&path)
            .with_context(|| format!("cannot create {}", path.display()))?;
        anyhow::Ok(path)
    };
    clap_mangen::generate_to(Cli::command(), directory("man/man1")?)?;
    for (shell, place) in [
        (Shell::Bash, "bash-completion/completions"),
        (Shell::Zsh, "zsh/vendor-completions"),
        (Shell::Fish, "fish/vendor_completions.d"),
    ] {
        clap_complete::generate_to(shell, &mut Cli::command(), "rdmaproxy", directory(place)?)?;
    }
    Ok(())
}
