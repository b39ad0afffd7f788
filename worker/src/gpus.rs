//! Finds out whether the host's GPUs can export their memory as dma-bufs, which is the only way in which a sandbox can
//! register it.

/// Whether the host runs NVIDIA's proprietary kernel module, which exports no dma-buf. It reads the host's `/proc`.
pub fn has_proprietary_nvidia_module() -> bool {
    std::fs::read_to_string("/proc/driver/nvidia/version")
        .is_ok_and(|version| !version.contains("Open Kernel Module"))
}
