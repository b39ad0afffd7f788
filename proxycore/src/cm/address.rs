//! The socket addresses inside a command.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

const AF_IB: i32 = 27;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Address {
    Absent,
    Ip(SocketAddr),
    Gid(Ipv6Addr),
}

impl Address {
    /// `None` for a family that rdma_cm does not have.
    pub fn parse(bytes: &[u8]) -> Option<Address> {
        let start: &[u8; 24] = bytes.first_chunk()?;
        let [low, high, port_high, port_low, a, b, c, d, long @ ..] = *start;
        let ip = |ip: IpAddr| Address::Ip((ip, u16::from_be_bytes([port_high, port_low])).into());
        match u16::from_le_bytes([low, high]).into() {
            libc::AF_UNSPEC => Some(Address::Absent),
            libc::AF_INET => Some(ip([a, b, c, d].into())),
            libc::AF_INET6 => Some(ip(long.into())),
            AF_IB => Some(Address::Gid(long.into())),
            _ => None,
        }
    }

    /// Whether binding to it picks a device.
    pub fn is_specific(self) -> bool {
        let ip = match self {
            Address::Absent => return false,
            Address::Ip(address) => address.ip(),
            Address::Gid(gid) => gid.into(),
        };
        !ip.is_unspecified() && !ip.is_loopback()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Address::Absent => f.write_str("none"),
            Address::Ip(address) => write!(f, "{address}"),
            Address::Gid(gid) => write!(f, "gid:{gid}"),
        }
    }
}
