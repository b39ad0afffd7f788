//! Soft-iWARP, from `siw-abi.h`. Its queues are kernel memory, so only registration pins.

use crate::schema::commands::POST_SEND;
use crate::schema::{CallerNeeds, Driver, DriverData, Payload, Verb, WriteCommand};

/// `siw_try_1seg` fetches a short message from the address space of whoever rang the doorbell. In the
/// worker, that would put the worker's own memory on the wire.
const DOORBELL: WriteCommand = WriteCommand {
    routing: POST_SEND.routing.needs_caller(CallerNeeds::MEMORY),
    ..POST_SEND
};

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

pub const DRIVER: Driver = Driver {
    commands: &[DOORBELL],
    ..Driver::new("siw", 18, DATA)
};
