//! What a grant may do, and how much of it.

mod parse;
mod size;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Errno, Failure};

pub use parse::PolicyError;
pub use size::{UNLIMITED, show_size};

/// Its serde form passes between our own processes. What users write is read by [`Policy::from_toml`] and
/// [`Policy::from_keys`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub isolation: Isolation,
    pub limits: Limits,
    pub features: Features,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Isolation {
    /// A condition of the invariants that is not met is a refusal.
    #[default]
    Strict,
    /// It is reported, and the sandbox runs anyway.
    BestEffort,
}

impl Isolation {
    pub const fn key(self) -> &'static str {
        match self {
            Isolation::Strict => "strict",
            Isolation::BestEffort => "best-effort",
        }
    }
}

/// An enum whose variants are the keys of one table of the policy file.
macro_rules! keyed {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $key:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $name {
            $($(#[$variant_doc])* #[serde(rename = $key)] $variant,)*
        }

        impl $name {
            pub const ALL: &[$name] = &[$($name::$variant),*];

            pub const fn key(self) -> &'static str {
                match self {
                    $($name::$variant => $key,)*
                }
            }

            pub fn by_key(key: &str) -> Option<$name> {
                Self::ALL.iter().copied().find(|known| known.key() == key)
            }
        }
    };
}

keyed! {
    /// The keys of `[limits]`.
    Resource {
        PinnedBytes = "pinned_bytes",
        Qps = "qps",
        Cqs = "cqs",
        Mrs = "mrs",
        Pds = "pds",
        Srqs = "srqs",
        Ahs = "ahs",
        DevxObjects = "devx_objects",
        /// Every kind of kernel object that has no key of its own.
        OtherObjects = "other_objects",
        CmIds = "cm_ids",
        OpenFiles = "open_files",
        Delegates = "delegates",
    }
}

keyed! {
    /// The keys of `[features]`.
    Feature {
        Devx = "devx",
        RawPacket = "raw_packet",
        FlowSteering = "flow_steering",
        DmaBuf = "dma_buf",
        DataDirect = "data_direct",
        DeviceMemory = "device_memory",
        OnDemandPaging = "on_demand_paging",
        RdmaCm = "rdma_cm",
        /// Port counters in the view. On a shared port they show other tenants' traffic.
        Counters = "counters",
        /// The host's RDMA netlink, which lists every device and every tenant's objects.
        RdmaNetlink = "rdma_netlink",
    }
}

impl Resource {
    /// The limit when the policy sets none. It keeps the worker and the host bounded.
    pub const fn default_limit(self) -> Option<u64> {
        match self {
            // Each process's own `RLIMIT_MEMLOCK` applies, as on the bare device.
            Resource::PinnedBytes => None,
            // 256 ranks, in each of which four libraries open 32 devices.
            Resource::OpenFiles => Some(1 << 15),
            Resource::Delegates => Some(2048),
            Resource::CmIds => Some(1 << 16),
            _ => Some(1 << 20),
        }
    }

    /// The most that a policy may set. The worker's own bounds are reckoned from these.
    pub const fn highest_limit(self) -> u64 {
        match self {
            Resource::PinnedBytes => UNLIMITED,
            Resource::OpenFiles | Resource::Delegates => 1 << 16,
            // Device queries report them as `int`.
            _ => i32::MAX as u64,
        }
    }
}

/// The limits that the policy sets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits(pub BTreeMap<Resource, u64>);

impl Limits {
    pub fn explicit(&self, resource: Resource) -> Option<u64> {
        self.0.get(&resource).copied()
    }

    pub fn in_force(&self, resource: Resource) -> Option<u64> {
        self.explicit(resource).or(resource.default_limit())
    }
}

/// The features that are on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Features(pub BTreeSet<Feature>);

impl Default for Features {
    /// All but those that reach past the tenant's own traffic.
    fn default() -> Features {
        let off = [
            Feature::Devx,
            Feature::RawPacket,
            Feature::FlowSteering,
            Feature::RdmaNetlink,
        ];
        Features(
            Feature::ALL
                .iter()
                .copied()
                .filter(|feature| !off.contains(feature))
                .collect(),
        )
    }
}

impl Features {
    pub fn has(&self, feature: Feature) -> bool {
        self.0.contains(&feature)
    }

    pub fn switched(mut self, feature: Feature, on: bool) -> Features {
        if on {
            self.0.insert(feature);
        } else {
            self.0.remove(&feature);
        }
        self
    }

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
