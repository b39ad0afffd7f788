//! Refuses to checkpoint or restore a gVisor sandbox that uses our proxy. The state of its RDMA devices is in the
//! host's kernel, where runsc can neither save nor restore it.

use anyhow::ensure;

use crate::command_line::CommandLine;
use crate::record::{ContainerRecord, Mode};
use crate::shadow::{self, Shadow};

/// Fails if any container of a sandbox uses our proxy, since runsc saves the whole sandbox. `root` names the sandbox's
/// first container, by its shadow bundle (the wrapper's copy of its bundle).
pub fn check_checkpoint(root: &str) -> anyhow::Result<()> {
    let is_in_it = |shadow: &Shadow, record: &ContainerRecord| {
        shadow.name == root || (record.sandbox.as_ref()).is_some_and(|sandbox| sandbox.root == root)
    };
    ensure!(
        !shadow::all()?
            .any(|(shadow, record)| record.mode == Mode::Tunnel && is_in_it(&shadow, &record)),
        "runsc cannot checkpoint a sandbox with RDMA devices: their state is in the host's kernel; \
         delete the containers that have them first"
    );
    Ok(())
}

/// Fails if the command is `restore`, and the container's `mode` is [`Mode::Tunnel`]: our proxy under runsc.
pub fn check_restore(line: &CommandLine, mode: Mode) -> anyhow::Result<()> {
    ensure!(
        line.command() != Some("restore") || mode != Mode::Tunnel,
        "runsc cannot restore a container with RDMA devices: their state is in no checkpoint; start it anew"
    );
    Ok(())
}
