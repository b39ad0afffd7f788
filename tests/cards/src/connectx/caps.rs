//! What the card says that it is and can do.

use super::buffer::LOG_PAGE;
use super::field::{Field, fill};
use super::ifc::{
    atomic_caps, cmd_hca_cap as cap, query_adapter_out, query_adapter_param_block,
    query_hca_cap_out,
};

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

const GENERAL_GROUP: u64 = 0;
const ATOMIC_GROUP: u64 = 3;

const GENERAL: &[(Field, u64)] = &[
    (cap::NUM_PORTS, 1),
    // With this the driver asks for the port's attributes by command, and not by MAD.
    (cap::IB_VIRT, 1),
    (cap::VPORT_COUNTERS, 1),
    (cap::RC, 1),
    (cap::UC, 1),
    (cap::UD, 1),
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
    (cap::MAX_WQE_SZ_SQ, 1024),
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
    (atomic_caps::ATOMIC_REQ_8B_ENDIANNESS_MODE, 1),
    (atomic_caps::SUPPORTED_ATOMIC_REQ_8B_ENDIANNESS_MODE_1, 1),
];

/// Answers `QUERY_HCA_CAP`. The lowest bit of `modifier` asks for the current or the highest values: they are equal.
pub fn query(modifier: u64, reply: &mut [u8]) {
    let values = match modifier >> 1 {
        GENERAL_GROUP => GENERAL,
        ATOMIC_GROUP => ATOMIC,
        _ => &[],
    };
    for &(field, value) in values {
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
