//! Generates the kubelet's gRPC messages, clients and servers from `proto/`, for `src/api.rs` to include.
//!
//! `protox` parses the files, so the build needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = [
        "device_plugin",
        "dra",
        "plugin_registration",
        "pod_resources",
    ];
    let descriptors = protox::compile(files.map(|name| format!("{name}.proto")), ["proto"])?;
    Ok(tonic_prost_build::configure().compile_fds(descriptors)?)
}
