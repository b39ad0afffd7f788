//! Measures the time to mount the view (the filtered sysfs) and its memory, for a made-up machine with 32 NICs
//! and 8 GPUs and for one ten times as large. Fails if either is over budget.
//!
//! A child process serves the view, so that the figures are those of the server alone.

#[path = "../tests/view/machine.rs"]
mod machine;

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io};

use common::proc_status::ProcStatus;
use machine::Machine;
use sysfsfs::{Sysfs, View, ViewOptions};

/// How many mounts are timed, to take their median.
const MOUNTS: usize = 11;
const GID_SLOTS: u32 = 256;
/// The smaller machine's budget for time.
const MAX_MOUNT_TIME: Duration = Duration::from_millis(100);
/// The smaller machine's budget for peak resident memory.
const MAX_MEBIBYTES: f64 = 16.0;

/// The figures of one machine that the budget applies to.
struct Cost {
    mount_time: Duration,
    peak_mebibytes: f64,
}

fn main() -> ExitCode {
    if let [_, command, root, directory] = &env::args().collect::<Vec<_>>()[..]
        && command == "serve"
    {
        serve(Path::new(root), Path::new(directory));
        return ExitCode::SUCCESS;
    }
    println!("NICs GPUs   paths    mount      idle  after find  empty GID slot");
    let (base, tenfold) = (measure(8), measure(80));
    let time_ratio = tenfold.mount_time.div_duration_f64(base.mount_time);
    let memory_ratio = tenfold.peak_mebibytes / base.peak_mebibytes;
    println!(
        "Ten times the machine: {time_ratio:.1} times the time, {memory_ratio:.1} times the memory."
    );
    if base.mount_time < MAX_MOUNT_TIME
        && base.peak_mebibytes < MAX_MEBIBYTES
        && time_ratio.max(memory_ratio) <= 10.0
    {
        return ExitCode::SUCCESS;
    }
    eprintln!("Over budget: {MAX_MOUNT_TIME:?}, {MAX_MEBIBYTES} MiB, and ten times the cost.");
    ExitCode::FAILURE
}

/// Mounts a view of the capture at `root` on `directory`, prints a line, and serves until standard input
/// closes.
fn serve(root: &Path, directory: &Path) {
    let sysfs = Sysfs::at(root).unwrap();
    let view = View::new(
        sysfs.clone(),
        sysfs.devices().unwrap(),
        ViewOptions::default(),
    )
    .unwrap();
    let covers = view.covers();
    let _mounted = sysfsfs::mount(view, directory).unwrap();
    println!("{covers:?}");
    io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

/// A child process that runs [`serve`]. Dropping it closes its standard input and waits for it.
struct Server(Child);

impl Server {
    /// Starts a server, and returns once a device can be read through its view.
    fn start(root: &Path, directory: &Path) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .arg("serve")
            .args([root, directory])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut server = Self(command.spawn().unwrap());
        BufReader::new(server.0.stdout.as_mut().unwrap())
            .read_line(&mut String::new())
            .unwrap();
        fs::read(directory.join("class/infiniband/mlx5_0/node_guid")).unwrap();
        server
    }

    fn peak_mebibytes(&self) -> f64 {
        let status = ProcStatus::of(self.0.id()).unwrap();
        let peak = status.field("VmHWM").unwrap();
        peak.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}

/// Builds a machine with four NICs for each of its `gpus`, and prints its row of the table.
fn measure(gpus: u32) -> Cost {
    let mut machine = Machine::new();
    machine.gid_slots = GID_SLOTS;
    (0..gpus).for_each(|domain| machine.switch(domain, i32::from(domain >= gpus / 2), 4));
    let directory = tempfile::tempdir().unwrap();
    let (root, sys) = (machine.root.path(), directory.path());

    let mut times = [(); MOUNTS].map(|()| {
        let start = Instant::now();
        let _server = Server::start(root, sys);
        start.elapsed()
    });
    times.sort();
    let mount_time = times[MOUNTS / 2];

    let server = Server::start(root, sys);
    let idle = server.peak_mebibytes();
    let start = Instant::now();
    for index in 1..GID_SLOTS {
        let slot = sys.join(format!(
            "class/infiniband/mlx5_0/ports/1/gid_attrs/types/{index}"
        ));
        fs::File::open(slot)
            .unwrap()
            .read(&mut [0; 64])
            .unwrap_err();
    }
    let per_slot = (start.elapsed() / (GID_SLOTS - 1)).as_micros();
    // Printing the size makes `find` look every path up, and so the kernel hold its inode.
    let found = Command::new("find")
        .arg(sys)
        .args(["-printf", "%s\n"])
        .output()
        .unwrap();
    assert!(found.status.success());
    let (paths, peak_mebibytes) = (found.stdout.lines().count(), server.peak_mebibytes());
    let milliseconds = mount_time.as_secs_f64() * 1000.0;
    println!(
        "{:4} {gpus:4} {paths:7} {milliseconds:5.1} ms {idle:5.1} MiB {peak_mebibytes:7.1} MiB {per_slot:12} µs",
        gpus * 4
    );
    Cost {
        mount_time,
        peak_mebibytes,
    }
}
