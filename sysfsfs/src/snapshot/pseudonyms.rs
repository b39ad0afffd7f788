//! Replaces the GUIDs, GIDs and MAC addresses in a snapshot of sysfs with made-up ones. The replacements keep what
//! matters to software: which addresses are equal, which GUIDs and GIDs are zero, and a GID's family. Text that
//! cannot be parsed gives `None`, so that it never reaches the snapshot.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr};

use itertools::Itertools;

/// The bit that marks a GUID as locally administered.
const LOCAL_GUID: u64 = 0x0200 << 48;
/// The upper half of a link-local GID, which identifies nobody and is kept.
const LINK_LOCAL_PREFIX: u64 = 0xfe80 << 48;
/// The upper half of `2001:db8::/32`, which is reserved for documentation.
const IPV6_PREFIX: u64 = 0x2001_0db8 << 32;
/// The start of `198.18.0.0/15`, which is reserved for benchmarks.
const IPV4_NETWORK: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);

/// The addresses that one snapshot has seen, numbered separately for each kind.
#[derive(Default)]
pub(super) struct Pseudonyms {
    guids: Numbering<u64>,
    prefixes: Numbering<u64>,
    ipv4: Numbering<u32>,
    link_addresses: Numbering<String>,
}

/// Numbers values from 1 in order of first appearance, so that a number reveals nothing about its value.
#[derive(Default)]
struct Numbering<T>(HashMap<T, u32>);

impl<T: std::hash::Hash + Eq> Numbering<T> {
    /// Returns the number of `value`, and assigns the next one if it is new.
    fn of(&mut self, value: T) -> u32 {
        let next = u32::try_from(self.0.len() + 1).unwrap_or(u32::MAX);
        *self.0.entry(value).or_insert(next)
    }
}

impl Pseudonyms {
    /// Replaces a GUID such as `0002:c903:00f9:bfa0`.
    pub fn guid(&mut self, text: &str) -> Option<String> {
        let guid = u64::from_str_radix(&text.replace(':', ""), 16).ok()?;
        Some(groups(self.interface_id(guid)))
    }

    /// Replaces a GID. An interface id that equals a GUID gets that GUID's replacement.
    pub fn gid(&mut self, text: &str) -> Option<String> {
        let gid: Ipv6Addr = text.parse().ok()?;
        let half = |bits: u128| u64::try_from(bits & u128::from(u64::MAX)).ok();
        let (prefix, id) = (half(gid.to_bits() >> 64)?, half(gid.to_bits())?);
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

    /// Replaces a MAC address, or IPoIB's 20-byte address, with a locally administered one of the same length.
    pub fn link_address(&mut self, text: &str) -> Option<String> {
        // The first byte is 2, for "locally administered", the last four are the number, and the rest are zero.
        let mut bytes = vec![0; text.split(':').count().checked_sub(5)?];
        bytes.insert(0, 2);
        bytes.extend(self.link_addresses.of(text.to_owned()).to_be_bytes());
        Some(format!("{:02x}", bytes.iter().format(":")))
    }

    /// Replaces a GUID or the lower half of a GID. Zero stays zero.
    fn interface_id(&mut self, id: u64) -> u64 {
        if id == 0 {
            0
        } else {
            LOCAL_GUID | u64::from(self.guids.of(id))
        }
    }
}

/// Formats 64 bits as sysfs does: four groups of four hexadecimal digits.
fn groups(bits: u64) -> String {
    [48, 32, 16, 0]
        .map(|shift| format!("{:04x}", (bits >> shift) & 0xffff))
        .join(":")
}
