//! Builds the `preload` crate into the shared object that `PRELOAD` embeds.
//!
//! Stable cargo cannot depend on another package's shared object, and the preload needs its own flags whatever the
//! profile. So this script runs a second cargo, on a small package that it writes into `OUT_DIR`. That package is a
//! workspace of its own: it resolves only the preload's dependencies, which the outer build has already downloaded,
//! so it works offline and never touches the project's lock file.

use std::error::Error;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

/// The package's manifest, up to the table of its dependencies.
const MANIFEST: &str = r#"
[workspace]

[package]
name = "shared_object"
edition = "2024"

[lib]
path = "lib.rs"
crate-type = ["cdylib"]

[profile.preload]
inherits = "release"
opt-level = 2
lto = "fat"
codegen-units = 1
panic = "abort"
debug-assertions = false
overflow-checks = false
strip = "symbols"

[dependencies]
"#;

/// The flags for rustc. They replace those of the outer build, which may ask for a sanitizer or static linking.
const FLAGS: &[&str] = &[
    "--cfg=shared_object",
    "--cap-lints=allow",
    // A thread may be cancelled inside a hook's `write`, which unwinds through the hook.
    "-Cforce-unwind-tables=yes",
    // This makes calls go through the PLT. Through the GOT, `write` could resolve to an executable's PLT stub whose
    // slot the preload has patched, and so to the preload's own hook.
    "-Crelro-level=partial",
    "-Clink-arg=-nostdlib",
    "-Clink-arg=-Wl,-z,now,-Bsymbolic-functions,--hash-style=both",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../abi");
    println!("cargo::rerun-if-changed=../preload");

    let package = PathBuf::from(env::var("OUT_DIR")?).join("shared_object");
    let (manifest, target_dir) = (package.join("Cargo.toml"), package.join("target"));
    let preload = fs::canonicalize("../preload")?.display().to_string();
    let escaped = preload.replace('\\', r"\\").replace('"', r#"\""#);
    fs::create_dir_all(&package)?;
    fs::write(
        &manifest,
        format!("{MANIFEST}preload.path = \"{escaped}\"\n"),
    )?;
    fs::write(
        package.join("lib.rs"),
        "#![no_std]\nextern crate preload;\n",
    )?;

    let mut flags = FLAGS.join("\x1f");
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        flags += &format!("\x1f-Clinker={linker}");
    }
    let target = env::var("TARGET")?;
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--offline", "--profile=preload"])
        .args(["--target", &target])
        .arg("--manifest-path")
        .arg(&manifest)
        // Sharing either directory with the outer cargo would deadlock on its lock.
        .env("CARGO_TARGET_DIR", &target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", flags)
        // Clippy and coverage tools work through these wrappers.
        .env("RUSTC_WRAPPER", "")
        .env("RUSTC_WORKSPACE_WRAPPER", "")
        .status()?;
    if !status.success() {
        return Err("cannot build the preload".into());
    }
    let built = target_dir.join(target).join("preload/libshared_object.so");
    fs::copy(built, package.with_file_name("libpreload.so"))?;
    Ok(())
}
