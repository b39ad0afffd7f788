//! `enum uverbs_default_objects`

use super::Object;
use crate::policy::Resource;

pub const DEVICE: Object = Object::new("UVERBS_OBJECT_DEVICE", 0);
pub const PD: Object = Object::new("UVERBS_OBJECT_PD", 1).counted_as(Resource::Pds);
pub const CQ: Object = Object::new("UVERBS_OBJECT_CQ", 3).counted_as(Resource::Cqs);
pub const QP: Object = Object::new("UVERBS_OBJECT_QP", 4).counted_as(Resource::Qps);
pub const SRQ: Object = Object::new("UVERBS_OBJECT_SRQ", 5).counted_as(Resource::Srqs);
pub const AH: Object = Object::new("UVERBS_OBJECT_AH", 6).counted_as(Resource::Ahs);
pub const MR: Object = Object::new("UVERBS_OBJECT_MR", 7).counted_as(Resource::Mrs);
pub const MW: Object = Object::new("UVERBS_OBJECT_MW", 8);
pub const FLOW: Object = Object::new("UVERBS_OBJECT_FLOW", 9);
pub const XRCD: Object = Object::new("UVERBS_OBJECT_XRCD", 10);
pub const RWQ_IND_TBL: Object = Object::new("UVERBS_OBJECT_RWQ_IND_TBL", 11);
pub const WQ: Object = Object::new("UVERBS_OBJECT_WQ", 12);
pub const FLOW_ACTION: Object = Object::new("UVERBS_OBJECT_FLOW_ACTION", 13);
pub const DM: Object = Object::new("UVERBS_OBJECT_DM", 14);
pub const COUNTERS: Object = Object::new("UVERBS_OBJECT_COUNTERS", 15);
pub const ASYNC_EVENT: Object = Object::new("UVERBS_OBJECT_ASYNC_EVENT", 16);
pub const DMAH: Object = Object::new("UVERBS_OBJECT_DMAH", 17);
pub const DMABUF: Object = Object::new("UVERBS_OBJECT_DMABUF", 18);
pub const COMP_CNTR: Object = Object::new("UVERBS_OBJECT_COMP_CNTR", 19);
