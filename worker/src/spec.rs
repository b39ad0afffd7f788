//! What a worker, the host process behind a sandbox's devices, is asked to serve: a grant (some of the host's RDMA
//! devices and a policy), and the kind of sandbox that will use it.

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;

use proxycore::policy::{Policy, Resource};
use serde::{Deserialize, Serialize};

use crate::status::Workload;
use crate::status::origin::PolicySource;

/// The settings of one worker, which inherits them by `fork`.
#[derive(Clone, Debug)]
pub struct Spec {
    /// The grant's name in logs and in `rdmaproxy status`.
    pub grant: String,
    /// A random id for this worker. It names the status socket, and is the source of each of the worker's mounts.
    pub instance: String,
    /// The devices to grant. Empty grants every device.
    pub devices: Vec<String>,
    /// The grant's limits, features and isolation level.
    pub policy: Policy,
    /// What the policy was read from, so that `rdmaproxy status` can tell whether that has changed.
    pub policy_source: Option<PolicySource>,
    /// Who uses the grant, for `rdmaproxy status`.
    pub workload: Workload,
    /// Who makes sure that the sandbox has a seccomp filter that denies `pidfd_getfd`.
    pub seccomp_source: SeccompSource,
    /// Whether rdmaproxy writes the sandbox's seccomp filter. If so, the filter also denies RDMA netlink, unless
    /// the policy allows that.
    pub writes_filter: bool,
    /// Whether to log every call, as `--trace` asks.
    pub trace: bool,
    /// The root of a saved copy of a sysfs tree, to serve in place of the host's `/sys`.
    pub sysfs_root: Option<PathBuf>,
    /// Whether to serve only the filtered sysfs, and no device nodes.
    pub sysfs_only: bool,
    /// The path of the network namespace in which to look for the devices, if not the worker's own. Its addresses
    /// then count as every caller's.
    pub network: Option<PathBuf>,
    /// What the worker supports in a gVisor sandbox. `None` for a sandbox that runs on the host's kernel.
    pub gvisor: Option<GvisorSupport>,
}

impl Spec {
    /// Makes a spec with a new instance id, to serve the host's own devices to a sandbox on the host's kernel.
    pub fn new(
        grant: String,
        devices: Vec<String>,
        policy: Policy,
        seccomp_source: SeccompSource,
    ) -> Spec {
        let instance = format!("rdmaproxy-{:016x}", RandomState::new().hash_one(0));
        Spec {
            grant,
            instance,
            devices,
            policy,
            policy_source: None,
            workload: Workload::default(),
            seccomp_source,
            writes_filter: seccomp_source == SeccompSource::Exec,
            trace: false,
            sysfs_root: None,
            sysfs_only: false,
            network: None,
            gvisor: None,
        }
    }

    /// The `RLIMIT_MEMLOCK` with which the sandbox's memory is pinned, or `None` for that of each program. A gVisor
    /// program's own is known only to gVisor.
    pub(crate) fn delegate_memlock(&self) -> Option<u64> {
        let of_gvisor = match self.gvisor {
            Some(GvisorSupport::Systrap { memlock }) => {
                Some(memlock.unwrap_or(libc::RLIM_INFINITY))
            }
            _ => None,
        };
        self.policy
            .limits
            .explicit(Resource::PinnedBytes)
            .or(of_gvisor)
    }
}

/// How much of RDMA a worker can offer a gVisor sandbox. That depends on how runsc runs the sandbox's programs.
#[derive(Clone, Debug)]
pub enum GvisorSupport {
    /// Data transfer too. On the systrap platform each program runs in a host process (a stub), in which the worker
    /// can have queues mapped and memory registered.
    Systrap {
        /// The `RLIMIT_MEMLOCK` of each program, unless the policy sets `pinned_bytes`. `None` is no limit.
        memlock: Option<u64>,
    },
    /// Discovery and queries only.
    Queries {
        /// The message that tells the user why no data can move, and what to change.
        reason: String,
    },
}

/// Who makes sure that the sandbox's seccomp filter denies `pidfd_getfd`. With that call a program could take the
/// host's device file from its delegate, the task in its address space that makes calls for the worker.
///
/// The record of a standing grant, a named one that outlasts its containers, stores this value, so the variants' names
/// are a stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SeccompSource {
    /// The runtime wrapper adds the rule to the container's OCI spec, or the CDI hook checks that it is there.
    Verified,
    /// The worker checks a container's OCI spec when the container first opens a device.
    #[default]
    CheckedAtOpen,
    /// `rdmaproxy exec` adds the rule, but leaves its command in the host's pid namespace and cgroup.
    Exec,
    /// Nothing is checked: the operator runs programs against `rdmaproxy mount`, and must confine them.
    Manual,
}
