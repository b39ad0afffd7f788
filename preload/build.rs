//! Declares the `shared_object` cfg, which cusedev's build script sets when it builds the real library.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(shared_object)");
    println!("cargo::rerun-if-changed=build.rs");
}
