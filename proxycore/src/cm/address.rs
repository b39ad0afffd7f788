//! Parses the socket addresses inside an rdma_cm command.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

/// The address family of `struct sockaddr_ib`.
const AF_IB: i32 = 27;

/// An address of one of the families that rdma_cm accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CmAddress {
    /// `AF_UNSPEC`: no address was given.
    Absent,
    /// `AF_INET` or `AF_INET6`.
    Ip(SocketAddr),
    /// `AF_IB`: a GID, which is written like an IPv6 address.
    Gid(Ipv6Addr),
}

impl CmAddress {
    /// Parses a `struct sockaddr`. Returns `None` if it is too short or of another family.
    pub fn parse(bytes: &[u8]) -> Option<CmAddress> {
        // Every family starts with its number. IPv4 has the port at byte 2 and the address at 4.
        // IPv6 and `AF_IB` both have a 16-byte address at 8.
        let start: &[u8; 24] = bytes.first_chunk()?;
        let [low, high, port_high, port_low, a, b, c, d, long @ ..] = *start;
        let ip = |ip: IpAddr| CmAddress::Ip((ip, u16::from_be_bytes([port_high, port_low])).into());
        match u16::from_le_bytes([low, high]).into() {
            libc::AF_UNSPEC => Some(CmAddress::Absent),
            libc::AF_INET => Some(ip([a, b, c, d].into())),
            libc::AF_INET6 => Some(ip(long.into())),
            AF_IB => Some(CmAddress::Gid(long.into())),
            _ => None,
        }
    }

    /// Whether binding to the address picks a device, as a wildcard or loopback address does not.
    pub fn is_specific(self) -> bool {
        let ip = match self {
            CmAddress::Absent => return false,
            CmAddress::Ip(address) => address.ip(),
            CmAddress::Gid(gid) => gid.into(),
        };
        !ip.is_unspecified() && !ip.is_loopback()
    }
}

impl fmt::Display for CmAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            CmAddress::Absent => f.write_str("none"),
            CmAddress::Ip(address) => write!(f, "{address}"),
            CmAddress::Gid(gid) => write!(f, "gid:{gid}"),
        }
    }
}
