//! What the card says that it is and can do.

use super::buffer::LOG_PAGE;
use super::field::{Field, fill};
use super::ifc::{
    atomic_caps, cmd_hca_cap as cap, device_mem_cap, flow_table_nic_cap,
    flow_table_prop_layout as tables, per_protocol_networking_offload_caps as offloads,
    query_adapter_out, query_adapter_param_block, query_hca_cap_out, roce_cap,
};
use super::port::Link;
use super::{device_memory, roce};

/// The logarithm of the number of QPs, and of each other kind of object that programs make.
pub const LOG_OBJECTS: u64 = 16;
/// The logarithm of the number of EQs.
pub const LOG_EQS: u64 = 6;
/// The logarithm of the number of DEVX contexts.
pub const LOG_CONTEXTS: u64 = 12;
/// The logarithm of the most WQEs in a queue.
pub const LOG_MAX_WQES: u64 = 15;
/// The logarithm of the most entries in an EQ or a CQ.
pub const LOG_MAX_ENTRIES: u64 = 22;
/// The logarithm of the size of the longest message.
pub const LOG_MAX_MESSAGE: u64 = 30;
/// The size of the longest receive WQE.
pub const MAX_RECEIVE_WQE: u64 = 512;

/// The only type of "general object" that the card has: `MLX5_OBJ_TYPE_RESERVED_QPN`.
pub const RESERVED_QPN: u64 = 0x2c;

// The groups of capabilities: `enum mlx5_cap_type`.
const GENERAL_GROUP: u64 = 0;
const OFFLOADS_GROUP: u64 = 1;
const ATOMIC_GROUP: u64 = 3;
const ROCE_GROUP: u64 = 4;
const STEERING_GROUP: u64 = 7;
const DEVICE_MEMORY_GROUP: u64 = 15;

const GENERAL: &[(Field, u64)] = &[
    (cap::NUM_PORTS, 1),
    // With this the driver asks for the port's attributes by command, and not by MAD.
    (cap::IB_VIRT, 1),
    (cap::VPORT_COUNTERS, 1),
    (cap::RC, 1),
    (cap::UC, 1),
    (cap::UD, 1),
    (cap::DCT, 1),
    (cap::COMPACT_ADDRESS_VECTOR, 1),
    (cap::DEVICE_MEMORY, 1),
    (cap::GENERAL_OBJ_TYPES, 1 << RESERVED_QPN),
    // Older drivers do not load without XRC. The card makes their placeholders, but no XRC QP.
    (cap::XRC, 1),
    // The driver takes dma-bufs only with on-demand paging. No transport claims it, so no page fault is owed.
    (cap::PG, 1),
    (cap::ATOMIC, 1),
    (cap::CQ_RESIZE, 1),
    (cap::CQE_VERSION, 1),
    (cap::ECE_SUPPORT, 1),
    (cap::RELAXED_ORDERING_WRITE, 1),
    (cap::RELAXED_ORDERING_WRITE_UMR, 1),
    (cap::UMR_EXTENDED_TRANSLATION_OFFSET, 1),
    (cap::LOG_MAX_QP, LOG_OBJECTS),
    (cap::LOG_MAX_CQ, LOG_OBJECTS),
    (cap::LOG_MAX_SRQ, LOG_OBJECTS),
    (cap::LOG_MAX_RMP, LOG_OBJECTS),
    (cap::LOG_MAX_MKEY, LOG_OBJECTS),
    (cap::LOG_MAX_PD, LOG_OBJECTS),
    (cap::LOG_MAX_UMEM, LOG_OBJECTS),
    (cap::LOG_MAX_UCTX, LOG_CONTEXTS),
    (cap::LOG_MAX_EQ, LOG_EQS),
    (cap::LOG_MAX_QP_SZ, LOG_MAX_WQES),
    (cap::LOG_MAX_SRQ_SZ, LOG_MAX_WQES),
    (cap::LOG_MAX_CQ_SZ, LOG_MAX_ENTRIES),
    (cap::LOG_MAX_EQ_SZ, LOG_MAX_ENTRIES),
    (cap::LOG_MAX_MSG, LOG_MAX_MESSAGE),
    (cap::LOG_MAX_MRW_SZ, 64),
    (cap::LOG_MAX_KLM_LIST_SIZE, 16),
    (cap::LOG_MAX_RA_REQ_QP, 4),
    (cap::LOG_MAX_RA_RES_QP, 4),
    (cap::LOG_MAX_RA_REQ_DC, 4),
    (cap::LOG_MAX_RA_RES_DC, 4),
    (cap::MAX_WQE_SZ_SQ, 1024),
    (cap::MAX_WQE_SZ_SQ_DC, 1024),
    (cap::MAX_WQE_SZ_RQ, MAX_RECEIVE_WQE),
    (cap::LOG_PG_SZ, LOG_PAGE),
    (cap::UAR_4K, 1),
    (cap::NUM_OF_UARS_PER_PAGE, 1),
    (cap::BF, 1),
    (cap::LOG_BF_REG_SIZE, 9),
    // The clock counts nanoseconds.
    (cap::DEVICE_FREQUENCY_MHZ, 1000),
    (cap::DEVICE_FREQUENCY_KHZ, 1_000_000),
];

/// Compare and swap, and fetch and add, on 8 bytes in the host's byte order.
const ATOMIC: &[(Field, u64)] = &[
    (atomic_caps::ATOMIC_OPERATIONS, 0b11),
    (atomic_caps::ATOMIC_SIZE_QP, 8),
    (atomic_caps::ATOMIC_SIZE_DC, 8),
    (atomic_caps::ATOMIC_REQ_8B_ENDIANNESS_MODE, 1),
    (atomic_caps::SUPPORTED_ATOMIC_REQ_8B_ENDIANNESS_MODE_1, 1),
];

const DEVICE_MEMORY: &[(Field, u64)] = &[
    (device_mem_cap::MEMIC, 1),
    (
        device_mem_cap::MEMIC_BAR_START_ADDR,
        device_memory::START as u64,
    ),
    (device_mem_cap::MEMIC_BAR_SIZE, device_memory::SIZE as u64),
    (device_mem_cap::MAX_MEMIC_SIZE, device_memory::SIZE as u64),
    // Each allocation starts a page, which is 2^6 times the unit of 64 bytes.
    (device_mem_cap::LOG_MAX_MEMIC_ADDR_ALIGNMENT, 6),
];

/// What a card with an Ethernet port adds to [`GENERAL`].
const ETHERNET: &[(Field, u64)] = &[
    (cap::PORT_TYPE, 1),
    (cap::ROCE, 1),
    (cap::ETH_NET_OFFLOADS, 1),
    (cap::NIC_FLOW_TABLE, 1),
    // The netdev's driver warns without it. Moderation only allows an event to be late, and none is.
    (cap::CQ_MODERATION, 1),
    (cap::LOG_MAX_TRANSPORT_DOMAIN, LOG_CONTEXTS),
    (cap::LOG_MAX_RQT_SIZE, 11),
    (cap::LOG_MAX_WQ_SZ, LOG_MAX_WQES),
    (cap::LOG_MAX_VLAN_LIST, 7),
    (cap::LOG_MAX_CURRENT_MC_LIST, 7),
    (cap::LOG_MAX_CURRENT_UC_LIST, 7),
];

/// The least with which the driver makes a netdev. The card does not segment, so the guest must not ask it to.
const OFFLOADS: &[(Field, u64)] = &[
    (offloads::CSUM_CAP, 1),
    (offloads::CQE_CHECKSUM_FULL, 1),
    (offloads::VLAN_CAP, 1),
    (offloads::SELF_LB_EN_MODIFIABLE, 1),
    (offloads::MAX_LSO_CAP, 16),
    (offloads::RSS_IND_TBL_CAP, 11),
];

/// RoCE v1 and v2, over IPv4 and IPv6.
const ROCE: &[(Field, u64)] = &[
    (roce_cap::ROCE_VERSION, 0b101),
    (roce_cap::L3_TYPE, 0b111),
    (roce_cap::R_ROCE_DEST_UDP_PORT, 4791),
    (roce_cap::R_ROCE_MIN_SRC_UDP_PORT, 0xc000),
    (roce_cap::ROCE_ADDRESS_TABLE_SIZE, roce::TABLE_SIZE),
];

const RECEIVE_TABLES: Field = flow_table_nic_cap::FLOW_TABLE_PROPERTIES_NIC_RECEIVE;
const STEERING: &[(Field, u64)] = &[
    (tables::FT_SUPPORT.within(RECEIVE_TABLES), 1),
    (tables::FLOW_MODIFY_EN.within(RECEIVE_TABLES), 1),
    (tables::MODIFY_ROOT.within(RECEIVE_TABLES), 1),
    (tables::IDENTIFIED_MISS_TABLE_MODE.within(RECEIVE_TABLES), 1),
    (tables::FLOW_TABLE_MODIFY.within(RECEIVE_TABLES), 1),
    (tables::LOG_MAX_FT_SIZE.within(RECEIVE_TABLES), 24),
    (tables::MAX_FT_LEVEL.within(RECEIVE_TABLES), 255),
];

/// Answers `QUERY_HCA_CAP`. The lowest bit of `modifier` asks for the current or the highest values: they are equal.
pub fn query(link: Link, modifier: u64, reply: &mut [u8]) {
    let lists: &[_] = match (modifier >> 1, link) {
        (GENERAL_GROUP, Link::InfiniBand) => &[GENERAL],
        (GENERAL_GROUP, Link::Ethernet) => &[GENERAL, ETHERNET],
        (ATOMIC_GROUP, _) => &[ATOMIC],
        (DEVICE_MEMORY_GROUP, _) => &[DEVICE_MEMORY],
        (OFFLOADS_GROUP, Link::Ethernet) => &[OFFLOADS],
        (ROCE_GROUP, Link::Ethernet) => &[ROCE],
        (STEERING_GROUP, Link::Ethernet) => &[STEERING],
        _ => &[],
    };
    for &(field, value) in lists.iter().copied().flatten() {
        field
            .within(query_hca_cap_out::CAPABILITY)
            .set(reply, value);
    }
}

/// Answers `QUERY_ADAPTER`. The board's ID tells a reader of a report that this was no hardware.
pub fn query_adapter(reply: &mut [u8]) {
    let board = query_adapter_out::QUERY_ADAPTER_STRUCT;
    fill(
        reply,
        &[(
            query_adapter_param_block::IEEE_VENDOR_ID.within(board),
            0x02c9,
        )],
    );
    query_adapter_param_block::VSD_CONTD_PSID
        .within(board)
        .put(reply, b"EMULATED");
}
