//! The allow-list of calls for Intel's E810 and its relatives, from `irdma-abi.h`.
//!
//! A queue's memory is first registered as a region with a type, which is when it is pinned and
//! counted against the sandbox's limits. The call that makes the queue then names that memory by
//! its address.
//!
//! A payload is a C struct and its size: `Payload::of` needs at least that many bytes, unless
//! `at_least` names fewer, and `up_to` takes any shorter length too. A field is its C name, offset
//! and size in bytes. An `address` field has 8 bytes, and points into the caller's memory.

use crate::policy::Features;
use crate::schema::rules::ACCESS_WRITABLE;
use crate::schema::{CallArgs, Driver, DriverData, Field, Payload, Role, Rule, UHW_IN, Verb};
use crate::{Errno, Failure};

// The values of `enum irdma_memreg_type`.
const MEMREG_TYPE_MEM: u64 = 0;
const MEMREG_TYPE_QP: u64 = 1;
const MEMREG_TYPE_CQ: u64 = 2;
const MEMREG_TYPE_SRQ: u64 = 3;

/// What a region is for: plain memory, or the memory of a QP, a CQ or an SRQ.
const REGION_TYPE: Field = Field::new("reg_type", 0, 2).with_rules(&[Rule::one_of(&[
    MEMREG_TYPE_MEM,
    MEMREG_TYPE_QP,
    MEMREG_TYPE_CQ,
    MEMREG_TYPE_SRQ,
])]);

const REGION: Payload = Payload::of("irdma_mem_reg_req", 8).with(&[REGION_TYPE]);

/// The driver's own request and response for each verb.
const DATA: &[DriverData] = &[
    DriverData::new(
        Verb::GetContext,
        Payload::up_to("irdma_alloc_ucontext_req", 16),
        Payload::up_to("irdma_alloc_ucontext_resp", 80),
    ),
    DriverData::response_only(Verb::AllocPd, Payload::up_to("irdma_alloc_pd_resp", 8)),
    DriverData::response_only(Verb::CreateAh, Payload::up_to("irdma_create_ah_resp", 8)),
    DriverData::request_only(Verb::RegMr, REGION).checked(queues_are_writable),
    // The request may be absent.
    DriverData::request_only(Verb::ReregMr, REGION.at_least(0)).checked(refuse_reregistration),
    DriverData::new(
        Verb::CreateCq,
        Payload::up_to("irdma_create_cq_req", 16).with(&[
            Field::address("user_cq_buf", 0),
            Field::address("user_shadow_area", 8),
        ]),
        Payload::up_to("irdma_create_cq_resp", 8),
    ),
    DriverData::request_only(
        Verb::ResizeCq,
        Payload::of("irdma_resize_cq_req", 8).with(&[Field::address("user_cq_buffer", 0)]),
    ),
    DriverData::new(
        Verb::CreateQp,
        Payload::up_to("irdma_create_qp_req", 16).with(&[Field::address("user_wqe_bufs", 0)]),
        Payload::up_to("irdma_create_qp_resp", 24),
    ),
    DriverData::new(
        Verb::ModifyQp,
        Payload::up_to("irdma_modify_qp_req", 8),
        Payload::up_to("irdma_modify_qp_resp", 24),
    ),
    DriverData::new(
        Verb::CreateSrq,
        Payload::up_to("irdma_create_srq_req", 16).with(&[
            Field::address("user_srq_buf", 0),
            Field::address("user_shadow_area", 8),
        ]),
        Payload::up_to("irdma_create_srq_resp", 8),
    ),
];

/// `RDMA_DRIVER_IRDMA` in the kernel's `enum rdma_driver_id`.
const DRIVER_ID: u32 = 9;

pub const DRIVER: Driver = Driver::new("irdma", DRIVER_ID, DATA);

/// Checks that a queue's memory is registered with write access. The driver pins it with the access
/// that the caller names, but the device writes to it regardless. So it could otherwise be made to
/// overwrite read-only memory, such as the pages in the program from which the kernel reads
/// requests that the proxy has already checked.
fn queues_are_writable(args: CallArgs<'_>, _: &Features) -> Result<(), Failure> {
    // `UHW_IN` holds the driver's own request, here a `REGION`.
    let is_queue = REGION_TYPE.read(args.bytes(&UHW_IN)) != MEMREG_TYPE_MEM;
    if is_queue && args.value(Role::RegionAccess).unwrap_or(0) & ACCESS_WRITABLE == 0 {
        return Err(Failure::invalid(
            "a queue's memory must be registered with write access",
        ));
    }
    Ok(())
}

/// Refuses every re-registration. Some kernels let it replace the memory of a queue, which would
/// bypass [`queues_are_writable`], and a request does not say whether its region is a queue's.
fn refuse_reregistration(_: CallArgs<'_>, _: &Features) -> Result<(), Failure> {
    Err(Failure::refused(
        Errno::EOPNOTSUPP,
        "a region of irdma cannot be re-registered; deregister it, and register the memory again",
    ))
}
