//! What the kernel says about the links and RDMA devices of one network namespace.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;

use abi::netlink::Record;
use zerocopy::IntoBytes;

use common::netlink::{Netlink, Query, attribute, number, text};

/// The kinds of link that send through their `IFLA_LINK`. A veth's is merely its peer.
const STACKED_KINDS: [&[u8]; 6] = [
    b"vlan", b"macvlan", b"macvtap", b"ipvlan", b"ipvtap", b"macsec",
];
const LINK_HEADER_LEN: usize = 16;
const ADDRESS_HEADER_LEN: usize = 8;
/// `RTEXT_FILTER_SKIP_STATS`
const SKIP_STATISTICS: (u16, &[u8]) = (libc::IFLA_EXT_MASK, &8u32.to_ne_bytes());

/// From `net_namespace.h`.
const NETNSA_NSID: u16 = 1;
const NETNSA_FD: u16 = 3;

/// From `rdma_netlink.h`.
mod nldev {
    const CLIENT: u16 = 5 << 10;
    pub const GET: u16 = CLIENT | 1;
    pub const PORT_GET: u16 = CLIENT | 5;
    pub const SYS_GET: u16 = CLIENT | 6;
    pub const GET_CHARDEV: u16 = CLIENT | 15;
    pub const DEV_INDEX: u16 = 1;
    pub const DEV_NAME: u16 = 2;
    pub const PORT_INDEX: u16 = 3;
    pub const NDEV_INDEX: u16 = 50;
    pub const CHARDEV_TYPE: u16 = 69;
    pub const UVERBS_DRIVER_ID: u16 = 73;
}

/// How a GID names its netdev: by index in a query, and by name in sysfs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Netdev {
    Index(u32),
    Name(String),
}

/// A port, with the kernel's index of its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Port {
    pub device: u32,
    pub number: u32,
}

pub struct Link {
    pub index: u32,
    pub mac: Option<[u8; 6]>,
    pub lower: Option<Lower>,
}

/// The link that a stacked one sends through.
pub struct Lower {
    pub index: u32,
    /// The upper link's namespace's id for the lower's, if they differ.
    pub namespace: Option<u32>,
}

pub struct Links {
    route: Netlink,
    rdma: Netlink,
}

impl Links {
    /// Those of this thread's namespace.
    pub fn open() -> io::Result<Links> {
        Ok(Links {
            route: Netlink::open(libc::NETLINK_ROUTE)?,
            rdma: Netlink::open(libc::NETLINK_RDMA)?,
        })
    }

    pub fn link(&self, netdev: &Netdev) -> io::Result<Link> {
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
        Link::parse(&self.route.get(query)?).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    /// The members of a bond, a team or a bridge.
    pub fn members(&self, master: &Link) -> io::Result<Vec<Link>> {
        let index = master.index.to_ne_bytes();
        let filter = [SKIP_STATISTICS, (libc::IFLA_MASTER, &index)];
        let query = Query(libc::RTM_GETLINK, &[0; LINK_HEADER_LEN], &filter);
        let members = self.route.dump(query)?;
        Ok(members.iter().filter_map(|m| Link::parse(m)).collect())
    }

    /// A link's IP addresses, as GIDs.
    pub fn addresses(&self, link: &Link) -> io::Result<Vec<Ipv6Addr>> {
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

    /// This namespace's id for another.
    pub fn id_of(&self, namespace: &File) -> io::Result<Option<u32>> {
        let descriptor = namespace.as_raw_fd().to_ne_bytes();
        let query = Query(libc::RTM_GETNSID, &[0; 4], &[(NETNSA_FD, &descriptor)]);
        let answer = self.route.get(query)?;
        let id = attribute(answer.get(4..).unwrap_or_default(), NETNSA_NSID).and_then(number);
        Ok(id.filter(|id| *id != u32::MAX))
    }

    pub fn device_index(&self, name: &str) -> io::Result<Option<u32>> {
        let devices = self.rdma.dump(Query(nldev::GET, &[], &[]))?;
        Ok(devices
            .iter()
            .find(|device| attribute(device, nldev::DEV_NAME).map(text) == Some(name.as_bytes()))
            .and_then(|device| number(attribute(device, nldev::DEV_INDEX)?)))
    }

    /// The `rdma_driver_id` of a device that has a uverbs node.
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

    /// Asks what libibverbs and librdmacm ask, about these devices alone, and returns the [`Record`]s.
    pub fn answers_about(&self, devices: impl Iterator<Item = u32>) -> io::Result<Vec<u8>> {
        let mut records = Vec::new();
        let mut ask = |kind, attributes: &[(u16, &[u8])]| {
            let query = Query(kind, &[], attributes);
            let (question, answer) = (query.payload(), self.rdma.get(query)?);
            let record = Record {
                kind,
                question_len: question.len() as u16,
                answer_len: answer.len() as u16,
            };
            records.extend([record.as_bytes(), &question, &answer].concat());
            io::Result::Ok(())
        };
        for index in devices {
            let device = (nldev::DEV_INDEX, &index.to_ne_bytes()[..]);
            ask(nldev::GET, &[device])?;
            ask(
                nldev::GET_CHARDEV,
                &[device, (nldev::CHARDEV_TYPE, b"uverbs\0")],
            )?;
        }
        ask(nldev::SYS_GET, &[])?;
        // The host may have none.
        let _ = ask(nldev::GET_CHARDEV, &[(nldev::CHARDEV_TYPE, b"rdma_cm\0")]);
        Ok(records)
    }

    /// The index of the port's own netdev, which the kernel tells only the namespace that has it.
    /// EINVAL means that the device belongs exclusively to another namespace.
    pub fn netdev_of(&self, port: Port) -> io::Result<Option<u32>> {
        let attributes = [
            (nldev::DEV_INDEX, &port.device.to_ne_bytes()[..]),
            (nldev::PORT_INDEX, &port.number.to_ne_bytes()),
        ];
        let answer = self.rdma.get(Query(nldev::PORT_GET, &[], &attributes))?;
        Ok(attribute(&answer, nldev::NDEV_INDEX).and_then(number))
    }
}

impl Link {
    fn parse(message: &[u8]) -> Option<Link> {
        let (header, attributes) = message.split_at_checked(LINK_HEADER_LEN)?;
        let value = |kind| attribute(attributes, kind);
        let kind =
            value(libc::IFLA_LINKINFO).and_then(|info| attribute(info, libc::IFLA_INFO_KIND));
        let is_stacked = kind.is_some_and(|kind| STACKED_KINDS.contains(&text(kind)));
        let lower = value(libc::IFLA_LINK).and_then(number);
        Some(Link {
            index: number(&header[4..])?,
            mac: value(libc::IFLA_ADDRESS).and_then(|mac| mac.try_into().ok()),
            lower: lower.filter(|_| is_stacked).map(|index| Lower {
                index,
                namespace: value(libc::IFLA_LINK_NETNSID).and_then(number),
            }),
        })
    }
}
