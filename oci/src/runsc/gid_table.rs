//! Reads the GID tables of RoCE ports from sysfs. A GID is an address of an RDMA port. The kernel derives them from the
//! IP addresses of the port's network interfaces (netdevs).

use std::net::Ipv6Addr;

use sysfsfs::Device;

use crate::netdevs::config::NetdevConfig;

/// A filled entry of a port's GID table.
pub struct GidEntry {
    device: Device,
    port: u32,
    /// The entry's position in the table.
    index: u32,
    /// The GID, which is an IPv6 address or a mapped IPv4 one.
    pub address: Ipv6Addr,
    /// The name of the netdev that has the address.
    netdev: String,
}

impl GidEntry {
    /// Reads the filled entries of all the device's Ethernet ports. An entry whose netdev cannot be read is left
    /// out.
    pub fn all(device: &Device) -> Vec<GidEntry> {
        let is_roce = |port: &u32| device.link_layer(*port).as_deref() == Some("Ethernet");
        let mut entries = Vec::new();
        for port in device.ports().into_iter().filter(is_roce) {
            let table = (0..).map_while(|index| Some((index, device.gid(port, index)?)));
            let filled = table.filter(|(_, address)| !address.is_unspecified());
            entries.extend(filled.filter_map(|(index, address)| {
                Some(GidEntry {
                    device: device.clone(),
                    port,
                    index,
                    address,
                    netdev: device.attribute(format!("ports/{port}/gid_attrs/ndevs/{index}"))?,
                })
            }));
        }
        entries
    }

    /// Whether the kernel made this entry from one of the addresses of `link`.
    pub fn comes_from(&self, link: &NetdevConfig) -> bool {
        self.netdev == link.name && link.gids().any(|address| address == self.address)
    }

    /// Whether the table still has this GID at this index.
    pub fn is_still_in_table(&self) -> bool {
        self.device.gid(self.port, self.index) == Some(self.address)
    }

    /// Whether both entries are the same address on the same netdev and port, at whatever index.
    pub fn is_same_gid(&self, other: &GidEntry) -> bool {
        (&self.device, self.port, self.address, &self.netdev)
            == (&other.device, other.port, other.address, &other.netdev)
    }
}
