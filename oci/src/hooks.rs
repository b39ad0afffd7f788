//! The OCI hooks that the runtime runs as `rdmaproxy oci admit`, `created` and `stopped`.
//!
//! [`admit`] is for a container that gets a standing grant (a named set of RDMA devices, made beforehand by
//! `rdmaproxy grant create`) through the Container Device Interface. The other two are for a container that the
//! wrapper, `rdmaproxy runtime`, created. They find their work in the record in its shadow bundle, the wrapper's
//! rewritten copy of the bundle.

use std::io::Read;
use std::os::unix::process::parent_id;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use common::{NODES, logs};
use grants::holders::{self, Process};
use ocispec::admission::{self, Breach};
use ocispec::config::{self, Config};
use ocispec::host::HostRoot;
use serde::Deserialize;
use worker::conditions;
use worker::status::{Workload, waived};

use crate::netdevs::lender;
use crate::record::{AddressRestore, Mode};
use crate::runsc::{addresses, processes};
use crate::shadow::{self, Shadow};
use crate::{limits, pid_namespaces, preload};

/// The most bytes that are read from standard input. The state repeats the spec's annotations, and Go's JSON may
/// write one character as six.
const MAX_STATE_LEN: u64 = 6 * config::MAX_LEN;
/// How long `poststop` waits for the container's network interfaces (netdevs) to be moved back to the host, by the
/// helper process called the lender. After that it cleans up anyway.
const LENDER_TIMEOUT: Duration = Duration::from_secs(30);

/// The fields that we use of the state, which the runtime gives a hook on standard input.
#[derive(Deserialize)]
struct ContainerState {
    id: String,
    /// The container's first process, as the host numbers it.
    pid: u32,
    bundle: PathBuf,
}

impl ContainerState {
    fn read() -> anyhow::Result<ContainerState> {
        let input = std::io::stdin().lock().take(MAX_STATE_LEN);
        serde_json::from_reader(input)
            .context("this is a hook: it takes a container's state on standard input")
    }
}

/// Runs the `createRuntime` hook of the standing grant named `grant`. An error makes the runtime refuse the
/// container.
pub fn admit(grant: &str) -> anyhow::Result<()> {
    let state = ContainerState::read()?;
    let found = grants::find(grant)?;
    // Messages also go to the grant's log, since crun discards what a hook prints.
    let note = |text: &str| logs::note(grant, &format!("container {}: {text}", state.id));
    let warnings =
        admit_to(&found, &state).inspect_err(|error| note(&format!("refused: {error:#}")))?;
    warnings.iter().for_each(|warning| note(warning));
    Ok(())
}

/// Checks that the container may use the grant, applies its rdma cgroup limits, and keeps its image's preloaded
/// libraries. Returns the warnings to log.
fn admit_to(grant: &grants::Grant, state: &ContainerState) -> anyhow::Result<Vec<String>> {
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
        !holders::is_sentry(state.pid),
        "runsc cannot use a standing grant by itself; run it through rdmaproxy-runsc"
    );
    let host = HostRoot::at(None);
    let breaches = admission::breaches(&config, &host, &host.nodes(), conditions::kernel_gaps())?;
    admission::enforce(&breaches, &grant.waived)?;
    waived::record(&grant.manifest.instance, &breaches)?;
    limits::apply(&limits::of(&config)?, state.pid)?;
    preload::keep_image_entries(&config, &state.bundle, state.pid)?;
    pid_namespaces::record(Process::of(state.pid)?)?;
    Workload::of(&config).record(&grant.manifest.instance);
    Ok(breaches.iter().map(Breach::warning).collect())
}

/// Runs the wrapper's `createRuntime` hook, for the container whose shadow bundle is `name`. As far as its record asks
/// for each, this registers the container as a process that keeps its grant alive, records its pid namespace, applies
/// its rdma cgroup limits, moves its netdevs in, and prepares to restore the addresses that runsc will take.
pub fn created(name: &str) -> anyhow::Result<()> {
    let (shadow, state) = (Shadow::named(name)?, ContainerState::read()?);
    let set_up = || {
        let mut record = shadow.required_record()?;
        let container = Process::of(state.pid)?;
        if let Some(grant) = &record.holds {
            holders::add(grant, container)?;
        }
        if record.mode == Mode::Proxy {
            pid_namespaces::record(container)?;
        }
        limits::apply(&record.limits, state.pid)?;
        let mut network = PathBuf::from(format!("/proc/{}/ns/net", state.pid));
        if let Some(sandbox) = &mut record.sandbox {
            // With `--network=none`, runsc's process is not in the namespace that the spec names.
            network = sandbox.network.get_or_insert(network).clone();
        }
        if !record.netdevs.is_empty() {
            record.lender = lender::start(name, container, &network, &record.netdevs)?;
        }
        if let Some(AddressRestore::AtStart { gofer }) = &mut record.addresses {
            *gofer = processes::find_gofer();
        }
        shadow.write_record(&record)?;
        if let Some(AddressRestore::AfterHooks) = record.addresses {
            addresses::start_helper(&shadow, parent_id(), processes::find_gofer())?;
        }
        anyhow::Ok(())
    };
    set_up().inspect_err(|error| logs::note(name, &format!("{error:#}")))
}

/// Runs the wrapper's `poststop` hook, for the container whose shadow bundle is `name`: removes its tc filters, waits
/// for its netdevs to return to the host, and removes the bundle. The worker, which serves the container's RDMA calls,
/// ends and the netdevs return even if this hook never runs.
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
            lender.ends_within(Some(LENDER_TIMEOUT));
        }
    }
    shadow.remove()?;
    pid_namespaces::sweep()?;
    shadow::sweep()
}
