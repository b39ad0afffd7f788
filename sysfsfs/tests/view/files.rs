//! Tests of how the files of the view (the filtered sysfs) behave: metadata, reads, permissions, links and GID
//! tables.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt, symlink};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{CWD, FileType, Mode, mknodat};
use sysfsfs::{Device, FileKind, Reader, ReaderNetwork, Sysfs, ViewOptions};

use crate::machine::{Machine, NO_GID};
use crate::requirements::{fuse, host_sysfs, require};
use crate::{FIRST, MountedView, errno, view, walk};

const PORT: &str = "class/infiniband/mlx5_0/ports/1";

fn read_at(file: &File, offset: u64, size: usize) -> Vec<u8> {
    let mut value = vec![0; size];
    let length = file.read_at(&mut value, offset).unwrap();
    value[..length].to_vec()
}

#[test]
fn with_all_granted_paths_types_and_link_texts_are_the_hosts() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    let sys = machine.mount(&["mlx5_0", "mlx5_1"]);
    assert_eq!(walk(&sys.path("")), walk(&machine.path("")));
    for (path, _) in walk(&sys.path(""))
        .iter()
        .filter(|(_, kind)| kind.is_symlink())
    {
        assert_eq!(
            sys.path(path).read_link().unwrap(),
            machine.path(path).read_link().unwrap()
        );
    }
}

#[test]
fn inodes_and_times_are_stable() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    let sys = machine.mount(&["mlx5_0"]);
    let status = || {
        sys.path("class/infiniband/mlx5_0")
            .metadata()
            .map(|found| (found.ino(), found.modified().unwrap()))
            .unwrap()
    };
    let before = status();
    machine.file(&format!("{FIRST}/infiniband/mlx5_0/fw_ver"), "28.39");
    assert_eq!(status(), before);
    for entry in fs::read_dir(sys.path(FIRST)).unwrap().map(Result::unwrap) {
        assert_eq!(entry.ino(), entry.metadata().unwrap().ino(), "{entry:?}");
    }
}

#[test]
fn a_held_file_is_live_from_offset_0_and_is_not_torn_after_it() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    let sys = machine.mount(&["mlx5_0"]);
    let counter = format!("{PORT}/counters/port_xmit_data");
    machine.file(&counter, 1999);
    let file = File::open(sys.path(&counter)).unwrap();
    assert_eq!(file.metadata().unwrap().len(), 4096);
    assert_eq!(read_at(&file, 0, 1), b"1");
    machine.file(&counter, 2000);
    assert_eq!(read_at(&file, 1, 100), b"999\n");
    assert_eq!(read_at(&file, 5, 100), b"");
    assert_eq!(read_at(&file, 0, 100), b"2000\n");
}

#[test]
fn large_files_and_directories_are_read_completely() {
    require!(fuse());
    let mut machine = Machine::new();
    machine.gid_slots = 1024;
    machine.switch(0, 0, 1);
    let large: Vec<_> = (0..251_u8).cycle().take(100_000).collect();
    machine.bytes("kernel/btf/vmlinux", &large);
    let sys = machine.mount(&["mlx5_0"]);
    assert_eq!(fs::read(sys.path("kernel/btf/vmlinux")).unwrap(), large);

    // More listings in progress than the view remembers.
    let mut listings: Vec<_> = (0..40)
        .map(|_| fs::read_dir(sys.path(PORT).join("gids")).unwrap())
        .collect();
    listings
        .iter_mut()
        .for_each(|listing| assert!(listing.next().is_some()));
    listings
        .into_iter()
        .for_each(|listing| assert_eq!(listing.count(), 1023));
}

#[test]
fn config_stops_at_64_bytes_at_any_offset() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    let sys = machine.mount(&[]);
    let config = File::open(sys.path(FIRST).join("config")).unwrap();
    assert_eq!(read_at(&config, 0, 4096), (0..64).collect::<Vec<u8>>());
    assert_eq!(read_at(&config, 62, 8), [62, 63]);
    assert_eq!(read_at(&config, 64, 8), b"");
    assert_eq!(read_at(&config, 200, 8), b"");
}

#[test]
fn nothing_can_be_written() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    let sys = machine.mount(&["mlx5_0"]);
    let file = sys.path(FIRST).join("numa_node");
    assert_eq!(errno(fs::write(&file, "1")), libc::EROFS);
    assert_eq!(errno(fs::remove_file(&file)), libc::EROFS);
    assert_eq!(errno(fs::create_dir(sys.path("new"))), libc::EROFS);
}

#[test]
fn links_out_of_the_tree_and_special_files_do_not_exist() {
    require!(fuse());
    let machine = Machine::new();
    fs::write(machine.root.path().join("outside"), "secret").unwrap();
    fs::create_dir(machine.path("odd")).unwrap();
    symlink(
        machine.root.path().join("outside"),
        machine.path("odd/absolute"),
    )
    .unwrap();
    for (name, text) in [
        ("climbing", "../../outside"),
        ("top", ".."),
        ("sly", "top/../outside"),
    ] {
        symlink(text, machine.path("odd").join(name)).unwrap();
    }
    symlink(
        machine.root.path(),
        machine.path("class/infiniband/elsewhere"),
    )
    .unwrap();
    mknodat(CWD, machine.path("odd/pipe"), FileType::Fifo, Mode::RUSR, 0).unwrap();

    assert_eq!(machine.sysfs().devices().unwrap(), []);
    let sys = machine.mount(&[]);
    assert_eq!(sys.names("odd"), ["top"]);
    for name in ["absolute", "climbing", "sly", "pipe"] {
        assert!(!sys.has(Path::new("odd").join(name)), "{name}");
    }
}

#[test]
fn a_directory_that_becomes_a_link_is_not_followed() {
    require!(fuse());
    let machine = Machine::new();
    machine.file("odd/outside", "public");
    fs::write(machine.root.path().join("outside"), "secret").unwrap();
    let sys = machine.mount(&[]);
    let file = File::open(sys.path("odd/outside")).unwrap();
    fs::remove_dir_all(machine.path("odd")).unwrap();
    symlink("..", machine.path("odd")).unwrap();
    assert_eq!(errno(file.read_at(&mut [0; 16], 0)), libc::ELOOP);
}

#[test]
fn the_hosts_root_only_files_are_refused_even_to_root() {
    require!(host_sysfs());
    let view = view(Sysfs::host().unwrap(), &[], ViewOptions::default());
    let (root, bus) = (Reader::new(0), Path::new("bus/cpu"));
    let files = view
        .list(&root, bus)
        .unwrap()
        .into_iter()
        .filter(|(_, kind, _)| *kind == FileKind::File);
    let opened: Vec<_> = files
        .map(|(name, ..)| (view.open(&root, &bus.join(&name)).map(drop), name))
        .collect();
    assert!(
        opened.contains(&(Ok(()), "drivers_autoprobe".into())),
        "{opened:?}"
    );
    assert!(
        opened.contains(&(Err(rustix::io::Errno::ACCESS), "drivers_probe".into())),
        "{opened:?}"
    );
}

/// Asserts that a GID slot reads as the kernel's empty ones do.
fn assert_slot_is_empty(sys: &MountedView, index: u32) {
    assert_eq!(sys.read(format!("{PORT}/gids/{index}")).trim(), NO_GID);
    for table in ["types", "ndevs"] {
        let mut file = File::open(sys.path(format!("{PORT}/gid_attrs/{table}/{index}"))).unwrap();
        assert_eq!(errno(file.read(&mut [0; 64])), libc::EINVAL);
    }
}

#[test]
fn empty_and_foreign_gid_slots_open_and_then_fail_with_einval() {
    require!(fuse());
    /// Lets readers see GID 0 alone, and checks what it is asked.
    struct OnlySlotZero;
    impl ReaderNetwork for OnlySlotZero {
        fn sees_gid(&self, pid: u32, device: &Device, port: u32, index: u32) -> bool {
            assert!(Path::new(&format!("/proc/self/task/{pid}")).exists());
            assert_eq!((device.name(), port), ("mlx5_0", 1));
            assert!(
                index == 0 || index == 4,
                "asked about the empty slot {index}"
            );
            index == 0
        }

        fn network_id(&self, _: u32) -> Option<u64> {
            unreachable!("a capture has no network namespaces")
        }

        fn mount_sysfs(&self, _: u32) -> std::io::Result<std::os::fd::OwnedFd> {
            unreachable!("a capture has no network namespaces")
        }
    }
    let machine = Machine::with_two_nics();
    for (table, value) in [
        ("gids", "fe80::4"),
        ("gid_attrs/types", "RoCE v2"),
        ("gid_attrs/ndevs", "pod4"),
    ] {
        machine.file(&format!("{PORT}/{table}/4"), value);
    }
    assert_eq!(
        machine
            .mount(&["mlx5_0"])
            .read(format!("{PORT}/gid_attrs/ndevs/4")),
        "pod4\n"
    );

    let options = ViewOptions {
        reader: Some(Arc::new(OnlySlotZero)),
        ..ViewOptions::default()
    };
    let sys = MountedView::new(view(machine.sysfs(), &["mlx5_0"], options));
    assert_eq!(sys.read(format!("{PORT}/gid_attrs/types/0")), "RoCE v2\n");
    assert_slot_is_empty(&sys, 1);
    assert_slot_is_empty(&sys, 4);
    assert_eq!(sys.names(format!("{PORT}/gids")), ["0", "1", "2", "3", "4"]);
}

#[test]
fn the_policy_can_hide_counters() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    machine.file("class/infiniband/mlx5_0/hw_counters/rx_pkts", 1);
    machine.file(&format!("{PORT}/cm_rx_msgs/req"), 1);
    let options = ViewOptions {
        hide_counters: true,
        ..ViewOptions::default()
    };
    let sys = MountedView::new(view(machine.sysfs(), &["mlx5_0"], options));
    assert_eq!(
        sys.names(PORT),
        ["gid_attrs", "gids", "link_layer", "pkeys", "rate", "state"]
    );
    assert!(!sys.has(format!("{PORT}/counters/port_xmit_data")));
    assert!(!sys.has("class/infiniband/mlx5_0/hw_counters"));
}
