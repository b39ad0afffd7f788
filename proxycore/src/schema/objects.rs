//! `enum uverbs_default_objects`

use super::ObjectType;
use crate::policy::Resource;

pub const DEVICE: ObjectType = ObjectType::new("UVERBS_OBJECT_DEVICE", 0);
pub const PD: ObjectType = ObjectType::new("UVERBS_OBJECT_PD", 1).counted_as(Resource::Pds);
pub const CQ: ObjectType = ObjectType::new("UVERBS_OBJECT_CQ", 3).counted_as(Resource::Cqs);
pub const QP: ObjectType = ObjectType::new("UVERBS_OBJECT_QP", 4).counted_as(Resource::Qps);
pub const SRQ: ObjectType = ObjectType::new("UVERBS_OBJECT_SRQ", 5).counted_as(Resource::Srqs);
pub const AH: ObjectType = ObjectType::new("UVERBS_OBJECT_AH", 6).counted_as(Resource::Ahs);
pub const MR: ObjectType = ObjectType::new("UVERBS_OBJECT_MR", 7).counted_as(Resource::Mrs);
pub const MW: ObjectType = ObjectType::new("UVERBS_OBJECT_MW", 8);
pub const FLOW: ObjectType = ObjectType::new("UVERBS_OBJECT_FLOW", 9);
pub const XRCD: ObjectType = ObjectType::new("UVERBS_OBJECT_XRCD", 10);
pub const RWQ_IND_TBL: ObjectType = ObjectType::new("UVERBS_OBJECT_RWQ_IND_TBL", 11);
pub const WQ: ObjectType = ObjectType::new("UVERBS_OBJECT_WQ", 12);
pub const FLOW_ACTION: ObjectType = ObjectType::new("UVERBS_OBJECT_FLOW_ACTION", 13);
pub const DM: ObjectType = ObjectType::new("UVERBS_OBJECT_DM", 14);
pub const COUNTERS: ObjectType = ObjectType::new("UVERBS_OBJECT_COUNTERS", 15);
pub const ASYNC_EVENT: ObjectType = ObjectType::new("UVERBS_OBJECT_ASYNC_EVENT", 16);
pub const DMAH: ObjectType = ObjectType::new("UVERBS_OBJECT_DMAH", 17);
pub const DMABUF: ObjectType = ObjectType::new("UVERBS_OBJECT_DMABUF", 18);
pub const COMP_CNTR: ObjectType = ObjectType::new("UVERBS_OBJECT_COMP_CNTR", 19);
