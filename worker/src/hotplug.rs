//! Takes a removed device's node out of the sandbox's `/dev/infiniband`.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{AtFlags, Mode, OFlags, openat, unlinkat};
use rustix::io::Errno;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, bind, recv, socket_with};
use sysfsfs::Device;

/// The kernel announces a removal just before it takes the device out of sysfs.
const SETTLING: [Duration; 4] = [
    Duration::ZERO,
    Duration::from_millis(20),
    Duration::from_millis(200),
    Duration::from_secs(2),
];

pub fn watch(devices: Vec<Device>, nodes: BorrowedFd<'_>) -> anyhow::Result<()> {
    const KERNEL_EVENTS: u32 = 1;
    let directory = openat(nodes, ".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let events = socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(KOBJECT_UEVENT),
    )?;
    bind(&events, &SocketAddrNetlink::new(0, KERNEL_EVENTS))?;
    let thread = std::thread::Builder::new()
        .name("hotplug".to_owned())
        .stack_size(128 << 10);
    thread.spawn(move || follow(devices, &events, &directory))?;
    Ok(())
}

fn follow(mut devices: Vec<Device>, events: &OwnedFd, directory: &OwnedFd) {
    let mut event = [0; 1024];
    while !devices.is_empty() {
        match recv(events, &mut event, RecvFlags::empty()) {
            Ok((len, _)) if concerns_rdma(&event[..len]) => {}
            // Events were lost, so any of them may have been ours.
            Err(Errno::NOBUFS) => {}
            Ok(_) | Err(Errno::INTR) => continue,
            Err(_) => return,
        }
        for pause in SETTLING {
            std::thread::sleep(pause);
            let removed: Vec<_> = devices
                .extract_if(.., |device| !device.is_present())
                .collect();
            for device in &removed {
                tracing::warn!("{} has been removed from the host", device.name());
                let _ = device
                    .uverbs()
                    .map(|node| unlinkat(directory, node.name.as_str(), AtFlags::empty()));
            }
            if !removed.is_empty() {
                break;
            }
        }
    }
}

fn concerns_rdma(event: &[u8]) -> bool {
    let summary =
        String::from_utf8_lossy(event.split(|byte| *byte == 0).next().unwrap_or_default());
    summary.starts_with("remove@") && summary.contains("/infiniband")
}
