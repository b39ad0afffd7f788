//! Predicts whether runsc, gVisor's runtime, will give a container NVIDIA GPUs, by the same tests that runsc makes.
//! Only runsc's own RDMA proxy can register GPU memory, so the answer affects the choice between that proxy and ours.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::flags::ContainerFlags;

/// The part of a spec's hook that identifies its program.
#[derive(Deserialize)]
struct Hook {
    path: PathBuf,
}

/// Whether the spec lists NVIDIA's control node, or asks NVIDIA's hook for GPUs.
pub fn are_requested(flags: &ContainerFlags<'_>) -> anyhow::Result<bool> {
    let config = flags.config;
    let devices = config.devices()?;
    let mut paths = devices.iter().map(|device| device.path());
    if paths.any(|path| path == Path::new("/dev/nvidiactl")) {
        return Ok(true);
    }
    let has_hook = |stage: &str, program: &str| {
        let hooks = config.list::<Hook>(&format!("/hooks/{stage}"))?;
        anyhow::Ok(hooks.iter().any(|hook| hook.path.ends_with(program)))
    };
    let env: Vec<String> = config.get("/process/env")?;
    let mut visible = env
        .iter()
        .filter_map(|entry| entry.strip_prefix("NVIDIA_VISIBLE_DEVICES="));
    Ok(visible.any(|gpus| !["", "void", "none"].contains(&gpus))
        && (has_hook("prestart", "nvidia-container-runtime-hook")?
            || has_hook("createContainer", "nvidia-cdi-hook")?
            || flags.switch("nvproxy-docker") == Some(true)))
}

/// Whether the members of a pod with this root container may have GPUs. The root (the pod's pause container) lists none
/// itself, so this goes by whether runsc's GPU proxy, nvproxy, is on.
pub fn are_enabled(flags: &ContainerFlags<'_>) -> bool {
    flags.switch("nvproxy") == Some(true)
        || flags.config.annotation("dev.gvisor.internal.nvproxy") == Some("true")
}
