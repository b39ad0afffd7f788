//! Follows the kernel's uevents, and takes the node of a removed device out of the sandbox's `/dev/infiniband`.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{AtFlags, Mode, OFlags, openat, unlinkat};
use rustix::io::Errno;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, bind, recv, socket_with};
use sysfsfs::Device;

/// The pauses before each look for a removed device after a uevent. One look is not enough, since the kernel
/// announces a removal just before it takes the device out of sysfs.
const RECHECK_DELAYS: [Duration; 4] = [
    Duration::ZERO,
    Duration::from_millis(20),
    Duration::from_millis(200),
    Duration::from_secs(2),
];

/// Starts a thread that unlinks a device's uverbs node from the directory `nodes` when the host loses the device.
pub fn watch(devices: Vec<Device>, nodes: BorrowedFd<'_>) -> anyhow::Result<()> {
    /// The multicast group of the uevents that the kernel sends, as opposed to those of udev.
    const KERNEL_GROUP: u32 = 1;
    // This descriptor is for the thread to keep, since this process closes those of its mounts once it has handed them
    // over.
    let directory = openat(nodes, ".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let events = socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(KOBJECT_UEVENT),
    )?;
    bind(&events, &SocketAddrNetlink::new(0, KERNEL_GROUP))?;
    let thread = common::threads::small_thread("hotplug", 128);
    thread.spawn(move || unlink_removed(devices, &events, &directory))?;
    Ok(())
}

/// Receives uevents and unlinks nodes, until no device is left or the socket fails.
fn unlink_removed(mut devices: Vec<Device>, events: &OwnedFd, directory: &OwnedFd) {
    let mut event = [0; 1024];
    while !devices.is_empty() {
        match recv(events, &mut event, RecvFlags::empty()) {
            Ok((len, _)) if is_rdma_removal(&event[..len]) => {}
            // The socket overflowed, and a lost event may have been the removal of a granted device.
            Err(Errno::NOBUFS) => {}
            Ok(_) | Err(Errno::INTR) => continue,
            Err(_) => return,
        }
        for pause in RECHECK_DELAYS {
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

/// Whether a uevent, which starts with `ACTION@DEVPATH` and a NUL, is the removal of an RDMA device or its node.
fn is_rdma_removal(event: &[u8]) -> bool {
    let summary =
        String::from_utf8_lossy(event.split(|byte| *byte == 0).next().unwrap_or_default());
    summary.starts_with("remove@") && summary.contains("/infiniband")
}
