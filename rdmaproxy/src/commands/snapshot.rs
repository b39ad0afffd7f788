//! `rdmaproxy snapshot`: archives the parts of sysfs that rdmaproxy reads. Other commands take the archive as
//! `--sysfs-root`, so a machine's layout can be reproduced elsewhere.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use sysfsfs::Sysfs;

/// Capture the RDMA, PCI and NUMA parts of /sys, for a bug report
///
/// The capture holds no host name and no serial numbers. Its GUIDs, GIDs and MAC addresses are
/// made up.
#[derive(clap::Args)]
#[command(after_help = "Example:
  rdmaproxy snapshot node7.tar.gz
  rdmaproxy topology --sysfs-root node7.tar.gz")]
pub struct Args {
    /// The .tar.gz file to create, or - for standard output
    #[arg(default_value = "rdmaproxy-snapshot.tar.gz")]
    file: PathBuf,
    /// Keep the true GUIDs, GIDs (which hold IP addresses) and MAC addresses
    #[arg(long)]
    keep_addresses: bool,
    /// Read a capture (a directory or .tar.gz that holds sys/) instead of this machine
    #[arg(long, value_name = "ROOT")]
    sysfs_root: Option<PathBuf>,
}

/// Builds the archive in memory, and writes it to a new file or to standard output.
pub fn run(args: Args) -> anyhow::Result<()> {
    let sysfs = Sysfs::at_or_host(args.sysfs_root.as_deref())?;
    let mut archive = Vec::new();
    sysfs.write_snapshot(&mut archive, args.keep_addresses)?;
    if args.file == Path::new("-") {
        let mut stdout = io::stdout();
        ensure!(
            !stdout.is_terminal(),
            "the snapshot is binary: redirect it, or name a file"
        );
        return stdout
            .write_all(&archive)
            .and_then(|()| stdout.flush())
            .context("cannot write the snapshot");
    }
    match write_new_file(&args.file, &archive) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            bail!("{:?} exists: remove it, or name another file", args.file)
        }
        result => result.with_context(|| format!("cannot write {:?}", args.file))?,
    }
    let addresses = if args.keep_addresses {
        "true"
    } else {
        "made-up"
    };
    eprintln!("Wrote {:?}, with {addresses} addresses.", args.file);
    Ok(())
}

/// Writes a file that must not exist yet, and removes it again if the write fails.
fn write_new_file(path: &Path, content: &[u8]) -> io::Result<()> {
    File::create_new(path)?.write_all(content).inspect_err(|_| {
        fs::remove_file(path).ok();
    })
}
