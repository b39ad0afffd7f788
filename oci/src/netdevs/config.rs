//! A saved copy of the configuration of a network interface (netdev).
//!
//! The kernel takes a netdev down, and drops its addresses and routes, when it moves to another network namespace.
//! gVisor's runsc also removes the addresses, when it starts a sandbox. The copy is what they are restored from.

use std::io;
use std::net::{IpAddr, Ipv6Addr};

use anyhow::Context;
use libc::{RTM_GETADDR, RTM_GETLINK, RTM_GETROUTE, RTM_NEWADDR, RTM_NEWROUTE};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{AddressAttribute, AddressFlags, AddressMessage, AddressScope};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use netlink_packet_route::route::{RouteAttribute, RouteFlags, RouteMessage, RouteProtocol};

use super::namespace::NetNamespace;

/// A netdev's name, state, addresses and routes, at the time when they were read.
#[derive(Clone)]
pub struct NetdevConfig {
    /// The interface name.
    pub name: String,
    /// The interface index, in the namespace from which the netdev was read.
    pub index: u32,
    /// Whether the netdev was administratively up (`IFF_UP`).
    pub is_up: bool,
    mtu: Option<u32>,
    addresses: Vec<AddressMessage>,
    /// The routes through the netdev, in an order in which they can be added. Those that the kernel derives from
    /// the addresses are left out, as are its cached ones, such as a path MTU that it has learnt.
    routes: Vec<RouteMessage>,
}

impl NetdevConfig {
    /// Reads the netdev called `name`, if the namespace has one. IPv6 link-local addresses are left out, since the
    /// kernel generates them again when the netdev comes up.
    pub fn read(namespace: &NetNamespace, name: &str) -> anyhow::Result<Option<NetdevConfig>> {
        let Some(link) = namespace.find_link(name)? else {
            return Ok(None);
        };
        let mut config = NetdevConfig::of_link(namespace, &link)?;
        config.addresses.retain(|AddressMessage { header, .. }| {
            header.family == AddressFamily::Inet || header.scope != AddressScope::Link
        });
        Ok(Some(config))
    }

    /// Reads every netdev of the namespace except loopback. Link-local addresses are included.
    pub fn read_all(namespace: &NetNamespace) -> io::Result<Vec<NetdevConfig>> {
        let mut links = namespace.dump(RTM_GETLINK, &LinkMessage::default())?;
        links.retain(|link| !link.header.flags.contains(LinkFlags::Loopback));
        let read = |link| NetdevConfig::of_link(namespace, link);
        links.iter().map(read).collect()
    }

    /// Completes the kernel's description of a link with its addresses and routes.
    fn of_link(namespace: &NetNamespace, link: &LinkMessage) -> io::Result<NetdevConfig> {
        let index = link.header.index;
        let mut addresses = namespace.dump(RTM_GETADDR, &AddressMessage::default())?;
        addresses.retain(|address| address.header.index == index);
        let mut routes = Vec::new();
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut request = RouteMessage::default();
            request.header.address_family = family;
            routes.extend(namespace.dump(RTM_GETROUTE, &request)?);
        }
        routes.retain(|route| {
            route.header.protocol != RouteProtocol::Kernel
                && route.attributes.contains(&RouteAttribute::Oif(index))
        });
        // Routes with a gateway go last: the kernel refuses one whose gateway is not yet reachable.
        let is_gateway = |attribute: &_| matches!(attribute, RouteAttribute::Gateway(_));
        routes.sort_by_key(|route| route.attributes.iter().any(is_gateway));
        let (mut name, mut mtu) = (String::new(), None);
        for attribute in &link.attributes {
            match attribute {
                LinkAttribute::IfName(value) => name.clone_from(value),
                LinkAttribute::Mtu(value) => mtu = Some(*value),
                _ => {}
            }
        }
        Ok(NetdevConfig {
            name,
            index,
            is_up: link.header.flags.contains(LinkFlags::Up),
            mtu,
            addresses,
            routes,
        })
    }

    /// Applies the configuration to the netdev that has `index` in `namespace`. An address or a route that is
    /// there already, such as the namespace's own default route, is left as it is.
    pub fn apply(&self, namespace: &NetNamespace, index: u32) -> anyhow::Result<()> {
        let mut link = LinkMessage::default();
        link.header.index = index;
        link.attributes.extend(self.mtu.map(LinkAttribute::Mtu));
        link.header.flags.set(LinkFlags::Up, self.is_up);
        link.header.change_mask = link.header.flags;
        namespace.set_link(&link)?;
        for address in &self.addresses {
            let added = namespace.add_if_absent(RTM_NEWADDR, &address_request(address, index));
            added.context("cannot restore an address")?;
        }
        for route in &self.routes {
            let added = namespace.add_if_absent(RTM_NEWROUTE, &route_request(route, index));
            added.context("cannot restore a route")?;
        }
        Ok(())
    }

    /// The netdev's IP addresses in the form of GIDs, the addresses that RoCE uses, in which an IPv4 address is mapped
    /// into IPv6.
    pub fn gids(&self) -> impl Iterator<Item = Ipv6Addr> {
        let attributes = self.addresses.iter().flat_map(|each| &each.attributes);
        attributes.filter_map(|attribute| match attribute {
            AddressAttribute::Local(IpAddr::V4(address)) => Some(address.to_ipv6_mapped()),
            AddressAttribute::Local(IpAddr::V6(address))
            | AddressAttribute::Address(IpAddr::V6(address)) => Some(*address),
            _ => None,
        })
    }
}

/// Turns an address from a dump into a request to add it to the netdev `index`.
fn address_request(dumped: &AddressMessage, index: u32) -> AddressMessage {
    let mut address = dumped.clone();
    address.header.index = index;
    let is_v6 = address.header.family == AddressFamily::Inet6;
    for attribute in &mut address.attributes {
        if let AddressAttribute::Flags(flags) = attribute {
            *flags &= AddressFlags::Noprefixroute;
            // Duplicate address detection is skipped: the netdev had this address before, and the container's
            // program may start before the detection would end.
            flags.set(AddressFlags::Nodad, is_v6);
        }
    }
    address
}

/// Turns a route from a dump into a request to add it through the netdev `index`.
fn route_request(dumped: &RouteMessage, index: u32) -> RouteMessage {
    let mut route = dumped.clone();
    // The flags other than `onlink` report state, and the kernel refuses them in a request.
    route.header.flags &= RouteFlags::Onlink;
    route.attributes.retain(|attribute| {
        !matches!(
            attribute,
            RouteAttribute::Oif(_) | RouteAttribute::CacheInfo(_) | RouteAttribute::NhId(_)
        )
    });
    route.attributes.push(RouteAttribute::Oif(index));
    route
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;
    use std::process::Command;

    use common::namespace::on_a_thread;
    use nix::sched::{CloneFlags, unshare};

    use super::*;

    /// Runs a shell script in this thread's network namespace, and returns its output.
    fn shell(script: &str) -> String {
        let output = Command::new("sh").args(["-ec", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Moves this thread into a new network namespace, and opens that. Returns `None` without the right to make one.
    fn new_namespace() -> Option<NetNamespace> {
        unshare(CloneFlags::CLONE_NEWNET).ok()?;
        let path = format!("/proc/{}/ns/net", nix::unistd::gettid());
        Some(NetNamespace::open(path.as_ref()).unwrap())
    }

    #[test]
    fn a_moved_netdev_gets_its_routes_but_not_the_cached_ones() {
        let test = || {
            let router = new_namespace()?;
            shell("echo 1 >/proc/sys/net/ipv4/ip_forward; ip link add r0 type veth peer name h0");
            shell("ip address add 192.0.2.2/24 dev r0; ip link set r0 up");
            shell("ip route add 198.51.100.0/24 dev r0 mtu 1300");
            let host = new_namespace().unwrap();
            let index = router.index_of("h0").unwrap().unwrap();
            router.move_link(index, "h0", &host).unwrap();
            shell("ip address add 192.0.2.1/24 dev h0; ip link set h0 mtu 1400 up");
            shell("ip route add 198.51.100.0/24 via 192.0.2.2");

            // The router refuses a packet of this size, so the host caches the path's MTU. Newer kernels cache
            // none below 1280.
            let socket = UdpSocket::bind("192.0.2.1:0").unwrap();
            assert!((0..500).any(|_| {
                let _ = socket.send_to(&[0; 1350], "198.51.100.1:9");
                std::thread::sleep(std::time::Duration::from_millis(10));
                shell("ip route show cache").contains("mtu 1300")
            }));
            let routes = shell("ip route");
            let config = NetdevConfig::read(&host, "h0").unwrap().unwrap();

            let container = new_namespace().unwrap();
            host.move_link(config.index, "h0", &container).unwrap();
            assert_eq!(host.index_of("h0").unwrap(), None);
            let index = container.index_of("h0").unwrap().unwrap();
            for _ in 0..2 {
                config.apply(&container, index).unwrap();
            }
            // The kernel notices the carrier in the background.
            assert_eq!(shell("ip route").replace("linkdown ", ""), routes);
            assert!(shell("ip link show h0").contains("mtu 1400"));
            Some(())
        };
        if on_a_thread(test).unwrap().is_none() {
            eprintln!("not tested: this user cannot make a network namespace");
        }
    }
}
