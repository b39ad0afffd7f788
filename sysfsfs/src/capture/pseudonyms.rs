//! Made-up addresses that keep what matters to software: which are equal, which are zero, and
//! a GID's family. Text that is no address gives `None`, so that it cannot slip through.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr};

/// The bit that marks a GUID as locally administered.
const LOCAL_GUID: u64 = 0x0200 << 48;
const LINK_LOCAL_PREFIX: u64 = 0xfe80 << 48;
/// Ranges that are reserved for documentation and for benchmarks.
const IPV6_PREFIX: u64 = 0x2001_0db8 << 32;
const IPV4_NETWORK: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);

#[derive(Default)]
pub(super) struct Pseudonyms {
    guids: Numbering<u64>,
    prefixes: Numbering<u64>,
    ipv4: Numbering<u32>,
    link_addresses: Numbering<String>,
}

/// Counts values from 1, in order of first appearance, so a number tells nothing of its value.
#[derive(Default)]
struct Numbering<T>(HashMap<T, u32>);

impl<T: std::hash::Hash + Eq> Numbering<T> {
    fn of(&mut self, value: T) -> u32 {
        let next = self.0.len() as u32 + 1;
        *self.0.entry(value).or_insert(next)
    }
}

impl Pseudonyms {
    pub fn guid(&mut self, text: &str) -> Option<String> {
        let guid = u64::from_str_radix(&text.replace(':', ""), 16).ok()?;
        Some(groups(self.interface_id(guid)))
    }

    pub fn gid(&mut self, text: &str) -> Option<String> {
        let gid: Ipv6Addr = text.parse().ok()?;
        let (prefix, id) = ((gid.to_bits() >> 64) as u64, gid.to_bits() as u64);
        let (prefix, id) = match gid.to_ipv4_mapped() {
            Some(ipv4) => (
                0,
                0xffff << 32 | u64::from(IPV4_NETWORK.to_bits() + self.ipv4.of(ipv4.to_bits())),
            ),
            None if prefix == 0 || prefix == LINK_LOCAL_PREFIX => (prefix, self.interface_id(id)),
            None => (
                IPV6_PREFIX | u64::from(self.prefixes.of(prefix)),
                self.interface_id(id),
            ),
        };
        Some(format!("{}:{}", groups(prefix), groups(id)))
    }

    /// A MAC address, or IPoIB's 20 bytes.
    pub fn link_address(&mut self, text: &str) -> Option<String> {
        let mut bytes = vec![0; text.split(':').count().checked_sub(5)?];
        bytes.insert(0, 2);
        bytes.extend(self.link_addresses.of(text.to_owned()).to_be_bytes());
        Some(
            bytes
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect::<Vec<_>>()
                .join(":"),
        )
    }

    fn interface_id(&mut self, id: u64) -> u64 {
        if id == 0 {
            0
        } else {
            LOCAL_GUID | u64::from(self.guids.of(id))
        }
    }
}

fn groups(bits: u64) -> String {
    [48, 32, 16, 0]
        .map(|shift| format!("{:04x}", (bits >> shift) as u16))
        .join(":")
}
