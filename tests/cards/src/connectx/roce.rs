//! An Ethernet port's table of RoCE addresses, which the driver fills from its netdevs.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;

use super::errors::{Status, require};
use super::field::Field;
use super::ifc::{query_roce_address_out, roce_addr_layout, set_roce_address_in};

/// The number of slots.
pub const TABLE_SIZE: u64 = 256;

/// A MAC address, which the firmware's structures split into two fields. `high` is the first of them.
pub const fn mac(high: Field) -> Field {
    Field::new(0, 48).within(high)
}

/// The GID that a field holds.
pub fn gid(field: Field, data: &[u8]) -> Ipv6Addr {
    let bytes = field.bytes(data).first_chunk();
    bytes.map_or(Ipv6Addr::UNSPECIFIED, |&bytes: &[u8; 16]| bytes.into())
}

/// One end of RoCE traffic. The card ignores VLANs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RoceAddress {
    /// Its MAC address.
    pub mac: u64,
    /// Its GID.
    pub gid: Ipv6Addr,
    /// Whether the traffic is RoCE v2, which has IP and UDP headers in place of a GRH.
    pub is_routable: bool,
}

impl RoceAddress {
    fn of_slot(slot: &[u8]) -> Self {
        Self {
            mac: mac(roce_addr_layout::SOURCE_MAC_47_32).get(slot),
            gid: gid(roce_addr_layout::SOURCE_L3_ADDRESS, slot),
            is_routable: roce_addr_layout::ROCE_VERSION.is_set(slot),
        }
    }

    /// What a completion calls the network header of its packets: `MLX5_CQE_ROCE_L3_HEADER_TYPE_*`.
    pub fn header_kind(self) -> u64 {
        let (grh, ipv6, ipv4) = (0, 1, 2);
        match (self.is_routable, self.gid.to_ipv4_mapped()) {
            (false, _) => grh,
            (true, None) => ipv6,
            (true, Some(_)) => ipv4,
        }
    }
}

/// The filled slots, as the driver has described them.
#[derive(Default)]
pub struct GidTable(BTreeMap<u64, Vec<u8>>);

impl GidTable {
    /// Follows `SET_ROCE_ADDRESS`. A GID of zeros empties the slot.
    pub fn set(&mut self, command: &[u8]) -> Result<(), Status> {
        let index = set_roce_address_in::ROCE_ADDRESS_INDEX.get(command);
        require(index < TABLE_SIZE, Status::BadParameter)?;
        let slot = set_roce_address_in::ROCE_ADDRESS.bytes(command);
        if RoceAddress::of_slot(slot).gid.is_unspecified() {
            self.0.remove(&index);
        } else {
            self.0.insert(index, slot.to_vec());
        }
        Ok(())
    }

    /// Answers `QUERY_ROCE_ADDRESS`, which has its index where `SET_ROCE_ADDRESS` does.
    pub fn query(&self, command: &[u8], reply: &mut [u8]) {
        let index = set_roce_address_in::ROCE_ADDRESS_INDEX.get(command);
        if let Some(slot) = self.0.get(&index) {
            query_roce_address_out::ROCE_ADDRESS.put(reply, slot);
        }
    }

    /// The address in a slot.
    pub fn get(&self, index: u64) -> Option<RoceAddress> {
        self.0.get(&index).map(|slot| RoceAddress::of_slot(slot))
    }

    /// Whether some slot has the address.
    pub fn contains(&self, address: RoceAddress) -> bool {
        let mut slots = self.0.values();
        slots.any(|slot| RoceAddress::of_slot(slot) == address)
    }
}
