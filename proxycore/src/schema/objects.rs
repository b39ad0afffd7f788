//! The RDMA core's types of object, from `enum uverbs_default_objects`, and the policy's limit that
//! each counts against. Each entry gives the kernel's name and id. One with no `counted_as` has
//! `other_objects` as its limit.

use super::ObjectType;
use crate::policy::Resource;

/// The device itself, whose methods make contexts and answer queries.
pub const DEVICE: ObjectType = ObjectType::new("UVERBS_OBJECT_DEVICE", 0);
/// A protection domain.
pub const PD: ObjectType = ObjectType::new("UVERBS_OBJECT_PD", 1).counted_as(Resource::Pds);
/// A completion queue.
pub const CQ: ObjectType = ObjectType::new("UVERBS_OBJECT_CQ", 3).counted_as(Resource::Cqs);
/// A queue pair.
pub const QP: ObjectType = ObjectType::new("UVERBS_OBJECT_QP", 4).counted_as(Resource::Qps);
/// A shared receive queue.
pub const SRQ: ObjectType = ObjectType::new("UVERBS_OBJECT_SRQ", 5).counted_as(Resource::Srqs);
/// An address handle.
pub const AH: ObjectType = ObjectType::new("UVERBS_OBJECT_AH", 6).counted_as(Resource::Ahs);
/// A memory region.
pub const MR: ObjectType = ObjectType::new("UVERBS_OBJECT_MR", 7).counted_as(Resource::Mrs);
/// A memory window.
pub const MW: ObjectType = ObjectType::new("UVERBS_OBJECT_MW", 8);
/// A flow steering rule.
pub const FLOW: ObjectType = ObjectType::new("UVERBS_OBJECT_FLOW", 9);
/// An XRC domain.
pub const XRCD: ObjectType = ObjectType::new("UVERBS_OBJECT_XRCD", 10);
/// An indirection table of receive work queues, for RSS.
pub const RWQ_IND_TBL: ObjectType = ObjectType::new("UVERBS_OBJECT_RWQ_IND_TBL", 11);
/// A work queue.
pub const WQ: ObjectType = ObjectType::new("UVERBS_OBJECT_WQ", 12);
/// An action for a flow steering rule.
pub const FLOW_ACTION: ObjectType = ObjectType::new("UVERBS_OBJECT_FLOW_ACTION", 13);
/// An allocation of the memory on the device.
pub const DM: ObjectType = ObjectType::new("UVERBS_OBJECT_DM", 14);
/// A set of flow counters.
pub const COUNTERS: ObjectType = ObjectType::new("UVERBS_OBJECT_COUNTERS", 15);
/// A file that delivers asynchronous events.
pub const ASYNC_EVENT: ObjectType = ObjectType::new("UVERBS_OBJECT_ASYNC_EVENT", 16);
/// A DMA handle, which holds PCIe placement hints for a region.
pub const DMAH: ObjectType = ObjectType::new("UVERBS_OBJECT_DMAH", 17);
/// A dma-buf that the device exports.
pub const DMABUF: ObjectType = ObjectType::new("UVERBS_OBJECT_DMABUF", 18);
/// A completion counter.
pub const COMP_CNTR: ObjectType = ObjectType::new("UVERBS_OBJECT_COMP_CNTR", 19);
