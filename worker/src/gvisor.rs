//! What a worker, the host process that serves a sandbox's RDMA calls, does differently for a gVisor sandbox.
//!
//! gVisor's kernel, the sentry, passes no ioctl on to a host device. So the sandbox's calls arrive through the tunnel:
//! as messages that our library in the sandbox writes to a node. On the systrap platform each program runs in a host
//! process, its stub, whose mappings the sentry controls.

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

/// If the sandbox runs on systrap, adds the marker file to `mounts`, and returns its device and inode number. A program
/// maps that file, and the program's stub is found by that mapping.
pub fn create_marker(spec: &Spec, mounts: &Mounts) -> anyhow::Result<Option<(u64, u64)>> {
    if !matches!(spec.gvisor, Some(GvisorSupport::Systrap { .. })) {
        return Ok(None);
    }
    gvisor::check_kernel()?;
    let marker = create_file(&mounts.library, MARKER_FILE, &[])?;
    marker
        .set_len(MARKER_LEN)
        .context("cannot size the marker file")?;
    Ok(Some(passthrough::file_id(marker)?))
}

/// Describes a gVisor sandbox to [`passthrough::Processes`], or returns `None` for any other. `marker` is what
/// [`create_marker`] returned.
pub fn describe_sandbox(spec: &Spec, marker: Option<(u64, u64)>) -> Option<GvisorConfig> {
    let platform = match spec.gvisor.as_ref()? {
        GvisorSupport::Queries { reason } => Platform::Other(reason.clone()),
        GvisorSupport::Systrap { .. } => Platform::Systrap { marker: marker? },
    };
    Some(GvisorConfig {
        platform,
        warn: |message| tracing::error!("{message}"),
    })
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
