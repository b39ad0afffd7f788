//! Starts, records and removes grants, and asks their workers for their status.
//!
//! - A **grant** is a set of the host's RDMA devices, with a policy, that a sandbox may use. One process, its
//!   **worker**, serves it as three mounts: the device nodes, a filtered sysfs (the view), and a library directory.
//!   The worker's parent, the **supervisor**, cleans up after it.
//! - A **standing grant** has a name that a user or the Kubernetes plugin chose. It exists from [`create`] until
//!   [`remove`] or a reboot, whether or not a container uses it.
//! - A **container's grant** is made by the OCI runtime wrapper, with [`hold`], for one container or pod. Nobody has
//!   to remove it: that happens when its last holder has ended.
//! - A **holder** is a process that keeps a container's grant in existence: the runtime while it creates the
//!   container, and then the container's first process. See [`holders`].
//!
//! Both kinds have a directory, `/run/rdmaproxy/grants/NAME`, with the mounts and a record. Removing a grant removes
//! that directory. Containers that have already bound the mounts keep them, and the worker runs until the last has
//! ended. `rdmaproxy exec` and `rdmaproxy mount` need no such directory, and use [`launch`] directly.

pub mod cdi;
mod container;
mod directory;
mod edits;
mod grant;
pub mod helper;
pub mod holders;
mod hook_binary;
pub mod launch;
mod paths;
pub mod policy_file;
mod process;
mod record;
pub mod served;
mod standing;
mod start;
pub mod status;
pub mod supervisor;

pub use container::hold;
pub use edits::{Bind, DeviceNode, Edits, PRELOAD, PRELOAD_LIST};
pub use grant::Grant;
pub use paths::served;
pub use standing::{GrantRequest, create, create_in_child, create_requested, find, list, remove};
