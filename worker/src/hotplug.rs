//! Follows the kernel's uevents, and takes the node of a removed device out of the sandbox's `/dev/infiniband`.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use passthrough::Processes;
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

/// Opens the socket on which the kernel sends its uevents.
pub fn listen() -> io::Result<OwnedFd> {
    /// The multicast group of the uevents that the kernel sends, as opposed to those of udev.
    const KERNEL_GROUP: u32 = 1;
    let events = socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(KOBJECT_UEVENT),
    )?;
    bind(&events, &SocketAddrNetlink::new(0, KERNEL_GROUP))?;
    Ok(events)
}

/// Starts a thread that has a device's node removed when the host loses the device. `devices` are in the broker's
/// order, and `events` is from [`listen`].
pub fn watch(devices: Vec<Device>, events: OwnedFd, processes: &Arc<Processes>) -> io::Result<()> {
    let (devices, processes) = ((0..).zip(devices).collect(), Arc::clone(processes));
    let thread = common::threads::small_thread("hotplug", 128);
    thread
        .spawn(move || follow(devices, &events, &processes))
        .map(drop)
}

/// Removes the nodes of the devices that have gone, and those from `devices`. Returns whether there was one.
fn remove_gone(devices: &mut Vec<(u16, Device)>, processes: &Processes) -> bool {
    let gone: Vec<_> = devices
        .extract_if(.., |(_, device)| !device.is_present())
        .collect();
    for (index, device) in &gone {
        // This fails if an earlier parser has removed the node.
        if processes.remove_node(*index).is_ok() {
            tracing::warn!("{device} has been removed from the host");
        }
    }
    !gone.is_empty()
}

/// Receives uevents and removes nodes, until no device is left or the socket fails.
fn follow(mut devices: Vec<(u16, Device)>, events: &OwnedFd, processes: &Processes) {
    // An earlier parser may have died between a uevent and the removal.
    remove_gone(&mut devices, processes);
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
            if remove_gone(&mut devices, processes) {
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
