//! A card's port. Its link is always up. On InfiniBand it has a LID that no subnet manager had to assign.

use std::net::Ipv6Addr;

use super::errors::Status;
use super::field::Field;
use super::ifc::{
    access_register_in, access_register_out, any_in, hca_vport_context as context,
    modify_hca_vport_context_in, nic_vport_context, pmtu_reg, ptys_reg, pvlc_reg,
    query_hca_vport_context_out, query_hca_vport_gid_in, query_hca_vport_gid_out,
    query_hca_vport_pkey_in, query_hca_vport_pkey_out, query_nic_vport_context_out,
    query_vport_counter_out, traffic_counter,
};
use super::message::PortAddress;
use super::roce::GidTable;

/// The most payload in an RDMA packet, in bytes.
pub const MTU: u64 = 4096;
/// The port's only P_Key.
pub const DEFAULT_P_KEY: u16 = 0xffff;

/// The size of the longest Ethernet frame.
const MAX_FRAME: u64 = 10_000;
/// The subnet manager's LID. No port has it, so queries for paths go unanswered.
const MANAGER_LID: u64 = 0x100;
const LINK_LOCAL_PREFIX: u128 = 0xfe80 << 112;

// The firmware's registers: `MLX5_REG_*`.
const PMTU: u64 = 0x5003;
const PTYS: u64 = 0x5004;
const PAOS: u64 = 0x5006;
const PFCC: u64 = 0x5007;
const PPCNT: u64 = 0x5008;
const PVLC: u64 = 0x500f;
const NODE_DESC: u64 = 0x6001;
const HOST_ENDIANNESS: u64 = 0x7004;

/// The modifier of an `ACCESS_REG` that writes.
const WRITE: u64 = 0;

/// A port's link layer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Link {
    /// InfiniBand.
    InfiniBand,
    /// Ethernet, with RoCE.
    Ethernet,
}

/// The traffic in one direction.
#[derive(Default)]
pub struct Traffic {
    packets: u64,
    octets: u64,
}

impl Traffic {
    /// Counts a message with `length` bytes of payload.
    pub fn count(&mut self, length: usize) {
        self.packets += (length as u64).div_ceil(MTU).max(1);
        self.octets += length as u64;
    }
}

/// A port's addresses and counters.
pub struct Port {
    /// Its link layer.
    pub link: Link,
    /// Its address on InfiniBand, from which its GUID and its MAC address are made.
    pub lid: u64,
    /// Its addresses on Ethernet.
    pub gids: GidTable,
    /// The MTU that the driver has set.
    mtu: u64,
    /// The services that the kernel has announced on it, such as its connection manager: `IB_PORT_*_SUP`.
    services: u64,
    /// What it has sent.
    pub sent: Traffic,
    /// What it has received.
    pub received: Traffic,
}

impl Port {
    /// A port that has had no traffic.
    pub fn new(link: Link, lid: u64) -> Self {
        Self {
            link,
            lid,
            gids: GidTable::default(),
            mtu: MTU,
            services: 0,
            sent: Traffic::default(),
            received: Traffic::default(),
        }
    }

    fn guid(&self) -> u64 {
        0x0002_c903_00e0_0000 + self.lid
    }

    /// An InfiniBand port's only GID.
    pub fn gid(&self) -> Ipv6Addr {
        (LINK_LOCAL_PREFIX | u128::from(self.guid())).into()
    }

    /// The source of a message whose sender names this index of the GID table.
    pub fn address(&self, gid_index: u64) -> Option<PortAddress> {
        match self.link {
            Link::InfiniBand => Some(PortAddress::Lid(self.lid)),
            Link::Ethernet => self.gids.get(gid_index).map(PortAddress::Roce),
        }
    }

    /// Whether messages to the address come here.
    pub fn has(&self, address: PortAddress) -> bool {
        match address {
            PortAddress::Lid(lid) => lid == self.lid,
            PortAddress::Roce(address) => self.gids.contains(address),
        }
    }

    /// Answers `QUERY_NIC_VPORT_CONTEXT`.
    pub fn query_ethernet(&self, reply: &mut [u8]) {
        for (field, value) in [
            (nic_vport_context::SYSTEM_IMAGE_GUID, self.guid()),
            (nic_vport_context::PORT_GUID, self.guid()),
            (nic_vport_context::NODE_GUID, self.guid()),
            (
                nic_vport_context::PERMANENT_ADDRESS,
                0x0002_c9e0_0000 + self.lid,
            ),
        ] {
            field
                .within(query_nic_vport_context_out::NIC_VPORT_CONTEXT)
                .set(reply, value);
        }
    }

    /// Answers `QUERY_HCA_VPORT_CONTEXT`.
    pub fn query(&self, reply: &mut [u8]) {
        let (link_up, active) = (5, 4);
        for (field, value) in [
            (context::PORT_PHYSICAL_STATE, link_up),
            (context::PORT_STATE, active),
            (context::VPORT_STATE, active),
            (context::SYSTEM_IMAGE_GUID, self.guid()),
            (context::PORT_GUID, self.guid()),
            (context::NODE_GUID, self.guid()),
            (context::CAP_MASK1, self.services),
            (context::CAP_MASK1_FIELD_SELECT, u32::MAX.into()),
            (context::LID, self.lid),
            (context::SM_LID, MANAGER_LID),
        ] {
            field
                .within(query_hca_vport_context_out::HCA_VPORT_CONTEXT)
                .set(reply, value);
        }
    }

    /// Takes the services of a `MODIFY_HCA_VPORT_CONTEXT`.
    pub fn modify(&mut self, command: &[u8]) {
        let given = modify_hca_vport_context_in::HCA_VPORT_CONTEXT.bytes(command);
        let changed = context::CAP_MASK1_FIELD_SELECT.get(given);
        self.services = self.services & !changed | context::CAP_MASK1.get(given) & changed;
    }

    /// Answers `QUERY_HCA_VPORT_GID`. An empty slot has the prefix alone.
    pub fn query_gid(&self, command: &[u8], reply: &mut [u8]) {
        let gid = match query_hca_vport_gid_in::GID_INDEX.get(command) {
            0 => self.gid().octets(),
            _ => LINK_LOCAL_PREFIX.to_be_bytes(),
        };
        query_hca_vport_gid_out::GIDS_NUM.set(reply, 1);
        query_hca_vport_gid_out::GID.put(reply, &gid);
    }

    /// Answers `QUERY_VPORT_COUNTER`.
    pub fn query_counters(&self, reply: &mut [u8]) {
        for (direction, traffic) in [
            (query_vport_counter_out::TRANSMITTED_IB_UNICAST, &self.sent),
            (query_vport_counter_out::RECEIVED_IB_UNICAST, &self.received),
        ] {
            traffic_counter::PACKETS
                .within(direction)
                .set(reply, traffic.packets);
            traffic_counter::OCTETS
                .within(direction)
                .set(reply, traffic.octets);
        }
    }
}

/// Answers `QUERY_HCA_VPORT_PKEY`. A P_Key is the low half of a word.
pub fn query_p_key(command: &[u8], reply: &mut [u8]) {
    if query_hca_vport_pkey_in::PKEY_INDEX.get(command) == 0 {
        query_hca_vport_pkey_out::PKEY.put(reply, &u32::from(DEFAULT_P_KEY).to_be_bytes());
    }
}

/// Answers `ACCESS_REG`. Only a write to the MTU changes anything.
pub fn access_register(port: &mut Port, command: &[u8], reply: &mut [u8]) -> Result<(), Status> {
    let data = access_register_out::REGISTER_DATA;
    let values: &[(Field, u64)] = match access_register_in::REGISTER_ID.get(command) {
        // 100GBASE-CR4.
        PTYS if port.link == Link::Ethernet => &[
            (ptys_reg::ETH_PROTO_CAPABILITY, 1 << 20),
            (ptys_reg::ETH_PROTO_OPER, 1 << 20),
        ],
        PMTU if port.link == Link::Ethernet => {
            if any_in::OP_MOD.get(command) == WRITE {
                port.mtu =
                    pmtu_reg::ADMIN_MTU.get(access_register_in::REGISTER_DATA.bytes(command));
            }
            &[
                (pmtu_reg::MAX_MTU, MAX_FRAME),
                (pmtu_reg::OPER_MTU, port.mtu),
            ]
        }
        // Four lanes of NDR.
        PTYS => &[
            (ptys_reg::IB_LINK_WIDTH_OPER, 1 << 2),
            (ptys_reg::IB_PROTO_OPER, 1 << 7),
        ],
        PMTU => &[(pmtu_reg::MAX_MTU, MTU), (pmtu_reg::OPER_MTU, MTU)],
        // Eight virtual lanes.
        PVLC => &[(pvlc_reg::VL_HW_CAP, 4)],
        NODE_DESC => {
            data.put(reply, b"Emulated ConnectX");
            &[]
        }
        PAOS | PFCC | PPCNT | HOST_ENDIANNESS => &[],
        _ => return Err(Status::BadParameter),
    };
    for &(field, value) in values {
        field.within(data).set(reply, value);
    }
    Ok(())
}
