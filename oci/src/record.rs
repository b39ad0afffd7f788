//! What the runtime wrapper stores about a container when it is created, for the hooks and for later commands on it.
//!
//! The record is JSON, in the container's shadow bundle (the wrapper's own copy of the bundle). A later version of
//! rdmaproxy may read it, so the names of fields and variants must not change.

use std::path::PathBuf;

use grants::holders::Process;
use serde::{Deserialize, Serialize};

use crate::limits::RdmaLimits;

/// The stored facts about one container.
#[derive(Serialize, Deserialize)]
pub struct ContainerRecord {
    /// The version of the format: [`Self::VERSION`] when this program writes it.
    pub version: u32,
    /// The directory of the user's own bundle.
    pub bundle: PathBuf,
    /// How the container gets its devices.
    pub mode: Mode,
    /// The names under which the container sees its RDMA devices.
    pub devices: Vec<String>,
    /// The name of the grant (the container's devices, as one worker process serves them) that the container must keep
    /// alive. It is set only if the grant is needed after the runtime's `create` has exited.
    pub holds: Option<String>,
    /// The rdma cgroup limits that our hook applies, because the runtime will not.
    pub limits: RdmaLimits,
    /// The names of the network interfaces (netdevs) to move into the container.
    pub netdevs: Vec<String>,
    /// The helper process that has moved those netdevs, and will move them back to the host.
    pub lender: Option<Process>,
    /// Under runsc, the sandbox that the container is in.
    pub sandbox: Option<SandboxRecord>,
    /// Global flags to add to every runtime command on this container.
    #[serde(default)]
    pub flags: Vec<String>,
    /// When to restore the links' addresses. Set only if runsc takes them as it starts this container.
    pub addresses: Option<AddressRestore>,
}

impl ContainerRecord {
    /// The newest format that this program reads, and the one that it writes.
    pub const VERSION: u32 = 1;
}

/// How a container gets RDMA devices, or why the wrapper handles a container that gets none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// The container runs on the host's kernel, with our device nodes, our filtered sysfs and our preloaded library.
    Proxy,
    /// The container has the same under runsc, which passes no ioctl to a host device. So the library sends each call
    /// with `write`, and gets its answer with `read`.
    Tunnel,
    /// The container uses the RDMA proxy built into runsc, and has no worker of ours.
    Native,
    /// The container gets no device, only netdevs.
    Netdevs,
    /// The container gets no device. It is the root of a runsc pod, whose sandbox is prepared for members that do.
    PodRoot,
    /// The container gets no device, and its spec is changed so that it can reach none. NVIDIA's toolkit had added the
    /// host's nodes, or it joins the pid namespace of a container with devices.
    Confined,
}

impl Mode {
    /// Whether the container itself gets a device.
    pub fn has_devices(self) -> bool {
        !matches!(self, Mode::Netdevs | Mode::PodRoot | Mode::Confined)
    }
}

/// What all containers of one gVisor sandbox have in common. It is fixed when the root container is created.
#[derive(Clone, Serialize, Deserialize)]
pub struct SandboxRecord {
    /// The name of the root container's shadow bundle.
    pub root: String,
    /// Whether the sandbox uses runsc's own proxy instead of ours.
    pub is_native: bool,
    /// The value of runsc's `--platform`, or `unknown`.
    pub platform: String,
    /// Whether the sentry (gVisor's kernel) may give programs huge pages. It frees parts of those without
    /// unmapping them first, so a worker could not revoke a device's access in time.
    pub has_huge_pages: bool,
    /// The network namespace that has the sandbox's RoCE addresses. If runsc is to make a new one, this is `None`
    /// until the `createRuntime` hook has run.
    pub network: Option<PathBuf>,
}

/// When to start the helper that restores the addresses which runsc takes from a sandbox's links.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AddressRestore {
    /// In the `createRuntime` hook, because the command (`run` or `restore`) goes straight on to start the sandbox.
    AfterHooks,
    /// When the wrapper sees `start` or `restore`, because the command was `create`.
    AtStart {
        /// runsc's file server, which the helper pauses until the addresses are back. The `createRuntime` hook fills
        /// this in.
        gofer: Option<Process>,
    },
    /// The wrapper has already started the helper. The links may have its packet filter, which `poststop` must remove.
    Started,
}
