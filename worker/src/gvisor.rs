//! What a worker, the host process that serves a sandbox's RDMA calls, does differently for a gVisor sandbox.
//!
//! gVisor's kernel, the sentry, passes no ioctl on to a host device. So the sandbox's calls arrive through the tunnel:
//! as messages that our library in the sandbox writes to a node. On the systrap platform each program runs in a host
//! process, its stub, whose mappings the sentry controls.

use std::fs::File;
use std::path::Path;

use abi::tunnel::{MARKER_FILE, MARKER_LEN};
use anyhow::{Context, ensure};
use passthrough::gvisor::{self, GvisorConfig, Platform};
use proxycore::policy::{Feature, Policy};
use proxycore::schema::Driver;

use crate::mounts::{Mounts, create_file};
use crate::spec::{GvisorSupport, Spec};

/// Returns the spec's policy, less the features that cannot be made safe under gVisor if the sandbox is gVisor's.
pub fn effective_policy(spec: &Spec) -> Policy {
    let off: &[_] = match spec.gvisor {
        None => &[],
        // With on-demand paging the device would follow the stub's mappings, which the sentry drops and reuses
        // at any time.
        Some(GvisorSupport::Systrap { .. }) => &[Feature::OnDemandPaging],
        // Here the worker itself creates the context, and one with DEVX (mlx5's direct firmware commands) would keep
        // the worker's rights.
        Some(GvisorSupport::Queries { .. }) => &[Feature::OnDemandPaging, Feature::Devx],
    };
    let mut policy = spec.policy.clone();
    policy.features.0.retain(|feature| !off.contains(feature));
    policy
}

/// Describes a gVisor sandbox to [`passthrough::Processes`], or returns `None` for any other.
///
/// For systrap this also adds the marker file to `mounts`. A program maps that file, and the worker finds the
/// program's stub by that mapping.
pub fn describe_sandbox(spec: &Spec, mounts: &Mounts) -> anyhow::Result<Option<GvisorConfig>> {
    let platform = match &spec.gvisor {
        None => return Ok(None),
        Some(GvisorSupport::Queries { reason }) => Platform::Other(reason.clone()),
        Some(GvisorSupport::Systrap { memlock }) => {
            gvisor::check_kernel()?;
            let marker = create_file(&mounts.library, MARKER_FILE, &[])?;
            marker
                .set_len(MARKER_LEN)
                .context("cannot size the marker file")?;
            Platform::Systrap {
                marker,
                memlock: *memlock,
            }
        }
    };
    let network = spec
        .network
        .as_deref()
        .unwrap_or(Path::new("/proc/self/ns/net"));
    Ok(Some(GvisorConfig {
        network: File::open(network)
            .with_context(|| format!("cannot open {}", network.display()))?,
        platform,
        warn: |message| tracing::error!("{message}"),
    }))
}

/// Fails if the sandbox runs on systrap and the driver's schema, its allow-list of calls, does not say which memory a
/// queue pins. The worker must watch all pinned memory, since the sentry could otherwise reuse it.
pub fn check_driver(spec: &Spec, driver: &Driver) -> anyhow::Result<()> {
    ensure!(
        !matches!(spec.gvisor, Some(GvisorSupport::Systrap { .. })) || driver.sizes_its_buffers(),
        "rdmaproxy cannot tell which memory the {} driver pins for a queue, and so cannot keep it safe under \
         gVisor; use runc or crun, or a runsc that has --rdmaproxy",
        driver.name
    );
    Ok(())
}
