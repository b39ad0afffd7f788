//! What a runtime calls back for, with the container's state on standard input.

use std::io::Read;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use common::{NODES, logs};
use grants::holders::{self, Process};
use ocispec::admission;
use ocispec::config::{self, Config};
use ocispec::host::HostRoot;
use serde::Deserialize;

use crate::runsc::addresses::{self, Stage};
use crate::shadow::{self, Shadow};
use crate::{limits, netdevs, preload};

/// The state repeats the spec's annotations, and Go may write one character as six.
const MAX_STATE_LEN: u64 = 6 * config::MAX_LEN;
const GIVING_BACK_SECONDS: i64 = 30;

#[derive(Deserialize)]
struct State {
    id: String,
    pid: u32,
    bundle: PathBuf,
}

impl State {
    fn read() -> anyhow::Result<State> {
        let input = std::io::stdin().lock().take(MAX_STATE_LEN);
        serde_json::from_reader(input)
            .context("this is a hook: it takes a container's state on standard input")
    }
}

/// `createRuntime`, for a container that has a standing grant by CDI.
pub fn admit(grant: &str) -> anyhow::Result<()> {
    let state = State::read()?;
    let found = grants::find(grant)?;
    // crun shows nobody what a hook prints.
    let note = |text: &str| logs::note(grant, &format!("container {}: {text}", state.id));
    let warnings =
        admit_to(&found, &state).inspect_err(|error| note(&format!("refused: {error:#}")))?;
    warnings.iter().for_each(|warning| note(warning));
    Ok(())
}

fn admit_to(grant: &grants::Grant, state: &State) -> anyhow::Result<Vec<String>> {
    let name = &grant.name;
    ensure!(
        grant.is_alive(),
        "the worker of the grant {name} has ended; run `rdmaproxy grant create {name}` again"
    );
    let config = Config::read(&state.bundle.join(config::FILE_NAME))?;
    let mounts = config.mounts()?;
    let on_nodes = mounts
        .iter()
        .rfind(|mount| config::destination(mount).starts_with(NODES));
    ensure!(
        on_nodes.and_then(config::bind_source) == Some(&grant.served.nodes()),
        "another mount hides the {NODES} of the grant {name}; remove it, and put all of a container's devices in one grant"
    );
    ensure!(
        !is_runsc(state.pid),
        "runsc cannot use a standing grant; list the device's node, and run it through rdmaproxy-runsc"
    );
    let host = HostRoot::at(None);
    let warnings = admission::judge(
        admission::breaches(&config, &host, &host.nodes())?,
        grant.isolation,
    )?;
    limits::apply(&limits::of(&config)?, state.pid)?;
    preload::keep_image_entries(&config, &state.bundle, state.pid)?;
    Ok(warnings)
}

/// No program of the container has run yet, so the name is the runtime's own.
fn is_runsc(pid: u32) -> bool {
    std::fs::read(Path::new("/proc").join(pid.to_string()).join("cmdline"))
        .is_ok_and(|words| words.starts_with(b"runsc-sandbox\0"))
}

/// `createRuntime`, for a container of the wrapper's.
pub fn created(name: &str) -> anyhow::Result<()> {
    let (shadow, state) = (Shadow::named(name)?, State::read()?);
    let set_up = || {
        let mut record = shadow
            .record()?
            .context("the wrapper has no record of this container")?;
        let container = Process::of(state.pid)?;
        if let Some(grant) = &record.holds {
            holders::add(grant, container)?;
        }
        limits::apply(&record.limits, state.pid)?;
        let mut network = PathBuf::from(format!("/proc/{}/ns/net", state.pid));
        if let Some(sandbox) = &mut record.sandbox {
            // With `--network=none`, runsc's process is not in the namespace that the spec names.
            network = sandbox.network.get_or_insert(network).clone();
        }
        if !record.netdevs.is_empty() {
            record.lender = netdevs::start_lender(name, container, &network, &record.netdevs)?;
        }
        if let Some(Stage::AtStart { gofer }) = &mut record.addresses {
            *gofer = addresses::find_gofer();
        }
        shadow.write_record(&record)?;
        if let Some(Stage::AfterHooks) = record.addresses {
            addresses::start_keeping(&shadow, parent_id(), addresses::find_gofer())?;
        }
        anyhow::Ok(())
    };
    set_up().inspect_err(|error| logs::note(name, &format!("{error:#}")))
}

/// `poststop`, for the same. The worker and the netdevs do not depend on its being run.
pub fn stopped(name: &str) -> anyhow::Result<()> {
    let shadow = Shadow::named(name)?;
    if let Some(record) = shadow.record()? {
        let sandbox = record.sandbox.filter(|_| record.addresses.is_some());
        if let Some(network) = sandbox.and_then(|sandbox| sandbox.network)
            && let Err(error) = addresses::remove_filters(name, &network)
        {
            logs::note(name, &format!("cannot remove the tc filters: {error:#}"));
        }
        if let Some(lender) = record.lender {
            lender.wait_at_most(GIVING_BACK_SECONDS);
        }
    }
    shadow.remove()?;
    shadow::sweep()
}
