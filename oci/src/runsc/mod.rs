//! Support for gVisor's runtime, runsc: the choice between our proxy and runsc's own for a sandbox, the flags and hooks
//! that runsc needs for it, and the sandbox's RoCE addresses.

pub(crate) mod addresses;
pub mod flags;
mod gid_table;
mod gpus;
pub(crate) mod native;
pub mod nodev;
mod packet_sockets;
pub(crate) mod processes;
pub(crate) mod setup;
pub(crate) mod standing;
