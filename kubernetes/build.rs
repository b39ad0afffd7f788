//! Generates the kubelet's gRPC messages, clients and servers from `proto/`, for `src/api.rs` to include.
//!
//! `protox` parses the files, so the build needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["device_plugin.proto", "pod_resources.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().compile_fds(descriptors)?)
}
