//! Tests of a view (a filtered sysfs) whose servers have no privilege, and are killed and replaced. They need root
//! and FUSE.

#[allow(dead_code)]
#[path = "../view/machine.rs"]
mod machine;
#[path = "../view/requirements.rs"]
mod requirements;
mod supervisor;

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, chown};
use std::path::Path;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use common::proc_status::ProcStatus;
use machine::Machine;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use requirements::{fuse, host_sysfs, require};
use rustix::fs::{Mode, OFlags, StatVfsMountFlags};
use supervisor::Supervisor;
use sysfsfs::{Device, ReaderNetwork, Sysfs};

const DEVICE: &str = "class/infiniband/mlx5_0";
const GUID: &str = "b83f:d203:00a1:0000\n";
const GID_SLOTS: u32 = 300;
const KILLS: u64 = 100;

fn main() {
    require!(fuse());
    require!(supervisor::isolate());
    let mut machine = Machine::new();
    machine.gid_slots = GID_SLOTS;
    machine.switch(0, 0, 2);
    macro_rules! run {
        ($($test:ident($($argument:expr)?)),*) => {$(
            $test($($argument)?);
            println!("test {} ... ok", stringify!($test));
        )*};
    }
    run!(
        what_readers_hold_outlives_many_servers(&machine),
        a_server_may_die_at_any_time_of_its_start(&machine),
        handles_of_different_servers_do_not_collide(&machine),
        garbage_in_the_state_file_gives_no_wrong_answer(&machine),
        a_private_capture_is_served_whole_with_its_modes(&machine),
        the_hosts_sysfs_is_served_without_privilege()
    );
}

fn supervise(machine: &Machine) -> Supervisor {
    Supervisor::new(Sysfs::at(machine.root.path()).unwrap(), &["mlx5_0"])
}

fn seeded(seed: u8) -> TestRng {
    TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32])
}

fn read_at(file: &File, offset: u64) -> io::Result<String> {
    let mut value = [0; 64];
    let length = file.read_at(&mut value, offset)?;
    Ok(String::from_utf8_lossy(&value[..length]).into())
}

fn count(directory: impl AsRef<Path>) -> io::Result<u32> {
    fs::read_dir(directory)?.try_fold(0, |count, entry| entry.map(|_| count + 1))
}

/// Asserts that `result` is `expected`, or else the error `allowed`. Returns whether it is the former.
fn is_right<T: PartialEq<U> + std::fmt::Debug, U: std::fmt::Debug>(
    result: io::Result<T>,
    expected: U,
    allowed: i32,
) -> bool {
    match &result {
        Ok(value) => assert_eq!(*value, expected),
        Err(error) => assert_eq!(error.raw_os_error(), Some(allowed)),
    }
    result.is_ok()
}

fn what_readers_hold_outlives_many_servers(machine: &Machine) {
    let sys = supervise(machine);
    let mut server = sys.start(&[]);
    let bound = sys.bind(DEVICE);
    std::env::set_current_dir(bound.join("ports/1")).unwrap();
    let file = File::open(bound.join("node_guid")).unwrap();
    let mut listing = fs::read_dir("gids").unwrap();
    listing.next().unwrap().unwrap();
    let identity = || {
        // Ask the server, not the kernel's cache.
        let flags = rustix::fs::AtFlags::STATX_FORCE_SYNC;
        let status = rustix::fs::statx(
            rustix::fs::CWD,
            &bound,
            flags,
            rustix::fs::StatxFlags::BASIC_STATS,
        )
        .unwrap();
        (
            status.stx_ino,
            status.stx_mtime.tv_sec,
            status.stx_mtime.tv_nsec,
        )
    };
    let before = identity();

    let aborted = libc::ECONNABORTED;
    let readers: [&(dyn Fn() -> bool + Sync); 4] = [
        &|| is_right(read_at(&file, 0), GUID, aborted),
        &|| is_right(fs::read_to_string(bound.join("node_guid")), GUID, aborted),
        &|| is_right(count("gids"), GID_SLOTS, aborted),
        &|| {
            is_right(
                fs::read_to_string(sys.path(DEVICE).join("node_guid")),
                GUID,
                aborted,
            )
        },
    ];
    let (stop, failures, started) = (AtomicBool::new(false), AtomicU64::new(0), Barrier::new(5));
    server = std::thread::scope(|scope| {
        for reader in readers {
            scope.spawn(|| {
                started.wait();
                while !stop.load(Relaxed) {
                    failures.fetch_add((!reader()).into(), Relaxed);
                }
            });
        }
        started.wait();
        let mut random = seeded(0);
        for _ in 0..KILLS {
            std::thread::sleep(Duration::from_micros(random.next_u64() % 8000));
            server.kill();
            server = sys.start(&[]);
            assert_eq!(identity(), before);
        }
        stop.store(true, Relaxed);
        server
    });
    // A server reads one request at a time, so a kill fails one at most.
    assert!(
        (1..=KILLS).contains(&failures.load(Relaxed)),
        "{failures:?}"
    );
    assert!(readers.iter().all(|reader| reader()));
    assert_eq!(listing.map(Result::unwrap).count(), GID_SLOTS as usize - 1);
    assert_eq!(count(sys.path("class/infiniband")).unwrap(), 1);
    assert!(sys.state_file().metadata().unwrap().blocks() * 512 <= 2 << 20);

    std::env::set_current_dir("/").unwrap();
    sys.unmount();
    assert!(!sys.connection.is_gone());
    drop(file);
    assert_eq!(server.wait().exit_status(), Some(0));
    assert!(sys.connection.is_gone());
}

fn a_server_may_die_at_any_time_of_its_start(machine: &Machine) {
    for delay in 0..12 {
        let sys = supervise(machine);
        let first = sys.start(&[]);
        std::thread::sleep(Duration::from_micros(delay * delay * 30));
        first.kill();
        let second = sys.start(&[]);
        let guid = fs::read_to_string(sys.path(DEVICE).join("node_guid"));
        is_right(guid, GUID, libc::ECONNREFUSED);
        second.kill();
    }
    // An endpoint that was never served leaves INIT to the next.
    let sys = supervise(machine);
    drop(sys.connection.endpoint());
    let server = sys.start(&[]);
    assert_eq!(count(sys.path("class/infiniband")).unwrap(), 1);
    server.kill();
}

fn handles_of_different_servers_do_not_collide(machine: &Machine) {
    let sys = supervise(machine);
    let first = sys.start(&[]);
    let old = File::open(sys.path(DEVICE).join("node_guid")).unwrap();
    first.kill();
    let second = sys.start(&[]);
    let new = File::open(sys.path(DEVICE).join("node_desc")).unwrap();
    assert_eq!(read_at(&new, 0).unwrap(), "node7 HCA\n");
    assert_eq!(read_at(&old, 1).unwrap(), GUID[1..]);
    drop((old, new));
    second.kill();
}

fn garbage_in_the_state_file_gives_no_wrong_answer(machine: &Machine) {
    let sys = supervise(machine);
    let (state, path) = (sys.state_file(), sys.path(DEVICE).join("node_guid"));
    assert!(state.set_len(0).is_err());
    let mut server = sys.start(&[]);
    let mut stale = 0;
    for seed in 0..24 {
        let file = File::open(&path).unwrap();
        server.kill();
        let mut random = seeded(seed);
        for _ in 0..1 << (seed % 12) {
            // Small numbers make plausible indexes. Word 0 tells whether INIT was read, and has its own case below.
            let word = random.next_u64() >> [0, 60][usize::from(seed / 12)];
            let offset = 8 * (1 + random.next_u64() % 256);
            state.write_all_at(&word.to_ne_bytes(), offset).unwrap();
        }
        server = sys.start(&[]);
        stale += u32::from(!is_right(read_at(&file, 0), GUID, libc::ESTALE));
        assert_eq!(fs::read_to_string(&path).unwrap(), GUID, "seed {seed}");
    }
    assert!(stale > 0);

    // A server that wrongly waits for INIT fails one request and ends, and the next one works.
    server.kill();
    state.write_all_at(&[0; 8], 0).unwrap();
    let misled = sys.start(&[]);
    // The request that it fails may be that of `stat`, or an earlier one that needs no reply.
    let mut stat = std::process::Command::new("stat");
    stat.arg("-f")
        .arg(sys.path(""))
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let mut stat = stat.spawn().unwrap();
    assert_eq!(misled.wait().exit_status(), Some(1));
    let server = sys.start(&[]);
    stat.wait().unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), GUID);
    server.kill();
}

fn a_private_capture_is_served_whole_with_its_modes(machine: &Machine) {
    let large: Vec<_> = (0..251_u8).cycle().take(100_000).collect();
    let name = format!("private/{}", "n".repeat(255));
    machine.bytes(&name, &large);
    chown(machine.path(&name), Some(12), Some(34)).unwrap();
    let modes = [("", 0o700), ("private", 0o700), (&name, 0o600)];
    for (path, mode) in modes {
        fs::set_permissions(machine.path(path), Permissions::from_mode(mode)).unwrap();
    }
    let sys = supervise(machine);
    assert!(sys.sysfs.descriptors().is_empty());
    let server = sys.start(&[]);
    assert_eq!(fs::read(sys.path(&name)).unwrap(), large);
    for (path, _) in modes {
        let access = |path: &Path| {
            path.metadata()
                .map(|it| (it.mode(), it.uid(), it.gid()))
                .unwrap()
        };
        assert_eq!(access(&sys.path(path)), access(&machine.path(path)));
    }
    server.kill();
}

/// Puts every reader in the network namespace of one sysfs mount.
struct OneNetwork(OwnedFd);

impl ReaderNetwork for OneNetwork {
    fn sees_gid(&self, _: u32, _: &Device, _: u32, _: u32) -> bool {
        true
    }

    fn network_id(&self, _: u32) -> Option<u64> {
        Some(7)
    }

    fn mount_sysfs(&self, _: u32) -> io::Result<OwnedFd> {
        self.0.try_clone()
    }
}

fn the_hosts_sysfs_is_served_without_privilege() {
    require!(host_sysfs());
    let mut sys = Supervisor::new(Sysfs::host().unwrap(), &[]);
    let [root] = sys.sysfs.descriptors()[..] else {
        panic!("a kernel's sysfs has one descriptor");
    };
    let above = rustix::fs::openat(root, "../..", OFlags::PATH, Mode::empty()).unwrap();
    let identity = |file| {
        rustix::fs::fstat(file)
            .map(|it| (it.st_dev, it.st_ino))
            .unwrap()
    };
    assert_eq!(identity(above.as_fd()), identity(root));
    assert!(
        rustix::fs::fstatvfs(root)
            .unwrap()
            .f_flag
            .contains(StatVfsMountFlags::RDONLY)
    );

    let server = sys.start(&[]);
    assert_eq!(count(sys.path("devices/virtual/net")).unwrap(), 0);
    server.kill();

    let namespace = File::open("/proc/self/ns/net").unwrap();
    let mount = common::mount::sysfs(namespace.as_fd()).unwrap();
    let kept = [mount.as_raw_fd()];
    sys.options.reader = Some(Arc::new(OneNetwork(mount)));
    let server = sys.start(&kept);
    for path in ["class/net/lo/mtu", "devices/system/cpu/online"] {
        assert_eq!(
            fs::read(sys.path(path)).unwrap(),
            fs::read(Path::new("/sys").join(path)).unwrap()
        );
    }
    let refused = File::open(sys.path("bus/cpu/drivers_probe")).unwrap_err();
    assert_eq!(refused.raw_os_error(), Some(libc::EACCES));
    let status = ProcStatus::of(server.0.as_raw_pid().cast_unsigned()).unwrap();
    assert_eq!(status.field("CapPrm").unwrap().trim(), "0000000000000000");
    let kibibytes = status
        .field("VmRSS")
        .unwrap()
        .trim_end_matches("kB")
        .trim()
        .parse::<u32>()
        .unwrap();
    assert!(kibibytes < 8192, "{kibibytes} KiB");
    server.kill();
}
