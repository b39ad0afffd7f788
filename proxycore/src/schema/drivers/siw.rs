//! The allow-list of calls for Soft-iWARP, from `siw-abi.h`. Its queues are kernel memory, so only
//! registration pins the caller's pages.
//!
//! A payload is a C struct and its size, and `up_to` takes any shorter length too.

use crate::schema::commands::POST_SEND;
use crate::schema::{CallerNeeds, Driver, DriverData, Payload, Verb, WriteCommand};

/// `POST_SEND`, which on this driver needs the caller's memory. `siw_try_1seg` reads a short
/// message from the address space of the calling task, so a call by the proxy would put the proxy's
/// own memory on the wire.
const DOORBELL: WriteCommand = WriteCommand {
    routing: POST_SEND.routing.needs_caller(CallerNeeds::MEMORY),
    ..POST_SEND
};

/// The driver's own request and response for each verb.
const DATA: &[DriverData] = &[
    DriverData::response_only(Verb::GetContext, Payload::up_to("siw_uresp_alloc_ctx", 8)),
    DriverData::new(
        Verb::RegMr,
        Payload::up_to("siw_ureq_reg_mr", 8),
        Payload::up_to("siw_uresp_reg_mr", 8),
    ),
    DriverData::response_only(Verb::CreateCq, Payload::up_to("siw_uresp_create_cq", 16)),
    DriverData::response_only(Verb::CreateQp, Payload::up_to("siw_uresp_create_qp", 32)),
    DriverData::response_only(Verb::CreateSrq, Payload::up_to("siw_uresp_create_srq", 16)),
];

/// `RDMA_DRIVER_SIW` in the kernel's `enum rdma_driver_id`.
const DRIVER_ID: u32 = 18;

pub const DRIVER: Driver = Driver {
    commands: &[DOORBELL],
    ..Driver::new("siw", DRIVER_ID, DATA)
};
