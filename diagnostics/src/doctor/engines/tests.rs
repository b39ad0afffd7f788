//! The checks, on hosts that are made of a few files.

use super::*;
use crate::doctor::Level::{self, Failure, Ok, Warning};

const DOCKER: &str = "/etc/docker/daemon.json";
const CONTAINERD: &str = "/etc/containerd/config.toml";
const NVIDIA_FOR_DOCKER: &str =
    r#"{"runtimes": {"nvidia": {"args": [], "path": "nvidia-container-runtime"}}}"#;
const TO_THE_WRAPPER: &str = "[nvidia-container-runtime]\nruntimes = ['rdmaproxy-runtime']";

/// Asserts that a host with runc, the wrapper and `files` has findings of these levels, and with these texts.
#[track_caller]
fn check(files: &[(&str, &str)], expected: &[(Level, &str)]) {
    let root = tempfile::tempdir().unwrap();
    let programs = [("/usr/sbin/runc", ""), ("/usr/bin/rdmaproxy-runtime", "")];
    for (path, text) in programs.iter().chain(files) {
        let path = below(root.path(), path.as_ref());
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let found = findings(root.path());
    assert_eq!(found.len(), expected.len(), "{found:#?}");
    for (finding, (level, text)) in found.iter().zip(expected) {
        let all = format!(
            "{}; {}",
            finding.found,
            finding.fix.as_deref().unwrap_or("")
        );
        assert!(finding.level == *level && all.contains(text), "{finding:?}");
    }
}

/// A handler's options in containerd's file, under the plugin of that `version`.
fn handler(version: usize, name: &str, options: &str) -> String {
    let plugin = CRI_PLUGINS[version - 1];
    format!("[plugins.'{plugin}'.containerd.runtimes.{name}.options]\n{options}\n")
}

#[test]
fn a_host_with_neither_program_has_no_finding() {
    check(&[(DOCKER, "\n"), (CONTAINERD, "version = 2")], &[]);
}

#[test]
fn the_toolkit_must_take_the_wrapper_before_any_other_installed_runtime() {
    for (runtimes, level) in [
        ("['rdmaproxy-runtime']", Ok),
        ("['docker-runc', '/usr/bin/rdmaproxy-runtime', 'runc']", Ok),
        ("['runc', 'rdmaproxy-runtime']", Warning),
        ("['rdmaproxy-crun', 'runc']", Warning),
    ] {
        let toolkit = format!("[nvidia-container-runtime]\nruntimes = {runtimes}");
        let files = [(DOCKER, NVIDIA_FOR_DOCKER), (TOOLKIT_FILE, &toolkit)];
        check(&files, &[(level, "rdmaproxy-runtime")]);
    }
    check(&[(DOCKER, NVIDIA_FOR_DOCKER)], &[(Warning, MOFED)]);
    let installed = ("/usr/bin/nvidia-container-runtime", "");
    check(&[installed], &[(Warning, MOFED)]);
}

#[test]
fn the_wrapper_must_not_run_the_toolkit() {
    for words in [
        r#""--runtime", "nvidia-container-runtime""#,
        r#""--runtime=/usr/bin/nvidia-container-runtime.cdi""#,
    ] {
        let ours = format!(r#"{{"path": "rdmaproxy-runtime", "runtimeArgs": [{words}]}}"#);
        let daemon = format!(r#"{{"runtimes": {{"rdmaproxy": {ours}}}}}"#);
        check(&[(DOCKER, &daemon)], &[(Failure, "NVIDIA's runtime")]);
    }
}

#[test]
fn the_gpu_operators_files_are_found_through_imports() {
    let directory = "/usr/local/nvidia/toolkit";
    let binary = format!("BinaryName = '{directory}/nvidia-container-runtime'");
    let drop_in = handler(3, "nvidia", &binary);
    let toolkit = format!("{directory}/{OPERATOR_FILE}");
    let main = "version = 3\nimports = ['conf.d/*.toml', '/etc/containerd/config.toml']";
    let with = |text, expected| {
        let files = [
            (CONTAINERD, main),
            ("/etc/containerd/conf.d/99-nvidia.toml", &drop_in),
            (&toolkit, text),
        ];
        check(&files, expected);
    };
    with("", &[(Warning, "_RUNTIMES="), (Warning, "another pod's")]);
    let strict = format!("{ACCEPTS_VARIABLE} = false\n{TO_THE_WRAPPER}");
    with(&strict, &[(Ok, directory)]);
}

#[test]
fn a_handler_of_containerd_must_be_one_that_works() {
    let ours = |version| handler(version, "rdma", "BinaryName = 'rdmaproxy-runtime'");
    let runc = handler(2, "runc", "SystemdCgroup = true");
    let absent = handler(2, "rdma", "BinaryName = '/opt/rdmaproxy-runc'");
    for (text, expected) in [
        (ours(1), (Ok, "is the wrapper")),
        (format!("version = 2\n{}", ours(2)), (Ok, "is the wrapper")),
        (format!("version = 3\n{}", ours(3)), (Ok, "is the wrapper")),
        (format!("version = 3\n{}", ours(2)), (Warning, "move it")),
        (ours(2) + &runc, (Warning, "SystemdCgroup = true")),
        (ours(2) + "SystemdCgroup = true\n" + &runc, (Ok, "wrapper")),
        (absent, (Warning, "not installed")),
    ] {
        check(&[(CONTAINERD, &text)], &[expected]);
    }
}

#[test]
fn a_later_file_of_crio_overrides_an_earlier_one() {
    let table = |path| format!("[crio.runtime.runtimes.rdma]\nruntime_path = '{path}'");
    let files = [
        ("/etc/crio/crio.conf", table("/opt/rdmaproxy-runc")),
        (
            "/etc/crio/crio.conf.d/9",
            table("/usr/bin/rdmaproxy-runtime"),
        ),
    ];
    let files = files.each_ref().map(|(path, text)| (*path, text.as_str()));
    check(&files, &[(Ok, "CRI-O's runtime \"rdma\"")]);
}

#[test]
fn files_are_read_as_their_programs_read_them() {
    let daemon = "\u{feff}{\r\n\"Runtimes\": {\"rdma\": {\"Path\": \"rdmaproxy-runtime\"}}}\r\n";
    check(&[(DOCKER, daemon)], &[(Ok, "is the wrapper")]);
    check(
        &[(DOCKER, "{\n\"debug\": true,\n}")],
        &[(Warning, "line 3")],
    );
    let files = [
        (DOCKER, NVIDIA_FOR_DOCKER),
        (TOOLKIT_FILE, "\nruntimes = ["),
    ];
    check(&files, &[(Warning, "config.toml: line 2")]);
}
