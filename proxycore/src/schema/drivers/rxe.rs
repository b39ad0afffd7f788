//! The allow-list of calls for Soft-RoCE, from `rdma_user_rxe.h`. Its queues are kernel memory, so
//! only registration pins the caller's pages.
//!
//! A payload is a C struct and its size: `Payload::of` needs at least that many bytes, and `up_to`
//! takes fewer too. A field is its C name, offset and size in bytes. `Role::Bits` only makes a
//! trace show hexadecimal.

use crate::schema::commands::{POST_SEND, REQ_NOTIFY_CQ};
use crate::schema::{Driver, DriverData, Field, Payload, Role, Verb};

/// The fields of `struct mminfo`, which tells the library where to map a new queue.
const QUEUE: &[Field] = &[
    Field::new("mi.offset", 0, 8).is(Role::Bits),
    Field::new("mi.size", 8, 4),
];

/// `RDMA_DRIVER_RXE` in the kernel's `enum rdma_driver_id`.
const DRIVER_ID: u32 = 14;

pub const DRIVER: Driver = Driver {
    commands: &[POST_SEND, REQ_NOTIFY_CQ],
    ..Driver::new(
        "rxe",
        DRIVER_ID,
        &[
            DriverData::response_only(Verb::CreateAh, Payload::up_to("rxe_create_ah_resp", 8)),
            DriverData::response_only(
                Verb::CreateCq,
                Payload::of("rxe_create_cq_resp", 16).with(QUEUE),
            ),
            DriverData::response_only(
                Verb::ResizeCq,
                Payload::of("rxe_resize_cq_resp", 16).with(QUEUE),
            ),
            // Any length is allowed: the driver checks it itself, after it has refused the QP types
            // that it lacks.
            DriverData::response_only(Verb::CreateQp, Payload::up_to("rxe_create_qp_resp", 32)),
            DriverData::response_only(
                Verb::CreateSrq,
                Payload::of("rxe_create_srq_resp", 24).with(QUEUE),
            ),
            DriverData::request_only(
                Verb::ModifySrq,
                // The driver writes a 16-byte `struct mminfo` through this pointer.
                Payload::of("rxe_modify_srq_cmd", 8)
                    .with(&[Field::new("mmap_info_addr", 0, 8).is(Role::OutPointer(16))]),
            ),
        ],
    )
};
