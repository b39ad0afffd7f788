//! A netdev's configuration, which the kernel drops when it changes network namespaces.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::Context;
use common::namespace;
use futures_util::TryStreamExt;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{
    AddressAttribute, AddressFlags, AddressMessage, AddressScope,
};
use rtnetlink::packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use rtnetlink::packet_route::route::{RouteAttribute, RouteFlags, RouteMessage, RouteProtocol};
use rtnetlink::{Handle, LinkUnspec};

/// One network namespace, which this keeps alive.
pub struct Network {
    namespace: File,
    pub(super) netlink: Handle,
}

/// A netdev, with its addresses and routes.
#[derive(Clone)]
pub struct Link {
    pub name: String,
    pub index: u32,
    pub is_up: bool,
    mtu: Option<u32>,
    addresses: Vec<AddressMessage>,
    routes: Vec<RouteMessage>,
}

impl Link {
    /// Its IP addresses, as GIDs.
    pub fn gids(&self) -> impl Iterator<Item = Ipv6Addr> {
        let attributes = self
            .addresses
            .iter()
            .flat_map(|address| &address.attributes);
        attributes.filter_map(|attribute| match attribute {
            AddressAttribute::Local(IpAddr::V4(address)) => Some(address.to_ipv6_mapped()),
            AddressAttribute::Local(IpAddr::V6(address))
            | AddressAttribute::Address(IpAddr::V6(address)) => Some(*address),
            _ => None,
        })
    }
}

impl Network {
    /// Call this inside a tokio runtime.
    pub fn open(path: &Path) -> anyhow::Result<Network> {
        let runtime = tokio::runtime::Handle::current();
        let (connection, netlink, _) = namespace::enter(path, || {
            let _entered = runtime.enter();
            Ok(rtnetlink::new_connection()?)
        })?;
        tokio::spawn(connection);
        Ok(Network {
            namespace: File::open(path)?,
            netlink,
        })
    }

    pub async fn index_of(&self, name: &str) -> anyhow::Result<Option<u32>> {
        Ok(self.find(name).await?.map(|link| link.header.index))
    }

    /// Leaves out what the kernel will make again by itself.
    pub async fn describe(&self, name: &str) -> anyhow::Result<Option<Link>> {
        let Some(link) = self.find(name).await? else {
            return Ok(None);
        };
        let mut link = self.read(name.to_owned(), &link).await?;
        link.addresses.retain(|AddressMessage { header, .. }| {
            header.family == AddressFamily::Inet || header.scope != AddressScope::Link
        });
        Ok(Some(link))
    }

    /// Every link but the loopback one, with its link-local addresses too.
    pub async fn describe_all(&self) -> anyhow::Result<Vec<Link>> {
        let messages: Vec<_> = self.netlink.link().get().execute().try_collect().await?;
        let mut links = Vec::new();
        for link in messages {
            let name = link
                .attributes
                .iter()
                .find_map(|attribute| match attribute {
                    LinkAttribute::IfName(name) => Some(name.clone()),
                    _ => None,
                });
            if let Some(name) = name.filter(|_| !link.header.flags.contains(LinkFlags::Loopback)) {
                links.push(self.read(name, &link).await?);
            }
        }
        Ok(links)
    }

    async fn read(&self, name: String, link: &LinkMessage) -> anyhow::Result<Link> {
        let index = link.header.index;
        let addresses = self.netlink.address().get().set_link_index_filter(index);
        let addresses = addresses.execute().try_collect().await?;
        let mut routes = Vec::new();
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut all = RouteMessage::default();
            all.header.address_family = family;
            routes.extend(
                self.netlink
                    .route()
                    .get(all)
                    .execute()
                    .try_collect::<Vec<_>>()
                    .await?,
            );
        }
        routes.retain(|route| {
            route.header.protocol != RouteProtocol::Kernel
                && route.attributes.contains(&RouteAttribute::Oif(index))
        });
        // A gateway must be reachable before a route can name it.
        routes.sort_by_key(|route| {
            route
                .attributes
                .iter()
                .any(|attribute| matches!(attribute, RouteAttribute::Gateway(_)))
        });
        Ok(Link {
            name,
            index,
            is_up: link.header.flags.contains(LinkFlags::Up),
            mtu: link
                .attributes
                .iter()
                .find_map(|attribute| match attribute {
                    LinkAttribute::Mtu(mtu) => Some(*mtu),
                    _ => None,
                }),
            addresses,
            routes,
        })
    }

    /// Moves the netdev that has `index` here, and gives it the link's name there.
    pub async fn send(&self, index: u32, link: &Link, to: &Network) -> anyhow::Result<()> {
        let change = LinkUnspec::new_with_index(index)
            .name(&link.name)
            .setns_by_fd(to.namespace.as_raw_fd());
        Ok(self.netlink.link().set(change.build()).execute().await?)
    }

    /// A route that this namespace has already, such as the default one, stays as it is.
    pub async fn configure(&self, index: u32, link: &Link) -> anyhow::Result<()> {
        let mut change = LinkUnspec::new_with_index(index);
        if let Some(mtu) = link.mtu {
            change = change.mtu(mtu);
        }
        if link.is_up {
            change = change.up();
        }
        self.netlink.link().set(change.build()).execute().await?;
        for address in &link.addresses {
            let mut request =
                self.netlink
                    .address()
                    .add(index, IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);
            *request.message_mut() = readdressed(address.clone(), index);
            unless_present(request.execute().await).context("cannot restore an address")?;
        }
        for route in &link.routes {
            let request = self.netlink.route().add(rerouted(route.clone(), index));
            unless_present(request.execute().await).context("cannot restore a route")?;
        }
        Ok(())
    }

    async fn find(&self, name: &str) -> anyhow::Result<Option<LinkMessage>> {
        match self
            .netlink
            .link()
            .get()
            .match_name(name)
            .execute()
            .try_next()
            .await
        {
            Err(error) if is_errno(&error, libc::ENODEV) => Ok(None),
            found => Ok(found?),
        }
    }
}

fn readdressed(mut address: AddressMessage, index: u32) -> AddressMessage {
    address.header.index = index;
    let is_v6 = address.header.family == AddressFamily::Inet6;
    for attribute in &mut address.attributes {
        if let AddressAttribute::Flags(flags) = attribute {
            *flags &= AddressFlags::Noprefixroute;
            // It is this netdev's already, and a job must not start before it can be used.
            flags.set(AddressFlags::Nodad, is_v6);
        }
    }
    address
}

fn rerouted(mut route: RouteMessage, index: u32) -> RouteMessage {
    // The others report state, and the kernel refuses them in a request.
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

/// Takes EEXIST for success.
pub(super) fn unless_present(
    outcome: Result<(), rtnetlink::Error>,
) -> Result<(), rtnetlink::Error> {
    outcome.or_else(|error| {
        if is_errno(&error, libc::EEXIST) {
            Ok(())
        } else {
            Err(error)
        }
    })
}

fn is_errno(error: &rtnetlink::Error, errno: i32) -> bool {
    matches!(error, rtnetlink::Error::NetlinkError(message) if message.raw_code() == -errno)
}
