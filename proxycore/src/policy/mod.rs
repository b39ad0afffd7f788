//! A policy: which features a sandbox may use, and how much of each resource. A grant is a policy
//! together with some devices, and the tenant is whoever controls the sandbox.

mod parse;
mod size;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Errno, Failure};

pub use parse::PolicyError;
pub use size::{UNLIMITED, show_size};

/// The policy of one grant.
///
/// Its serde form is for passing between our own processes. What users write is read by
/// [`Policy::from_toml`] and [`Policy::from_keys`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// What to do when the host cannot provide full isolation.
    pub isolation: Isolation,
    /// The conditions that `waive` names. [`Policy::waived`] also takes `isolation` into account.
    #[serde(default)]
    pub waive: BTreeSet<Condition>,
    /// Whether the sandbox sees its devices numbered from 0, in PCI order, and not under the host's names.
    #[serde(default)]
    pub stable_names: bool,
    /// The `[limits]` table.
    pub limits: Limits,
    /// The `[features]` table.
    pub features: Features,
}

impl Policy {
    /// The conditions that need not be met.
    pub fn waived(&self) -> BTreeSet<Condition> {
        self.isolation.waived(&self.waive)
    }

    /// The keys whose effect differs between two policies. A limit that is set to its default is no difference.
    pub fn differences(&self, other: &Policy) -> Vec<&'static str> {
        let top = [
            ("isolation", self.isolation != other.isolation),
            (
                "waive",
                self.isolation == other.isolation && self.waived() != other.waived(),
            ),
            ("stable_names", self.stable_names != other.stable_names),
        ];
        let limits = (Resource::ALL.iter()).map(|it| {
            (
                it.key(),
                self.limits.in_force(*it) != other.limits.in_force(*it),
            )
        });
        let features = (Feature::ALL.iter())
            .map(|it| (it.key(), self.features.has(*it) != other.features.has(*it)));
        let all = top.into_iter().chain(limits).chain(features);
        all.filter_map(|(key, differs)| differs.then_some(key))
            .collect()
    }
}

/// What to do when a [`Condition`] is not met.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Isolation {
    /// Refuse the grant or the container, unless the policy waives that condition by name.
    #[default]
    Strict,
    /// Report the condition, and run the sandbox anyway.
    BestEffort,
}

impl Isolation {
    /// The conditions that need not be met at this level, in a policy that waives `named`.
    pub fn waived(self, named: &BTreeSet<Condition>) -> BTreeSet<Condition> {
        match self {
            Isolation::Strict => named.clone(),
            Isolation::BestEffort => Condition::ALL.iter().copied().collect(),
        }
    }

    /// The level's spelling in a policy file.
    pub const fn key(self) -> &'static str {
        match self {
            Isolation::Strict => "strict",
            Isolation::BestEffort => "best-effort",
        }
    }
}

/// Defines an enum whose variants are the keys of one table of the policy file, or the words of one list.
macro_rules! keyed {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $key:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $name {
            $($(#[$variant_doc])* #[serde(rename = $key)] $variant,)*
        }

        impl $name {
            /// Every variant, in the order of declaration.
            pub const ALL: &[$name] = &[$($name::$variant),*];

            /// The key's spelling in a policy file.
            pub const fn key(self) -> &'static str {
                match self {
                    $($name::$variant => $key,)*
                }
            }

            /// Looks a variant up by its spelling in a policy file.
            pub fn by_key(key: &str) -> Option<$name> {
                Self::ALL.iter().copied().find(|known| known.key() == key)
            }
        }
    };
}

keyed! {
    /// Something whose use by a grant is counted and limited: a key of `[limits]`.
    Resource {
        /// Bytes of the tenant's memory that the kernel pins, counted in whole pages.
        PinnedBytes = "pinned_bytes",
        /// Queue pairs.
        Qps = "qps",
        /// Completion queues.
        Cqs = "cqs",
        /// Memory regions.
        Mrs = "mrs",
        /// Protection domains.
        Pds = "pds",
        /// Shared receive queues.
        Srqs = "srqs",
        /// Address handles.
        Ahs = "ahs",
        /// Objects made through DEVX, mlx5's interface for sending commands to the firmware.
        DevxObjects = "devx_objects",
        /// Every kind of kernel object that has no key of its own.
        OtherObjects = "other_objects",
        /// rdma_cm ids, and their multicast memberships.
        CmIds = "cm_ids",
        /// Opens of the grant's device nodes.
        OpenFiles = "open_files",
        /// Delegates: the tasks that make calls in the tenant's address spaces.
        Delegates = "delegates",
    }
}

keyed! {
    /// Something that a policy can switch on or off: a key of `[features]`.
    Feature {
        /// mlx5's DEVX interface, which sends commands to the firmware.
        Devx = "devx",
        /// Raw packet QPs, and other ways to send under an address or QP number of one's choice.
        RawPacket = "raw_packet",
        /// Rules that decide where a port's packets go.
        FlowSteering = "flow_steering",
        /// Registering and exporting dma-bufs, as for GPU memory.
        DmaBuf = "dma_buf",
        /// mlx5's direct path between a NIC and a GPU.
        DataDirect = "data_direct",
        /// Allocating the memory on the NIC.
        DeviceMemory = "device_memory",
        /// Regions whose pages are faulted in by the device, and not pinned.
        OnDemandPaging = "on_demand_paging",
        /// The connection manager's node, `rdma_cm`.
        RdmaCm = "rdma_cm",
        /// Port counters, as in the sandbox's sysfs. On a shared port they show other tenants'
        /// traffic.
        Counters = "counters",
        /// The host's RDMA netlink, which lists every device and every tenant's objects.
        RdmaNetlink = "rdma_netlink",
    }
}

keyed! {
    /// Something that strict isolation depends on, and that a policy can waive: a word in `waive`.
    Condition {
        /// The sandbox cannot replace a window, the memory from which the kernel reads its checked calls.
        WindowGuard = "window_guard",
        /// The sandbox cannot write a window through `/dev/udmabuf`.
        Udmabuf = "udmabuf",
        /// The sandbox cannot call `pidfd_getfd`, which could take the host's device file.
        PidfdGetfd = "pidfd_getfd",
        /// The sandbox shares its pid namespace with no process that is outside its seccomp filter.
        PidNamespace = "pid_namespace",
        /// The sandbox cannot open the host's own RDMA nodes.
        HostNodes = "host_nodes",
        /// The sandbox has no capability on the host that gets past any proxy.
        Capabilities = "capabilities",
        /// No mount of the sandbox puts the host's sysfs over the filtered one.
        SysfsMounts = "sysfs_mounts",
        /// The container's OCI spec can be read, so that the other conditions can be checked.
        ReadableSpec = "readable_spec",
    }
}

impl Resource {
    /// The limit when the policy sets none, which keeps the proxy's and the host's memory bounded.
    /// `None` is no limit.
    pub const fn default_limit(self) -> Option<u64> {
        match self {
            // Each process's own `RLIMIT_MEMLOCK` applies, as on the bare device.
            Resource::PinnedBytes => None,
            // Enough for 256 ranks, in each of which four libraries open 32 devices.
            Resource::OpenFiles => Some(1 << 15),
            Resource::Delegates => Some(2048),
            Resource::CmIds => Some(1 << 16),
            _ => Some(1 << 20),
        }
    }

    /// The highest limit that a policy may set. Open files and delegates have a low one, because
    /// the proxy's own resource limits are derived from them.
    pub const fn highest_limit(self) -> u64 {
        match self {
            Resource::PinnedBytes => UNLIMITED,
            Resource::OpenFiles | Resource::Delegates => 1 << 16,
            // Device queries report these limits as an `int`.
            _ => i32::MAX as u64,
        }
    }
}

/// The limits that the policy sets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits(pub BTreeMap<Resource, u64>);

impl Limits {
    /// The limit on a resource, if the policy itself sets one.
    pub fn explicit(&self, resource: Resource) -> Option<u64> {
        self.0.get(&resource).copied()
    }

    /// The limit that applies: the policy's, or else the default. `None` is no limit.
    pub fn in_force(&self, resource: Resource) -> Option<u64> {
        self.explicit(resource).or(resource.default_limit())
    }
}

/// The features that are on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Features(pub BTreeSet<Feature>);

impl Default for Features {
    /// Every feature but those that reach past the tenant's own traffic.
    fn default() -> Features {
        let off = [
            Feature::Devx,
            Feature::RawPacket,
            Feature::FlowSteering,
            Feature::RdmaNetlink,
        ];
        let on = Feature::ALL.iter().filter(|feature| !off.contains(feature));
        Features(on.copied().collect())
    }
}

impl Features {
    /// Whether a feature is on.
    pub fn has(&self, feature: Feature) -> bool {
        self.0.contains(&feature)
    }

    /// Returns the set with one feature switched on or off.
    pub fn switched(mut self, feature: Feature, on: bool) -> Features {
        if on {
            self.0.insert(feature);
        } else {
            self.0.remove(&feature);
        }
        self
    }

    /// Fails with `errno` unless the feature is on. The message names the key to set.
    pub fn require(&self, feature: Feature, errno: Errno) -> Result<(), Failure> {
        if self.has(feature) {
            return Ok(());
        }
        let key = feature.key();
        Err(Failure::refused(
            errno,
            format!("{key} is off; set `{key} = true` under [features] in the policy"),
        ))
    }
}
