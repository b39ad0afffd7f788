//! Tests the arguments, output streams and exit status of `rdmaproxy device-plugin --check`.
//!
//! The plugin itself is tested in the `kubernetes` crate.

use std::fs;
use std::process::Command;

/// Checks `config` against a sysfs that has no RDMA device. Returns the exit status, stdout and stderr.
fn check(config: &str) -> (Option<i32>, String, String) {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir_all(root.path().join("sys/class/infiniband")).unwrap();
    fs::write(root.path().join("config.json"), config).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_rdmaproxy"))
        .args(["device-plugin", "--config", "config.json"])
        .args(["--check", "--sysfs-root", "."])
        .current_dir(root.path())
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code(),
        text(output.stdout),
        text(output.stderr),
    )
}

#[test]
fn the_summary_goes_to_stdout_and_warnings_to_stderr() {
    let config =
        r#"{"configList": [{"resourceName": "hca", "rdmaHcaMax": 2, "devices": ["ib0"]}]}"#;
    let summary = "rdma/hca: 0 of 0 units healthy\n";
    let warning = "rdmaproxy: rdma/hca: no device of this node matches its selectors\n";
    assert_eq!(check(config), (Some(0), summary.into(), warning.into()));
}

#[test]
fn an_invalid_configuration_fails_and_names_its_file() {
    let error = "rdmaproxy: config.json: configList is missing\n";
    assert_eq!(check("{}"), (Some(1), String::new(), error.into()));
}
