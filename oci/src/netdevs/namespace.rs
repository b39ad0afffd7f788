//! Sends rtnetlink requests to a network namespace, from a thread that need not be in it.
//!
//! The messages are those of `netlink-packet-route`. Wherever a method takes a `kind`, that is the message type:
//! one of the `RTM_*` constants.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::Context;
use common::namespace::NamespaceType;
use common::netlink::{Netlink, Query, to_bytes};
use netlink_packet_core::{Emitable, NLM_F_CREATE, NLM_F_EXCL, Parseable};
use netlink_packet_route::link::{LinkAttribute, LinkMessage};

/// An open network namespace, with an rtnetlink socket in it. The namespace lives at least as long as this value.
pub struct NetNamespace {
    file: File,
    netlink: Netlink,
}

impl NetNamespace {
    /// Opens the namespace at `path`, such as `/proc/PID/ns/net`.
    pub fn open(path: &Path) -> anyhow::Result<NetNamespace> {
        let netlink = common::namespace::enter(path, NamespaceType::Network, || {
            Ok(Netlink::open(libc::NETLINK_ROUTE)?)
        })?;
        Ok(NetNamespace {
            file: File::open(path)?,
            // The limit on a dump's size guards against a container that fills its namespace. It is not needed here:
            // dumps are made only of the host's namespace and of a gVisor sandbox's, which the programs in the sandbox
            // cannot change.
            netlink: netlink.without_dump_limit(),
        })
    }

    /// Returns the kernel's description of the network interface (netdev) called `name`, if the namespace has one.
    pub fn find_link(&self, name: &str) -> anyhow::Result<Option<LinkMessage>> {
        let mut request = LinkMessage::default();
        request.attributes.push(LinkAttribute::IfName(name.into()));
        let request = to_bytes(&request);
        match self.netlink.get(Query(libc::RTM_GETLINK, &request, &[])) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            reply => Ok(Some(LinkMessage::parse(&reply?)?)),
        }
    }

    /// Returns the interface index of the netdev called `name`, if the namespace has one.
    pub fn index_of(&self, name: &str) -> anyhow::Result<Option<u32>> {
        Ok(self.find_link(name)?.map(|link| link.header.index))
    }

    /// Moves the netdev `index` to the namespace `to`, and calls it `name` there. Returns its index there.
    pub fn move_link(&self, index: u32, name: &str, to: &NetNamespace) -> anyhow::Result<u32> {
        let mut link = LinkMessage::default();
        link.header.index = index;
        link.attributes = vec![
            LinkAttribute::IfName(name.into()),
            LinkAttribute::NetNsFd(to.file.as_raw_fd()),
        ];
        self.set_link(&link)?;
        to.index_of(name)?.context("it did not arrive")
    }

    /// Changes a netdev, as `ip link set` does.
    pub fn set_link(&self, link: &LinkMessage) -> io::Result<()> {
        self.change(libc::RTM_SETLINK, link, NLM_F_CREATE | NLM_F_EXCL)
    }

    /// Lists links, addresses or routes. A reply that cannot be parsed is skipped.
    pub fn dump<M: Emitable + Parseable<[u8]>>(
        &self,
        kind: u16,
        request: &M,
    ) -> io::Result<Vec<M>> {
        let replies = self.netlink.dump(Query(kind, &to_bytes(request), &[]))?;
        Ok(replies.iter().flat_map(|reply| M::parse(reply)).collect())
    }

    /// Creates an address, a route or a qdisc. If it exists already, it is left as it is, and that is no error.
    pub fn add_if_absent(&self, kind: u16, request: &impl Emitable) -> io::Result<()> {
        match self.change(kind, request, NLM_F_CREATE | NLM_F_EXCL) {
            Err(error) if error.raw_os_error() == Some(libc::EEXIST) => Ok(()),
            outcome => outcome,
        }
    }

    /// Sends a request with the given `NLM_F_*` flags, and waits for the kernel to acknowledge it.
    pub fn change(&self, kind: u16, request: &impl Emitable, flags: u16) -> io::Result<()> {
        self.netlink
            .change(Query(kind, &to_bytes(request), &[]), flags)
    }
}
