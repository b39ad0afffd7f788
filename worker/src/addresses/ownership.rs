//! Whether a GID's netdev is in a network namespace.
//!
//! The kernel gives that netdev's index and name, and not its namespace. A tenant can make a link with any
//! index, name and address, so the link must also stand on the GID's port, which only the host can arrange.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;

use passthrough::Processes;

use super::Network;
use super::links::{Link, Links, Lower, Netdev, Port};
use common::netlink::Changes;

/// A tenant decides how deep and wide its links are stacked.
const MAX_LINKS_VISITED: usize = 32;
const MAX_REMEMBERED: usize = 256;

/// A filled slot of a GID table.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    pub port: Port,
    pub gid: Ipv6Addr,
    pub netdev: Netdev,
}

/// The entries that were found to be a namespace's own since its links and addresses last changed.
/// It spares a job that makes thousands of QPs or address handles a search for each.
pub struct Owned {
    entries: HashSet<Entry>,
    changes: Changes,
}

pub struct Ownership {
    processes: Arc<Processes>,
    /// Where a tenant's link may have its lower link: the worker's namespace, and the host's.
    homes: Vec<File>,
}

impl Ownership {
    pub fn new(processes: &Arc<Processes>) -> Ownership {
        let homes = ["/proc/thread-self/ns/net", "/proc/1/ns/net"].map(File::open);
        Ownership {
            processes: Arc::clone(processes),
            homes: homes.into_iter().flatten().collect(),
        }
    }

    pub fn links(&self, namespace: &File) -> io::Result<Links> {
        self.processes.in_network(namespace, Links::open)?
    }

    /// False too if it cannot be found out.
    pub fn holds(&self, network: &Network, entry: Entry) -> bool {
        self.recall_or_search(network, &entry)
            .unwrap_or_else(|error| {
                tracing::debug!(?entry, %error, "found no netdev for a GID");
                false
            })
    }

    fn recall_or_search(&self, network: &Network, entry: &Entry) -> io::Result<bool> {
        let mut remembered = network.owned.lock();
        let is_valid = |owned: &Owned| !owned.changes.any() && owned.entries.len() < MAX_REMEMBERED;
        let owned = match remembered.take().filter(is_valid) {
            Some(owned) => owned,
            // Watching starts before the search, so that no change falls between the two.
            None => Owned {
                entries: HashSet::new(),
                changes: self.processes.in_network(&network.file, Changes::watch)??,
            },
        };
        let entries = &mut remembered.insert(owned).entries;
        if !entries.contains(entry) && self.search(network, entry)? {
            entries.insert(entry.clone());
        }
        Ok(entries.contains(entry))
    }

    fn search(&self, network: &Network, entry: &Entry) -> io::Result<bool> {
        let links = self.links(&network.file)?;
        let link = links.link(&entry.netdev)?;
        let has_address = link.mac.is_some_and(|mac| is_made_from(entry.gid, mac))
            || links.addresses(&link)?.contains(&entry.gid);
        let mut visits = MAX_LINKS_VISITED;
        Ok(has_address && self.stands_on(&links, &link, entry.port, &mut visits)?)
    }

    /// Whether the link is the port's own, or a VLAN, macvlan, bond or the like above that.
    fn stands_on(
        &self,
        links: &Links,
        link: &Link,
        port: Port,
        visits: &mut usize,
    ) -> io::Result<bool> {
        *visits = visits
            .checked_sub(1)
            .ok_or_else(|| io::Error::other("too many links are stacked"))?;
        let own = links.netdev_of(port)?;
        if own == Some(link.index) {
            return Ok(true);
        }
        let below = match link.lower {
            Some(Lower {
                index,
                namespace: Some(id),
            }) => return self.stands_on_at_home(links, id, index, port, visits),
            Some(Lower { index, .. }) => vec![links.link(&Netdev::Index(index))?],
            None => links.members(link)?,
        };
        // A bridge can have more members than may be visited.
        if below.iter().any(|lower| own == Some(lower.index)) {
            return Ok(true);
        }
        for lower in &below {
            if self.stands_on(links, lower, port, visits)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn stands_on_at_home(
        &self,
        links: &Links,
        namespace: u32,
        index: u32,
        port: Port,
        visits: &mut usize,
    ) -> io::Result<bool> {
        let is_it = |home: &&File| links.id_of(home).is_ok_and(|id| id == Some(namespace));
        let Some(home) = self.homes.iter().find(is_it) else {
            return Ok(false);
        };
        let links = self.links(home)?;
        // In exclusive mode the device went to the tenant, and the host is no longer told its netdev.
        let is_exclusive = |error: io::Error| error.raw_os_error() == Some(libc::EINVAL);
        Ok(links.netdev_of(port).is_err_and(is_exclusive)
            || self.stands_on(&links, &links.link(&Netdev::Index(index))?, port, visits)?)
    }
}

/// Whether it is RoCE's default GID, or iWARP's only one, for a netdev with this MAC address.
fn is_made_from(gid: Ipv6Addr, mac: [u8; 6]) -> bool {
    match gid.octets() {
        // A netdev with a `dev_id` has that in place of ff:fe, and its first byte unchanged.
        [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a, b, c, x, y, d, e, f] => {
            let flipped = if [x, y] == [0xff, 0xfe] { 2 } else { 0 };
            [a ^ flipped, b, c, d, e, f] == mac
        }
        octets => octets[..6] == mac && octets[6..] == [0; 10],
    }
}

#[cfg(test)]
mod tests {
    use super::is_made_from;

    #[test]
    fn default_gids_are_matched_to_their_mac_address() {
        let is_ours = |gid: &str| is_made_from(gid.parse().unwrap(), [0x52, 0x54, 0, 1, 2, 3]);
        assert!(is_ours("fe80::5054:ff:fe01:203"));
        assert!(is_ours("fe80::5254:0:101:203"));
        assert!(is_ours("5254:1:203::"));
        assert!(!is_ours("fe80::5054:ff:fe01:204"));
        assert!(!is_ours("fe80::5254:ff:fe01:203"));
        assert!(!is_ours("2001:db8::5054:ff:fe01:203"));
    }
}
