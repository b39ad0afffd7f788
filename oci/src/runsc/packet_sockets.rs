//! Lists the packet (`AF_PACKET`) sockets of a network namespace. gVisor's runsc opens one on each link after it has
//! removed that link's addresses, so a new socket shows that they can be restored.

use std::path::Path;

use common::namespace::{self, NamespaceType};

/// A packet socket, as a line of `/proc/net/packet` describes it.
#[derive(PartialEq)]
pub struct PacketSocket {
    /// The index of the link that the socket is bound to.
    pub link_index: u32,
    /// The socket's inode number, which tells it from others on the same link.
    inode: u64,
}

impl PacketSocket {
    /// Lists the packet sockets of the namespace at `network`.
    pub fn all(network: &Path) -> anyhow::Result<Vec<PacketSocket>> {
        // The file is missing until the first packet socket has made the kernel load `af_packet`.
        let table = namespace::enter(network, NamespaceType::Network, || {
            Ok(std::fs::read_to_string("/proc/thread-self/net/packet").unwrap_or_default())
        })?;
        // The columns are `sk RefCnt Type Proto Iface R Rmem User Inode`. That heading does not parse, and so is
        // skipped.
        let parse = |line: &str| {
            let columns: Vec<_> = line.split_whitespace().collect();
            Some(PacketSocket {
                link_index: columns.get(4)?.parse().ok()?,
                inode: columns.get(8)?.parse().ok()?,
            })
        };
        Ok(table.lines().filter_map(parse).collect())
    }
}
