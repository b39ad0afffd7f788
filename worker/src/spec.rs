//! What a worker is asked to serve, and what it then serves.

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;

use proxycore::policy::Policy;
use serde::{Deserialize, Serialize};

use crate::backing::{Backend, host_backing};

/// What a worker is to serve. The worker inherits it by `fork`.
#[derive(Clone, Debug)]
pub struct Spec {
    /// The grant's name in logs and in `status`.
    pub grant: String,
    /// Unique to this worker, and the source of each of its mounts.
    pub instance: String,
    /// None means all.
    pub devices: Vec<String>,
    pub policy: Policy,
    pub filter: SeccompSource,
    /// Whether we write the sandbox's seccomp filter, which then hides RDMA netlink unless the policy shows it.
    pub writes_filter: bool,
    pub trace: bool,
    /// A capture to serve in place of the host's `/sys`.
    pub sysfs_root: Option<PathBuf>,
    pub sysfs_only: bool,
    /// The network namespace in which to look for the devices, if not the worker's own.
    pub network: Option<PathBuf>,
    /// Set if the sandbox is gVisor's, whose calls arrive through the tunnel.
    pub gvisor: Option<Gvisor>,
    /// Opens what stands behind each device: the host's node, or in tests a model.
    pub backend: Backend,
}

/// What a worker can do for a gVisor sandbox.
#[derive(Clone, Debug)]
pub enum Gvisor {
    /// Everything, through delegates in the systrap platform's stub processes.
    Systrap {
        /// The `RLIMIT_MEMLOCK` of each program, unless the policy sets `pinned_bytes`. `None` is no limit.
        memlock: Option<u64>,
    },
    /// Discovery and queries. `reason` tells the user why no data can move, and what to change.
    Queries { reason: String },
}

impl Spec {
    pub fn new(grant: String, devices: Vec<String>, policy: Policy, filter: SeccompSource) -> Spec {
        let instance = format!("rdmaproxy-{:016x}", RandomState::new().hash_one(0));
        Spec {
            grant,
            instance,
            devices,
            policy,
            filter,
            writes_filter: filter == SeccompSource::Exec,
            trace: false,
            sysfs_root: None,
            sysfs_only: false,
            network: None,
            gvisor: None,
            backend: host_backing,
        }
    }
}

/// Who sees to it that the sandbox is denied `pidfd_getfd`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SeccompSource {
    /// We added the rule, or a hook found it in the spec.
    Verified,
    /// The worker, which reads a container's spec at its first open.
    #[default]
    CheckedAtOpen,
    /// `rdmaproxy exec`, which adds the rule but leaves its command in the host's pid namespace and cgroup.
    Exec,
    /// The operator, who runs programs against a manual mount.
    Manual,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub version: u32,
    pub instance: String,
    pub worker_pid: u32,
    pub devices: Vec<String>,
    pub nodes: Vec<NodeNumber>,
    /// The directories of the view to bind over a Linux sysfs, and over runsc's; relative to `/sys`.
    pub covers: Vec<PathBuf>,
    pub runsc_covers: Vec<PathBuf>,
    /// Whether the policy leaves a sandbox RDMA netlink.
    #[serde(default)]
    pub shows_netlink: bool,
}

impl Manifest {
    pub const VERSION: u32 = 1;
}

/// One of our nodes in `/dev/infiniband`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeNumber {
    pub name: String,
    pub major: u32,
    pub minor: u32,
}
