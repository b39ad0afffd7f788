//! Soft-iWARP, from `siw-abi.h`. Its queues are kernel memory, so only registration pins.

use crate::schema::commands::POST_SEND;
use crate::schema::{Command, Driver, DriverData, Payload, Place, Routing, Verb};

/// `siw_try_1seg` fetches a short message from the address space of whoever rang the doorbell. In the
/// worker, that would put the worker's own memory on the wire.
const DOORBELL: Command = Command {
    routing: Routing {
        place: Place::Delegate,
        ..POST_SEND.routing
    },
    ..POST_SEND
};

const DATA: &[DriverData] = &[
    DriverData::answer(Verb::GetContext, Payload::up_to("siw_uresp_alloc_ctx", 8)),
    DriverData::new(
        Verb::RegMr,
        Payload::up_to("siw_ureq_reg_mr", 8),
        Payload::up_to("siw_uresp_reg_mr", 8),
    ),
    DriverData::answer(Verb::CreateCq, Payload::up_to("siw_uresp_create_cq", 16)),
    DriverData::answer(Verb::CreateQp, Payload::up_to("siw_uresp_create_qp", 32)),
    DriverData::answer(Verb::CreateSrq, Payload::up_to("siw_uresp_create_srq", 16)),
];

pub const DRIVER: Driver = Driver {
    commands: &[DOORBELL],
    ..Driver::new("siw", 18, DATA)
};
