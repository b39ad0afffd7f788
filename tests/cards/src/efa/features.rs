//! What the card tells the driver about itself.

use super::errors::Status;
use super::formats::{
    ENTRY_SIZE, Entry, aenq_attr, device_attr, event_queue_attr, network_attr, queue_attr,
};
use super::layout::{DOORBELL_BAR, QUEUES, SEND_QUEUE_SIZE};
use crate::field::fill;

/// The most bytes in a send.
pub const MTU: u64 = 8928;
/// The most bytes in an RDMA read or write.
pub const MAX_RDMA_SIZE: u64 = 1 << 30;
/// The most segments in a receive WQE.
pub const MAX_RECEIVE_SEGMENTS: u64 = 3;
/// The most pages in a region.
pub const MAX_PAGES: u64 = 1 << 19;
/// The most regions, PDs and address handles, of each.
pub const MAX_OBJECTS: u64 = 1 << 12;
/// The most event queues.
pub const MAX_EQS: u64 = 4;

// `enum efa_admin_aq_feature_id`.
const DEVICE: u64 = 1;
/// The feature that chooses the groups of asynchronous events. The card raises none.
pub const ASYNC_EVENTS: u64 = 2;
const NETWORK: u64 = 3;
const QUEUE: u64 = 4;
const HINTS: u64 = 5;
const EVENT_QUEUE: u64 = 7;

// The bits of `device_caps`.
const RDMA_READ: u64 = 1;
const RNR_RETRY: u64 = 1 << 1;
const RDMA_WRITE: u64 = 1 << 3;

/// The address, or GID, of the card with the number `host`.
pub fn address_of(host: u64) -> [u8; 16] {
    (0xfe80 << 112 | 0xefa << 16 | u128::from(host)).to_be_bytes()
}

/// Fills in the answer about one feature of the card with the number `host`.
pub fn describe(feature: u64, host: u64, answer: &mut Entry) -> Result<(), Status> {
    let features = [DEVICE, ASYNC_EVENTS, NETWORK, QUEUE, HINTS, EVENT_QUEUE];
    let values: &[_] = match feature {
        DEVICE => &[
            (
                device_attr::FEATURES,
                features.iter().map(|it| 1 << it).sum(),
            ),
            (device_attr::PAGE_SIZES, 4 << 10 | 2 << 20),
            (device_attr::ADMIN_API_VERSION, 1),
            (device_attr::DOORBELL_BAR, DOORBELL_BAR as u64),
            (device_attr::CAPS, RDMA_READ | RNR_RETRY | RDMA_WRITE),
            (device_attr::MAX_RDMA_SIZE, MAX_RDMA_SIZE),
            (device_attr::GUID, host.swap_bytes()),
        ],
        // The driver does not bind unless it can have these four groups.
        ASYNC_EVENTS => &[(aenq_attr::SUPPORTED_GROUPS, 0b1_1110)],
        NETWORK => {
            network_attr::ADDRESS.put(answer, &address_of(host));
            &[(network_attr::MTU, MTU)]
        }
        QUEUE => &[
            (queue_attr::MAX_QP, QUEUES - 1),
            (queue_attr::MAX_SQ_DEPTH, SEND_QUEUE_SIZE / ENTRY_SIZE),
            (queue_attr::INLINE_SIZE, 32),
            // libfabric registers and posts a buffer for each entry, which takes long under emulation.
            (queue_attr::MAX_RQ_DEPTH, 1024),
            (queue_attr::MAX_CQ, QUEUES - 1),
            (queue_attr::MAX_CQ_DEPTH, 1 << 15),
            (queue_attr::SUB_CQS, 1),
            (queue_attr::MIN_SQ_DEPTH, 32),
            (queue_attr::MAX_SEND_SGES, 2),
            (queue_attr::MAX_RECV_SGES, MAX_RECEIVE_SEGMENTS),
            (queue_attr::MAX_MR, MAX_OBJECTS),
            (queue_attr::MAX_MR_PAGES, MAX_PAGES),
            (queue_attr::MAX_PD, MAX_OBJECTS),
            (queue_attr::MAX_AH, MAX_OBJECTS),
            (queue_attr::MAX_LLQ_SIZE, SEND_QUEUE_SIZE),
            (queue_attr::MAX_RDMA_SGES, 1),
        ],
        // Zeros leave the driver its own timeouts.
        HINTS => &[],
        EVENT_QUEUE => &[
            (event_queue_attr::MAX_EQ, MAX_EQS),
            (event_queue_attr::MAX_EQ_DEPTH, QUEUES),
            (event_queue_attr::EVENTS, 1),
        ],
        _ => return Err(Status::Unsupported),
    };
    fill(answer, values);
    Ok(())
}
