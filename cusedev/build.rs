//! Builds the preload into a shared object for the binary to embed.
//!
//! It calls rustc itself: stable cargo cannot depend on another package's shared object, and the preload
//! needs flags of its own whatever the profile.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    let out = env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    compile(&out, "abi", "../abi", &["--crate-type=rlib"]);
    compile(
        &out,
        "preload",
        "../preload",
        &[
            "--crate-type=cdylib",
            "--cfg=shared_object",
            "--extern=abi",
            "-Clto=fat",
            "-Cstrip=symbols",
            // A thread may be cancelled inside a hook's `write`, which unwinds through it.
            "-Cforce-unwind-tables=yes",
            // Calls through the PLT. Through the GOT, `write` could resolve to an executable's stub that we
            // have patched, and so to our own hook.
            "-Crelro-level=partial",
            "-Clink-arg=-nostdlib",
            "-Clink-arg=-Wl,-z,now,-Bsymbolic-functions,--hash-style=both",
        ],
    );
}

fn compile(out: &str, name: &str, directory: &str, flags: &[&str]) {
    let source = Path::new(directory).join("src");
    println!("cargo::rerun-if-changed={}", source.display());
    let mut rustc = Command::new(env::var_os("RUSTC").expect("cargo sets RUSTC"));
    rustc
        .arg(source.join("lib.rs"))
        .args(["--crate-name", name, "--out-dir", out, "-L", out]);
    rustc.args(["--target", &env::var("TARGET").expect("cargo sets TARGET")]);
    rustc.args([
        "--edition=2024",
        "--cap-lints=allow",
        "-Copt-level=2",
        "-Cpanic=abort",
        "-Ccodegen-units=1",
    ]);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    assert!(
        rustc.args(flags).status().expect("rustc runs").success(),
        "cannot compile {name}"
    );
}
