//! Remembers whether this program's calls go through the tunnel (by `write` and `read`, as they must under gVisor), and
//! on which descriptors.

use core::ffi::c_int;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicI32};

static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// The descriptors that were last seen to be our nodes, each at its number modulo the length; or -1.
static NODE_DESCRIPTORS: [AtomicI32; 64] = [const { AtomicI32::new(-1) }; 64];

/// Whether one of our nodes has answered through the tunnel. If one does, all of the sandbox's nodes do.
pub fn is_in_use() -> bool {
    IS_IN_USE.load(Relaxed)
}

/// Whether the descriptor was one of our nodes at its last `fstat`. This costs no system call, but the descriptor may
/// have been closed and reused since.
pub fn was_node(descriptor: c_int) -> bool {
    descriptor >= 0 && slot(descriptor).load(Relaxed) == descriptor
}

/// Records that a node has answered through the tunnel.
pub fn add_node(node: c_int) {
    IS_IN_USE.store(true, Relaxed);
    slot(node).store(node, Relaxed);
}

fn slot(descriptor: c_int) -> &'static AtomicI32 {
    &NODE_DESCRIPTORS[descriptor.cast_unsigned() as usize % NODE_DESCRIPTORS.len()]
}
