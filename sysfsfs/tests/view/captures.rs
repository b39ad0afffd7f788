//! Tests of loading captures (copies of a machine's sysfs) that are incomplete, archived or damaged.

use std::fs;
use std::path::Path;

use sysfsfs::{Sysfs, ViewOptions};

use crate::machine::Machine;
use crate::requirements::{fuse, require};
use crate::{FIRST, MountedView, view, walk};

fn load_error(path: &Path) -> String {
    Sysfs::at(path).err().unwrap().to_string()
}

#[test]
fn missing_class_links_are_added() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    fs::remove_dir_all(machine.path("class")).unwrap();
    fs::remove_file(machine.path(format!("{FIRST}/infiniband_verbs/uverbs0/ibdev"))).unwrap();
    let sys = machine.mount(&["mlx5_0"]);
    assert_eq!(sys.names("class/infiniband"), ["mlx5_0"]);
    assert_eq!(
        sys.names("class/infiniband_verbs"),
        ["abi_version", "uverbs0"]
    );
    assert_eq!(sys.read("class/infiniband_verbs/uverbs0/dev"), "231:192\n");
    assert_eq!(
        sys.read("class/pci_bus/0000:03/../../0000:03:00.0/vendor"),
        "0x15b3\n"
    );
}

#[test]
fn dangling_and_looping_links_are_not_devices() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    machine.link("class/infiniband/gone", "devices/gone/infiniband/gone");
    machine.link("class/infiniband/loop", "class/infiniband/loop");
    machine.link("class/block/sda", "devices/not-captured");
    assert_eq!(machine.sysfs().devices().unwrap().len(), 2);
    let sys = machine.mount(&["mlx5_0", "mlx5_1"]);
    assert_eq!(sys.names("class/infiniband"), ["mlx5_0", "mlx5_1"]);
    assert_eq!(sys.names("class/block"), ["sda"]);
}

#[test]
fn devices_may_be_plain_directories() {
    require!(fuse());
    let machine = Machine::new();
    machine.file("class/infiniband/mlx5_0/fw_ver", "28.39");
    machine.file("class/infiniband/mlx5_1/fw_ver", "28.40");
    let sys = machine.mount(&["mlx5_1"]);
    assert_eq!(sys.names("class/infiniband"), ["mlx5_1"]);
    assert_eq!(sys.read("class/infiniband/mlx5_1/fw_ver"), "28.40\n");
    assert!(!sys.has("class/infiniband/mlx5_0/fw_ver"));
}

#[test]
fn an_archive_that_tar_made_reads_as_its_directory() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    let elsewhere = tempfile::tempdir().unwrap();
    let archive = elsewhere.path().join("capture");
    for flags in ["-cf", "-czf"] {
        let mut tar = std::process::Command::new("tar");
        assert!(
            tar.arg(flags)
                .arg(&archive)
                .arg(".")
                .current_dir(machine.root.path())
                .status()
                .unwrap()
                .success()
        );
        let sys = MountedView::new(view(
            Sysfs::at(&archive).unwrap(),
            &["mlx5_0", "mlx5_1"],
            ViewOptions::default(),
        ));
        assert_eq!(walk(&sys.path("")), walk(&machine.path("")));
        assert_eq!(
            sys.read("class/infiniband/mlx5_1/node_guid"),
            "b83f:d203:00a1:0001\n"
        );
    }
    let whole = fs::read(&archive).unwrap();
    for damaged in [
        &whole[..whole.len() / 2],
        &whole[..whole.len() - 4],
        &[b'\x1b'; 2000],
    ] {
        fs::write(&archive, damaged).unwrap();
        let error = load_error(&archive);
        assert!(
            error.ends_with("it is damaged, cut short, or not a .tar or .tar.gz file"),
            "{error}"
        );
    }
}

#[test]
fn a_bad_capture_gets_an_error_that_names_the_fix() {
    let machine = Machine::new();
    assert!(load_error(&machine.path("")).contains("name the directory above sys/"));
    assert!(load_error(&machine.path("absent")).contains("No such file"));
    let marker = machine.root.path().join("rdmaproxy-snapshot");
    fs::write(&marker, "format 2\n").unwrap();
    assert!(
        load_error(machine.root.path())
            .contains("it has format 2 and this rdmaproxy reads format 1")
    );
    fs::write(&marker, "\u{feff}format 1\r\n").unwrap();
    assert!(Sysfs::at(machine.root.path()).is_ok());
}
