//! Tests of snapshots, the archives of sysfs for bug reports: they load again, and hold nothing private.

use std::fs::File;
use std::io::Read;

use flate2::read::GzDecoder;
use sysfsfs::topology::Topology;
use sysfsfs::{Sysfs, ViewOptions};
use tempfile::NamedTempFile;

use crate::machine::{Machine, NO_GID};
use crate::requirements::{fuse, require};
use crate::{FIRST, MountedView, view};

const PORT: &str = "class/infiniband/mlx5_0/ports/1";

fn snapshot(machine: &Machine, keep_addresses: bool) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    machine
        .sysfs()
        .write_snapshot(&file, keep_addresses)
        .unwrap();
    file
}

fn unzipped(archive: &NamedTempFile) -> GzDecoder<File> {
    GzDecoder::new(archive.reopen().unwrap())
}

fn mount(archive: &NamedTempFile) -> MountedView {
    MountedView::new(view(
        Sysfs::at(archive.path()).unwrap(),
        &["mlx5_0"],
        ViewOptions::default(),
    ))
}

#[test]
fn a_snapshot_reads_back_packed_and_unpacked() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    machine.file("devices/system/node/node0/cpulist", "0-7");
    let archive = snapshot(&machine, true);
    let unpacked = tempfile::tempdir().unwrap();
    tar::Archive::new(unzipped(&archive))
        .unpack(unpacked.path())
        .unwrap();
    let topology = |sysfs| Topology::read(&sysfs).unwrap().to_string();
    for root in [archive.path(), unpacked.path()] {
        assert_eq!(
            topology(Sysfs::at(root).unwrap()),
            topology(machine.sysfs())
        );
    }
    let sys = mount(&archive);
    assert_eq!(
        sys.read("class/infiniband/mlx5_0/node_guid"),
        "b83f:d203:00a1:0000\n"
    );
    sys.assert_no_link_dangles();
}

#[test]
fn a_snapshot_holds_no_names_serials_or_addresses() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    machine.file(
        &format!("{PORT}/gids/4"),
        "0000:0000:0000:0000:0000:ffff:0a0b:0c0d",
    );
    machine.file(
        &format!("{PORT}/gids/5"),
        "2a01:04f8:0000:0001:b83f:d203:00a1:0000",
    );
    machine.file(&format!("{FIRST}/vpd"), "SN MT2317");
    machine.file("devices/virtual/dmi/id/product_serial", "MT2317");
    machine.netdev("devices/virtual", "tenant42");
    machine.netdev("devices/pci0000:00/usb1/1-1", "enxb83fd2a10007");
    let archive = snapshot(&machine, false);

    let mut bytes = Vec::new();
    unzipped(&archive).read_to_end(&mut bytes).unwrap();
    let text = String::from_utf8_lossy(&bytes);
    // "ABCD" is in `config`, past its 64 public bytes.
    for secret in [
        "node7",
        "b83f",
        "b8:3f",
        "0a0b:0c0d",
        "2a01",
        "MT2317",
        "tenant42",
        "ABCD",
    ] {
        assert!(!text.contains(secret), "{secret}");
    }

    let sys = mount(&archive);
    let gid = |index| sys.read(format!("{PORT}/gids/{index}"));
    let guid = sys.read("class/infiniband/mlx5_0/node_guid");
    assert_eq!(gid(0), format!("fe80:0000:0000:0000:{guid}"));
    assert_eq!(gid(1).trim(), NO_GID);
    assert_eq!(gid(4), "0000:0000:0000:0000:0000:ffff:c612:0001\n");
    assert_eq!(gid(5), format!("2001:0db8:0000:0001:{guid}"));
    assert_eq!(sys.read("class/net/eth0/address"), "02:00:00:00:00:01\n");
}
