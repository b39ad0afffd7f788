//! Decides whether the netdev of a GID (an address of an RDMA port) is in a given network namespace.
//!
//! The kernel gives that netdev's index and name, but not its namespace. So the worker (this process) looks in the
//! namespace for a link with that index or name and that address. A tenant, whoever controls a sandbox, can make a link
//! with any of those, so the link must also be the port's own netdev or be stacked on it, which only the host can
//! arrange.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;

use common::netlink::Changes;
use parking_lot::Mutex;
use passthrough::Processes;

use super::netlink::{DevicePort, LinkInfo, LowerLink, Netdev, NetlinkClient};

/// How many links one search may visit. A tenant decides how deep and wide its links are stacked.
const MAX_LINKS_VISITED: usize = 32;
/// The size at which a namespace's cache is emptied.
const MAX_CACHED: usize = 256;

/// A GID that has a netdev, as the kernel reports it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NetdevGid {
    /// The port whose table holds the GID.
    pub port: DevicePort,
    /// The address.
    pub gid: Ipv6Addr,
    /// The index or name of the netdev, in a namespace that the kernel does not tell.
    pub netdev: Netdev,
}

/// The GIDs that were found to be a namespace's own. It spares a job that makes thousands of QPs or address handles a
/// search for each.
struct GidCache {
    entries: HashSet<NetdevGid>,
    /// Tells when a link or an address of the namespace has changed, which makes the cache invalid.
    changes: Changes,
}

/// A network namespace, which this value keeps alive.
pub struct NetNamespace {
    /// The open namespace file.
    pub file: File,
    /// The namespace's [id](Processes::network_id).
    pub id: u64,
    cache: Mutex<Option<GidCache>>,
}

impl NetNamespace {
    /// Wraps an open namespace, with an empty cache.
    pub fn new(file: File, id: u64) -> Arc<NetNamespace> {
        Arc::new(NetNamespace {
            file,
            id,
            cache: Mutex::default(),
        })
    }
}

/// Searches network namespaces for the netdevs of GIDs.
pub struct Ownership {
    processes: Arc<Processes>,
    /// The namespaces in which a tenant's link may have its lower link: the worker's, and that of pid 1.
    host_namespaces: Vec<File>,
}

impl Ownership {
    /// Prepares to search. `processes` opens sockets in namespaces.
    pub fn new(processes: &Arc<Processes>, host_namespaces: Vec<File>) -> Ownership {
        Ownership {
            processes: Arc::clone(processes),
            host_namespaces,
        }
    }

    fn netlink_in(&self, namespace: &File) -> io::Result<NetlinkClient> {
        NetlinkClient::open_in(&self.processes, namespace)
    }

    /// Whether the netdev of `entry` is in `namespace`. An error counts as no.
    pub fn owns(&self, namespace: &NetNamespace, entry: &NetdevGid) -> bool {
        self.cached_search(namespace, entry)
            .unwrap_or_else(|error| {
                tracing::debug!(?entry, %error, "found no netdev for a GID");
                false
            })
    }

    /// Answers from the namespace's cache, or else by [`Self::search`]. Only a yes is cached.
    fn cached_search(&self, namespace: &NetNamespace, entry: &NetdevGid) -> io::Result<bool> {
        let mut guard = namespace.cache.lock();
        let is_valid = |cache: &GidCache| !cache.changes.any() && cache.entries.len() < MAX_CACHED;
        let cache = match guard.take().filter(is_valid) {
            Some(cache) => cache,
            // Watching starts before the search, so that no change falls between the two.
            None => GidCache {
                entries: HashSet::new(),
                changes: Changes::watch(self.processes.open_netlink(&namespace.file, false)?)?,
            },
        };
        let entries = &mut guard.insert(cache).entries;
        if !entries.contains(entry) && self.search(namespace, entry)? {
            entries.insert(entry.clone());
        }
        Ok(entries.contains(entry))
    }

    /// Whether `namespace` has a link that matches the netdev of `entry`, has its address, and is on its port.
    fn search(&self, namespace: &NetNamespace, entry: &NetdevGid) -> io::Result<bool> {
        let netlink = self.netlink_in(&namespace.file)?;
        let link = netlink.link(&entry.netdev)?;
        let has_address = link
            .mac
            .is_some_and(|mac| is_derived_from_mac(entry.gid, mac))
            || netlink.addresses(&link)?.contains(&entry.gid);
        let mut budget = MAX_LINKS_VISITED;
        Ok(has_address && self.is_stacked_on(&netlink, &link, entry.port, &mut budget)?)
    }

    /// Whether `link` is the port's own netdev, or a VLAN, macvlan, bond or the like above that. `netlink` is of the
    /// link's namespace, and `budget` is how many more links may be visited.
    fn is_stacked_on(
        &self,
        netlink: &NetlinkClient,
        link: &LinkInfo,
        port: DevicePort,
        budget: &mut usize,
    ) -> io::Result<bool> {
        *budget = budget
            .checked_sub(1)
            .ok_or_else(|| io::Error::other("too many links are stacked"))?;
        let port_netdev = netlink.netdev_of(port)?;
        if port_netdev == Some(link.index) {
            return Ok(true);
        }
        let below = match link.lower {
            Some(LowerLink {
                index,
                namespace: Some(id),
            }) => return self.is_stacked_on_in_host(netlink, id, index, port, budget),
            Some(LowerLink { index, .. }) => vec![netlink.link(&Netdev::Index(index))?],
            None => netlink.members(link)?,
        };
        // Look for the port's netdev among all the lower links first, since a bridge can have more members
        // than may be visited.
        if below.iter().any(|lower| port_netdev == Some(lower.index)) {
            return Ok(true);
        }
        for lower in &below {
            if self.is_stacked_on(netlink, lower, port, budget)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Continues [`Self::is_stacked_on`] at the lower link `index`, which is in the namespace that `netlink` knows as
    /// `namespace_id`. The answer is no unless that is one of the host's namespaces.
    fn is_stacked_on_in_host(
        &self,
        netlink: &NetlinkClient,
        namespace_id: u32,
        index: u32,
        port: DevicePort,
        budget: &mut usize,
    ) -> io::Result<bool> {
        let has_id = |host: &&File| {
            netlink
                .namespace_id(host)
                .is_ok_and(|id| id == Some(namespace_id))
        };
        let Some(host) = self.host_namespaces.iter().find(has_id) else {
            return Ok(false);
        };
        let netlink = self.netlink_in(host)?;
        // In RDMA's exclusive namespace mode the device has moved to the tenant's namespace, and the host can no
        // longer ask for its netdev. A lower link on the host is then enough.
        let is_exclusive = |error: io::Error| error.raw_os_error() == Some(libc::EINVAL);
        Ok(netlink.netdev_of(port).is_err_and(is_exclusive)
            || self.is_stacked_on(
                &netlink,
                &netlink.link(&Netdev::Index(index))?,
                port,
                budget,
            )?)
    }
}

/// Whether `gid` is RoCE's default GID, or iWARP's only one, for a netdev with this MAC address.
fn is_derived_from_mac(gid: Ipv6Addr, mac: [u8; 6]) -> bool {
    match gid.octets() {
        // RoCE: the link-local address in modified EUI-64 form. A netdev with a `dev_id` has that in place of
        // ff:fe, and no bit of its first byte flipped.
        [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a, b, c, x, y, d, e, f] => {
            // EUI-64 flips the universal/local bit, whose value is 2.
            let flipped = if [x, y] == [0xff, 0xfe] { 2 } else { 0 };
            [a ^ flipped, b, c, d, e, f] == mac
        }
        // iWARP: the MAC address, and then zeros.
        octets => octets[..6] == mac && octets[6..] == [0; 10],
    }
}

#[cfg(test)]
mod tests {
    use super::is_derived_from_mac;

    #[test]
    fn default_gids_are_matched_to_their_mac_address() {
        let is_ours =
            |gid: &str| is_derived_from_mac(gid.parse().unwrap(), [0x52, 0x54, 0, 1, 2, 3]);
        assert!(is_ours("fe80::5054:ff:fe01:203"));
        assert!(is_ours("fe80::5254:0:101:203"));
        assert!(is_ours("5254:1:203::"));
        assert!(!is_ours("fe80::5054:ff:fe01:204"));
        assert!(!is_ours("fe80::5254:ff:fe01:203"));
        assert!(!is_ours("2001:db8::5054:ff:fe01:203"));
    }
}
