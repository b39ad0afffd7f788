//! What the kernel takes from the task that makes a call.
//!
//! The worker, which is the proxy's own process, can make most calls itself. Where the kernel
//! consults the calling task (`current`), the call must come from a task that stands in for the
//! sandbox's thread. The schema, the allow-list of calls, states the need, and the
//! [`HostFile`](crate::HostFile) chooses how to meet it.

bitflags::bitflags! {
    /// The properties of the calling task that the kernel consults during a call.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct CallerNeeds: u8 {
        /// Its address space: the kernel pins or reads memory at an address in the request.
        const MEMORY = 1;
        /// Its rdma cgroup, which is charged for each new context and each new handle.
        const RDMA_CGROUP = 1 << 1;
        /// Its capabilities, such as `CAP_NET_RAW`, for some values of the request or on some drivers.
        const CAPABILITIES = 1 << 2;
    }
}

impl CallerNeeds {
    /// What pinning pages needs: the memory, and `CAP_IPC_LOCK` to go past `RLIMIT_MEMLOCK`.
    pub const PINNING: CallerNeeds = CallerNeeds::MEMORY.union(CallerNeeds::CAPABILITIES);
}
