//! The netlink queries that the worker, the host process that serves a sandbox, makes of one network namespace:
//! rtnetlink about its links (netdevs) and their addresses, and RDMA netlink about devices and ports.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;

use abi::netlink::RecordHeader;
use common::netlink::{Netlink, Query, attribute, number, text};
use passthrough::Processes;
use zerocopy::IntoBytes;

/// The kinds of link that send through the link in their `IFLA_LINK`. A veth has that attribute too, but it names
/// only its peer.
const STACKED_KINDS: [&[u8]; 6] = [
    b"vlan", b"macvlan", b"macvtap", b"ipvlan", b"ipvtap", b"macsec",
];
/// The size of `struct ifinfomsg`, which has the link's index at offset 4.
const LINK_HEADER_LEN: usize = 16;
/// The size of `struct ifaddrmsg`, which has the link's index at offset 4.
const ADDRESS_HEADER_LEN: usize = 8;
/// The attribute that asks the kernel to leave a link's counters out of its answer.
const SKIP_STATISTICS: (u16, &[u8]) = (
    libc::IFLA_EXT_MASK,
    &libc::RTEXT_FILTER_SKIP_STATS.to_ne_bytes(),
);

/// The attribute of `RTM_GETNSID` that holds the id, from `net_namespace.h`.
const NETNSA_NSID: u16 = 1;
/// The attribute of `RTM_GETNSID` that names a namespace by a descriptor.
const NETNSA_FD: u16 = 3;

/// RDMA netlink's message types (`RDMA_NLDEV_CMD_*`) and attributes (`RDMA_NLDEV_ATTR_*`), from `rdma_netlink.h`.
mod nldev {
    /// `RDMA_NL_NLDEV`, at its place in a message type.
    const CLIENT: u16 = 5 << 10;
    /// The query for a device, or in a dump for all.
    pub const GET: u16 = CLIENT | 1;
    /// The query for a port.
    pub const PORT_GET: u16 = CLIENT | 5;
    /// The query for the settings of the RDMA subsystem.
    pub const SYS_GET: u16 = CLIENT | 6;
    /// The query for a character device, such as a uverbs node.
    pub const GET_CHARDEV: u16 = CLIENT | 15;
    /// A device's index, as a `u32`.
    pub const DEV_INDEX: u16 = 1;
    /// A device's name, as a C string.
    pub const DEV_NAME: u16 = 2;
    /// A port's number, as a `u32`.
    pub const PORT_INDEX: u16 = 3;
    /// The index of a port's netdev, as a `u32`.
    pub const NDEV_INDEX: u16 = 50;
    /// The kind of character device, as a C string.
    pub const CHARDEV_TYPE: u16 = 69;
    /// A device's `enum rdma_driver_id`, as a `u32`.
    pub const UVERBS_DRIVER_ID: u16 = 73;
}

/// A netdev, as the kernel names it beside a GID. Neither form says which namespace it is in.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Netdev {
    /// The interface index, which a verbs query gives.
    Index(u32),
    /// The interface name, which sysfs gives.
    Name(String),
}

/// A port of an RDMA device, as RDMA netlink names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DevicePort {
    /// The kernel's index of the device.
    pub device: u32,
    /// The port's number on that device.
    pub port: u32,
}

/// What the worker needs to know of a link.
pub struct LinkInfo {
    /// The interface index, which is unique only in the link's namespace.
    pub index: u32,
    /// The Ethernet address, if the link has one.
    pub mac: Option<[u8; 6]>,
    /// The link that this one sends through, if it is a VLAN, a macvlan or the like.
    pub lower: Option<LowerLink>,
}

/// The link that a stacked one sends through.
pub struct LowerLink {
    /// The interface index, in the lower link's own namespace.
    pub index: u32,
    /// The id by which the upper link's namespace knows that of the lower link. `None` if they are the same.
    pub namespace: Option<u32>,
}

/// An rtnetlink socket and an RDMA netlink socket, both of one network namespace.
pub struct NetlinkClient {
    route: Netlink,
    rdma: Netlink,
}

impl NetlinkClient {
    /// Opens the sockets in the calling thread's network namespace.
    pub fn open() -> io::Result<NetlinkClient> {
        Ok(NetlinkClient {
            route: Netlink::open(libc::NETLINK_ROUTE)?,
            rdma: Netlink::open(libc::NETLINK_RDMA)?,
        })
    }

    /// Has the broker open the sockets in the network namespace `network`.
    pub(super) fn open_in(processes: &Processes, network: &File) -> io::Result<NetlinkClient> {
        Ok(NetlinkClient {
            route: Netlink::over(processes.open_netlink(network, false)?)?,
            rdma: Netlink::over(processes.open_netlink(network, true)?)?,
        })
    }

    /// Looks up one link.
    pub(super) fn link(&self, netdev: &Netdev) -> io::Result<LinkInfo> {
        let mut header = [0; LINK_HEADER_LEN];
        let mut attributes = vec![SKIP_STATISTICS];
        let terminated;
        match netdev {
            Netdev::Index(index) => header[4..8].copy_from_slice(&index.to_ne_bytes()),
            Netdev::Name(name) => {
                terminated = format!("{name}\0");
                attributes.push((libc::IFLA_IFNAME, terminated.as_bytes()));
            }
        }
        let query = Query(libc::RTM_GETLINK, &header, &attributes);
        LinkInfo::parse(&self.route.get(query)?).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    /// Lists the members of a bond, a team or a bridge. Any other link has none.
    pub(super) fn members(&self, master: &LinkInfo) -> io::Result<Vec<LinkInfo>> {
        let index = master.index.to_ne_bytes();
        let filter = [SKIP_STATISTICS, (libc::IFLA_MASTER, &index)];
        let query = Query(libc::RTM_GETLINK, &[0; LINK_HEADER_LEN], &filter);
        let members = self.route.dump(query)?;
        Ok(members.iter().filter_map(|m| LinkInfo::parse(m)).collect())
    }

    /// Lists a link's IP addresses in the form of GIDs, so with IPv4 mapped into IPv6.
    pub(super) fn addresses(&self, link: &LinkInfo) -> io::Result<Vec<Ipv6Addr>> {
        let mut header = [0; ADDRESS_HEADER_LEN];
        header[4..].copy_from_slice(&link.index.to_ne_bytes());
        let as_gid = |message: &Vec<u8>| {
            let attributes = message.get(ADDRESS_HEADER_LEN..)?;
            let address = attribute(attributes, libc::IFA_LOCAL)
                .or_else(|| attribute(attributes, libc::IFA_ADDRESS))?;
            match <[u8; 4]>::try_from(address) {
                Ok(short) => Some(Ipv4Addr::from(short).to_ipv6_mapped()),
                Err(_) => <[u8; 16]>::try_from(address).ok().map(Ipv6Addr::from),
            }
        };
        let messages = self.route.dump(Query(libc::RTM_GETADDR, &header, &[]))?;
        Ok(messages.iter().filter_map(as_gid).collect())
    }

    /// The id by which this namespace knows another, if it has assigned one.
    pub(super) fn namespace_id(&self, namespace: &File) -> io::Result<Option<u32>> {
        let descriptor = namespace.as_raw_fd().to_ne_bytes();
        let query = Query(libc::RTM_GETNSID, &[0; 4], &[(NETNSA_FD, &descriptor)]);
        let answer = self.route.get(query)?;
        // The attributes follow a padded `struct rtgenmsg`. An id of -1 means that none is assigned.
        let id = attribute(answer.get(4..).unwrap_or_default(), NETNSA_NSID).and_then(number);
        Ok(id.filter(|id| *id != u32::MAX))
    }

    /// The kernel's index of the RDMA device `name`, or `None` if this namespace has no such device.
    pub(crate) fn device_index(&self, name: &str) -> io::Result<Option<u32>> {
        let devices = self.rdma.dump(Query(nldev::GET, &[], &[]))?;
        Ok(devices
            .iter()
            .find(|device| attribute(device, nldev::DEV_NAME).map(text) == Some(name.as_bytes()))
            .and_then(|device| number(attribute(device, nldev::DEV_INDEX)?)))
    }

    /// The `enum rdma_driver_id` of the RDMA device `name`, which must have a uverbs node. `None` if this namespace
    /// has no such device, or the kernel does not say.
    pub fn driver_id(&self, name: &str) -> io::Result<Option<u32>> {
        let Some(index) = self.device_index(name)? else {
            return Ok(None);
        };
        let attributes = [
            (nldev::DEV_INDEX, &index.to_ne_bytes()[..]),
            (nldev::CHARDEV_TYPE, b"uverbs\0"),
        ];
        let answer = self.rdma.get(Query(nldev::GET_CHARDEV, &[], &attributes))?;
        Ok(attribute(&answer, nldev::UVERBS_DRIVER_ID).and_then(number))
    }

    /// Makes the queries that libibverbs and librdmacm make, about `devices` alone: each is an index, and the
    /// stable name to report, if any. Returns each query and its answer in the format of [`abi::netlink`], from which
    /// our library in the sandbox answers those queries.
    pub(crate) fn record_answers<'a>(
        &self,
        devices: impl Iterator<Item = (u32, Option<&'a str>)>,
    ) -> io::Result<Vec<u8>> {
        let mut records = Vec::new();
        let mut ask = |kind, attributes: &[(u16, &[u8])], name: Option<&str>| {
            let query = Query(kind, &[], attributes);
            let (question, mut answer) = (query.payload(), self.rdma.get(query)?);
            if let Some(name) = name {
                answer = with_device_name(&answer, name);
            }
            let record = RecordHeader {
                kind,
                question_len: u16::try_from(question.len()).map_err(io::Error::other)?,
                answer_len: u16::try_from(answer.len()).map_err(io::Error::other)?,
            };
            records.extend([record.as_bytes(), &question, &answer].concat());
            io::Result::Ok(())
        };
        for (index, name) in devices {
            let device = (nldev::DEV_INDEX, &index.to_ne_bytes()[..]);
            ask(nldev::GET, &[device], name)?;
            ask(
                nldev::GET_CHARDEV,
                &[device, (nldev::CHARDEV_TYPE, b"uverbs\0")],
                name,
            )?;
        }
        ask(nldev::SYS_GET, &[], None)?;
        // This query fails on a host that has no rdma_cm node, which is no error.
        let _ = ask(
            nldev::GET_CHARDEV,
            &[(nldev::CHARDEV_TYPE, b"rdma_cm\0")],
            None,
        );
        Ok(records)
    }

    /// The interface index of the port's own netdev, or `None` unless that is in this namespace. Fails with `EINVAL`
    /// if the device belongs exclusively to another namespace.
    pub(super) fn netdev_of(&self, port: DevicePort) -> io::Result<Option<u32>> {
        let attributes = [
            (nldev::DEV_INDEX, &port.device.to_ne_bytes()[..]),
            (nldev::PORT_INDEX, &port.port.to_ne_bytes()),
        ];
        let answer = self.rdma.get(Query(nldev::PORT_GET, &[], &attributes))?;
        Ok(attribute(&answer, nldev::NDEV_INDEX).and_then(number))
    }
}

/// Returns the attributes of an RDMA netlink message with `name` as the device's name, if they have one.
fn with_device_name(mut attributes: &[u8], name: &str) -> Vec<u8> {
    let name = format!("{name}\0");
    let replacement = Query(0, &[], &[(nldev::DEV_NAME, name.as_bytes())]).payload();
    let mut result = Vec::new();
    // An attribute starts with its length and its type, and is padded to 4 bytes.
    while let Some(&[len_0, len_1, kind_0, kind_1]) = attributes.first_chunk() {
        let len = usize::from(u16::from_ne_bytes([len_0, len_1])).next_multiple_of(4);
        let (first, rest) = attributes.split_at(len.clamp(4, attributes.len()));
        let is_name = u16::from_ne_bytes([kind_0, kind_1]) == nldev::DEV_NAME;
        result.extend(if is_name { &replacement } else { first });
        attributes = rest;
    }
    result
}

impl LinkInfo {
    /// Parses the payload of an `RTM_NEWLINK` message.
    fn parse(message: &[u8]) -> Option<LinkInfo> {
        let (header, attributes) = message.split_at_checked(LINK_HEADER_LEN)?;
        let value = |kind| attribute(attributes, kind);
        let kind =
            value(libc::IFLA_LINKINFO).and_then(|info| attribute(info, libc::IFLA_INFO_KIND));
        let is_stacked = kind.is_some_and(|kind| STACKED_KINDS.contains(&text(kind)));
        let lower = value(libc::IFLA_LINK).and_then(number);
        Some(LinkInfo {
            index: number(&header[4..])?,
            mac: value(libc::IFLA_ADDRESS).and_then(|mac| mac.try_into().ok()),
            lower: lower.filter(|_| is_stacked).map(|index| LowerLink {
                index,
                namespace: value(libc::IFLA_LINK_NETNSID).and_then(number),
            }),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_of_any_length_replaces_the_hosts() {
        let message = |name: &str| {
            let name = format!("{name}\0");
            let attributes = [
                (nldev::DEV_INDEX, &[7, 0, 0, 0][..]),
                (nldev::DEV_NAME, name.as_bytes()),
                (nldev::CHARDEV_TYPE, b"uverbs\0"),
            ];
            Query(0, &[], &attributes).payload()
        };
        for (host, stable) in [
            ("roceP1p1s0f0", "mlx5_0"),
            ("a", "mlx5_10"),
            ("abc", "rxe0"),
        ] {
            assert_eq!(with_device_name(&message(host), stable), message(stable));
        }
    }
}
