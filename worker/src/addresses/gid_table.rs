//! Reads a device's GID tables from the host's sysfs. A GID is an address of a port; each port has a table of them.

use std::net::Ipv6Addr;

use sysfsfs::Device;

/// A slot of a GID table that holds an address.
pub struct GidSlot {
    /// The number of the port whose table it is.
    pub port: u32,
    /// The slot's position in the table, by which verbs name a source address.
    pub index: u32,
    /// The address.
    pub gid: Ipv6Addr,
    /// The name of the netdev that has the address, which a sandbox may have chosen. `None` on InfiniBand.
    pub netdev: Option<String>,
}

impl GidSlot {
    /// Reads one slot. Returns `None` if it is empty, or past the end of the table.
    pub fn read(device: &Device, port: u32, index: u32) -> Option<GidSlot> {
        GidSlot::with_gid(device, port, index, device.gid(port, index)?)
    }

    /// Reads the filled slots of all ports. It reads every slot, since removed addresses leave gaps of any length.
    pub fn all(device: &Device) -> impl Iterator<Item = GidSlot> {
        device.ports().into_iter().flat_map(move |port| {
            (0..)
                .map_while(move |index| Some((index, device.gid(port, index)?)))
                .filter_map(move |(index, gid)| GidSlot::with_gid(device, port, index, gid))
        })
    }

    /// Reads the netdev of a slot that was seen to hold `gid`. Returns `None` if the slot is empty.
    fn with_gid(device: &Device, port: u32, index: u32, gid: Ipv6Addr) -> Option<GidSlot> {
        if gid.is_unspecified() {
            return None;
        }
        let netdev = device.attribute(format!("ports/{port}/gid_attrs/ndevs/{index}"));
        // A RoCE slot always has a netdev, so one without was emptied since its GID was read. iWARP is Ethernet
        // too, but its table has a single slot.
        let is_roce = || {
            device.link_layer(port).as_deref() == Some("Ethernet") && device.gid(port, 1).is_some()
        };
        (netdev.is_some() || !is_roce()).then_some(GidSlot {
            port,
            index,
            gid,
            netdev,
        })
    }
}
