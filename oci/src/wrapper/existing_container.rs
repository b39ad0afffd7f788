//! Handles the runtime's commands on a container that the wrapper, `rdmaproxy runtime`, created earlier, such as
//! `start`, `exec` and `update`.

use std::path::Path;

use ocispec::config::Config;

use super::checkpoint::{check_checkpoint, check_restore};
use crate::command_line::CommandLine;
use crate::preload;
use crate::record::{AddressRestore, ContainerRecord, Mode};
use crate::runsc::{addresses, native};
use crate::shadow::Shadow;

/// The names of the option of `exec` that gives the process, as a JSON file.
const PROCESS: &[&str] = &["process", "p"];
/// The names of the option of `update` that gives the resources, as a JSON file or `-` for standard input.
const RESOURCES: &[&str] = &["resources", "r"];

/// Edits `line` for the container that `record` describes, and does what must precede the command. Edited input files
/// go in `shadow`, the wrapper's own bundle for the container. Every command gets the global flags with which the
/// container was created.
pub fn prepare_command(
    line: &mut CommandLine,
    shadow: &Shadow,
    mut record: ContainerRecord,
) -> anyhow::Result<()> {
    if record.mode == Mode::Native {
        line.add_global(native::FLAG);
    }
    for flag in &record.flags {
        line.add_global(flag);
    }
    check_restore(line, record.mode)?;
    match (line.command(), record.addresses) {
        (Some("checkpoint"), _) => {
            let sandbox = record.sandbox.as_ref();
            check_checkpoint(sandbox.map_or(&shadow.name, |sandbox| &sandbox.root))?;
        }
        (Some("update"), _) if record.sandbox.is_none() => drop_device_rules(line, shadow)?,
        (Some("start" | "restore"), Some(AddressRestore::AtStart { gofer })) => {
            addresses::start_helper(shadow, std::process::id(), gofer)?;
            record.addresses = Some(AddressRestore::Started);
            shadow.write_record(&record)?;
        }
        _ => {}
    }
    // An engine builds the process of an `exec` from its own copy of the spec, which lacks our variables.
    let is_exec = line.command() == Some("exec") && record.mode.has_devices();
    if let Some(path) = line.option(PROCESS).filter(|_| is_exec) {
        let mut process = Config::read(&path)?;
        let preloads = record.mode != Mode::Native;
        preload::set_variables(process.list_mut("/env")?, &record.devices, preloads);
        line.set_option(PROCESS, shadow.write_input(&process)?);
    }
    Ok(())
}

/// Gives an `update` a copy of its resources without the device rules. An engine builds those from its own copy of the
/// spec, so they allow the host's device nodes and not the proxy's. crun would apply them; runc ignores them.
fn drop_device_rules(line: &mut CommandLine, shadow: &Shadow) -> anyhow::Result<()> {
    let Some(path) = line.option(RESOURCES) else {
        return Ok(());
    };
    let mut resources = match path == Path::new("-") {
        true => Config::read_from(std::io::stdin(), "standard input")?,
        false => Config::read(&path)?,
    };
    if let Some(keys) = resources.0.as_object_mut() {
        keys.retain(|key, _| !key.eq_ignore_ascii_case("devices"));
    }
    line.set_option(RESOURCES, shadow.write_input(&resources)?);
    Ok(())
}
