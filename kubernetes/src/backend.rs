//! The interface through which the plugin starts and ends grants.
//!
//! A grant is a set of RDMA devices and a policy, served by one worker process. `standing_backend.rs` has the real
//! implementation. The tests have a fake, so that they need neither root nor the kernel's support for user-space
//! devices (CUSE).

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use proxycore::policy::Policy;
use worker::status::origin::Configured;

use crate::allocation::ContainerName;
use crate::api::ContainerAllocateResponse;

/// The devices and the policy that a container is entitled to, from which its grant is started.
pub struct Entitlement {
    /// The names of the RDMA devices, such as `mlx5_0`.
    pub devices: BTreeSet<String>,
    /// The policy that the worker enforces.
    pub policy: Policy,
    /// The name of the resource that the policy comes from.
    pub resource: String,
}

/// A grant that the plugin has started.
pub struct GrantInfo {
    /// The grant's name, as `rdmaproxy grant list` shows it.
    pub name: String,
    /// The directory on the node that holds the grant's mounts.
    pub directory: PathBuf,
    /// The names of the grant's RDMA devices.
    pub devices: Vec<String>,
}

/// Starts and ends the plugin's grants, and describes them to the container runtime.
pub trait GrantBackend: Send {
    /// Fails if no grant with this policy could start on this node, whatever its devices.
    fn check_node(&self, policy: &Policy) -> anyhow::Result<()>;

    /// Lists the grants that this or an earlier run of the plugin has started and not ended.
    fn list(&self) -> anyhow::Result<Vec<GrantInfo>>;

    /// Starts a grant called `name`. `container` is its future user, if the kubelet has named one yet.
    fn start(
        &mut self,
        name: String,
        container: Option<&ContainerName>,
        entitlement: Entitlement,
    ) -> anyhow::Result<GrantInfo>;

    /// Records, for `rdmaproxy status`, what policy each grant's resource has now. `policies` has them by the
    /// resource's name.
    fn report_policies(&mut self, policies: BTreeMap<String, Configured>);

    /// Ends a grant. Containers that already use it keep its worker until they exit.
    fn end(&mut self, name: &str) -> anyhow::Result<()>;

    /// Makes `grant` available under `allocation`, the name of what the kubelet handed to one container, and returns
    /// what a runtime must add to the container.
    ///
    /// The result does not name the grant, so it stays valid when the allocation gets another. Its paths lead through
    /// `link`, a symbolic link to the grant's directory.
    fn publish(
        &mut self,
        grant: &str,
        allocation: &str,
        link: &Path,
    ) -> anyhow::Result<ContainerAllocateResponse>;

    /// Removes whatever [`Self::publish`] wrote for `allocation`.
    fn withdraw(&mut self, allocation: &str);
}
