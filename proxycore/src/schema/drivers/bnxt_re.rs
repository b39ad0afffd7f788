//! The allow-list of calls for Broadcom's NetXtreme, from `bnxt_re-abi.h`. The minimum lengths are
//! those that rdma-core 44 sends.
//!
//! Queues are the caller's memory. Their sizes depend on the chip, so upper bounds are counted
//! against the sandbox's limit on pinned bytes.
//!
//! A payload is a C struct and its size: `Payload::of` needs at least that many bytes, unless
//! `at_least` names fewer, and `up_to` takes any shorter length too. A field is its C name, offset
//! and size in bytes. An `address` field has 8 bytes, and points to memory that is pinned.
//!
//! A method gives its name, object type, id, `Routing` (what it needs and what it counts as) and
//! attributes. An attribute gives its name, id and any size in bytes; `subject` is the handle of
//! the object acted on. `Role::Bits` only makes a trace show hexadecimal.

use crate::schema::commands::POLL_CQ;
use crate::schema::{
    Attr, CallArgs, Driver, DriverData, Field, Method, ObjectType, Payload, Role, Routing, UHW_IN,
    Verb,
};

const CQ_BUFFER: Field = Field::address("cq_va", 0);
const SRQ_BUFFER: Field = Field::address("srqva", 0);
const SEND_BUFFER: Field = Field::address("qpsva", 0);
const RECEIVE_BUFFER: Field = Field::address("qprva", 8);
const SEND_SLOTS: Field = Field::new("sq_slots", 32, 4);

const CQE_LEN: u64 = 32;
/// The size of a receive entry with a header and 13 SGEs, which is the most of any chip.
const RECEIVE_WQE_LEN: u64 = 240;

/// The driver's own request and response for each verb.
const DATA: &[DriverData] = &[
    DriverData::new(
        Verb::GetContext,
        Payload::up_to("bnxt_re_uctx_req", 8),
        Payload::up_to("bnxt_re_uctx_resp", 48),
    ),
    DriverData::response_only(
        Verb::QueryDevice,
        Payload::up_to("bnxt_re_query_device_ex_resp", 16),
    ),
    DriverData::response_only(Verb::AllocPd, Payload::up_to("bnxt_re_pd_resp", 16)),
    DriverData::new(
        Verb::CreateCq,
        Payload::of("bnxt_re_cq_req", 24)
            .at_least(16)
            .with(&[CQ_BUFFER]),
        Payload::up_to("bnxt_re_cq_resp", 24),
    )
    .pinning(cq_buffer),
    DriverData::request_only(
        Verb::ResizeCq,
        Payload::of("bnxt_re_resize_cq_req", 8).with(&[CQ_BUFFER]),
    )
    .pinning(cq_buffer),
    DriverData::new(
        Verb::CreateQp,
        Payload::of("bnxt_re_qp_req", 40).at_least(24).with(&[
            SEND_BUFFER,
            RECEIVE_BUFFER,
            SEND_SLOTS,
        ]),
        Payload::of("bnxt_re_qp_resp", 8),
    )
    .pinning(qp_buffers),
    DriverData::new(
        Verb::CreateSrq,
        Payload::of("bnxt_re_srq_req", 16).with(&[SRQ_BUFFER]),
        Payload::of("bnxt_re_srq_resp", 16).at_least(4),
    )
    .pinning(srq_buffer),
];

const PAGE: ObjectType = ObjectType::new("BNXT_RE_OBJECT_ALLOC_PAGE", 0x1000);
const NOTIFY: ObjectType = ObjectType::new("BNXT_RE_OBJECT_NOTIFY_DRV", 0x1001);
const TOGGLE_MEM: ObjectType = ObjectType::new("BNXT_RE_OBJECT_GET_TOGGLE_MEM", 0x1002);

/// The driver's own methods, which mostly hand out pages to map: doorbells, and the toggle bits of
/// queues.
const METHODS: &[Method] = &[
    Method::new(
        "BNXT_RE_METHOD_ALLOC_PAGE",
        PAGE,
        0x1000,
        Routing::creates(PAGE),
        &[
            Attr::new_handle("BNXT_RE_ALLOC_PAGE_HANDLE", 0x1000),
            Attr::number("BNXT_RE_ALLOC_PAGE_TYPE", 0x1001, 8),
            Attr::out_number("BNXT_RE_ALLOC_PAGE_DPI", 0x1002, 4),
            Attr::out_number("BNXT_RE_ALLOC_PAGE_MMAP_OFFSET", 0x1003, 8).is(Role::Bits),
            Attr::out_number("BNXT_RE_ALLOC_PAGE_MMAP_LENGTH", 0x1004, 4),
        ],
    ),
    Method::destroy(
        "BNXT_RE_METHOD_DESTROY_PAGE",
        PAGE,
        0x1001,
        &[Attr::subject("BNXT_RE_DESTROY_PAGE_HANDLE", 0x1000)],
    ),
    Method::new(
        "BNXT_RE_METHOD_NOTIFY_DRV",
        NOTIFY,
        0x1000,
        Routing::DEFAULT,
        &[],
    ),
    Method::new(
        "BNXT_RE_METHOD_GET_TOGGLE_MEM",
        TOGGLE_MEM,
        0x1000,
        Routing::creates(TOGGLE_MEM),
        &[
            Attr::new_handle("BNXT_RE_TOGGLE_MEM_HANDLE", 0x1000),
            Attr::number("BNXT_RE_TOGGLE_MEM_TYPE", 0x1001, 8),
            Attr::number("BNXT_RE_TOGGLE_MEM_RES_ID", 0x1002, 4),
            Attr::out_number("BNXT_RE_TOGGLE_MEM_MMAP_PAGE", 0x1003, 8).is(Role::Bits),
            Attr::out_number("BNXT_RE_TOGGLE_MEM_MMAP_OFFSET", 0x1004, 4),
            Attr::out_number("BNXT_RE_TOGGLE_MEM_MMAP_LENGTH", 0x1005, 4),
        ],
    ),
    Method::destroy(
        "BNXT_RE_METHOD_RELEASE_TOGGLE_MEM",
        TOGGLE_MEM,
        0x1001,
        &[Attr::subject("BNXT_RE_RELEASE_TOGGLE_MEM_HANDLE", 0x1000)],
    ),
];

/// `RDMA_DRIVER_BNXT_RE` in the kernel's `enum rdma_driver_id`.
const DRIVER_ID: u32 = 6;

pub const DRIVER: Driver = Driver {
    methods: METHODS,
    // The library polls through the kernel once, to end a resize.
    commands: &[POLL_CQ],
    overstates_buffers: true,
    ..Driver::new("bnxt_re", DRIVER_ID, DATA)
};

fn cq_buffer(args: CallArgs<'_>) -> Vec<(u64, u64)> {
    vec![ring(args, CQ_BUFFER, CQE_LEN)]
}

fn srq_buffer(args: CallArgs<'_>) -> Vec<(u64, u64)> {
    vec![ring(args, SRQ_BUFFER, RECEIVE_WQE_LEN)]
}

/// Returns the send and receive buffers of a QP. The send queue has either entries of 128 bytes,
/// with 129 spare, or slots of 16 bytes. Each comes with a 16-byte record of packet sequence
/// numbers, and the larger total is taken.
fn qp_buffers(args: CallArgs<'_>) -> Vec<(u64, u64)> {
    let request = args.bytes(&UHW_IN);
    let entries = args.value(Role::SendEntries).unwrap_or(0) + 129;
    let in_entries = entries.next_power_of_two() * (128 + 16);
    let in_slots = SEND_SLOTS.read(request).next_power_of_two() * (16 + 16);
    vec![
        (SEND_BUFFER.read(request), in_entries.max(in_slots)),
        ring(args, RECEIVE_BUFFER, RECEIVE_WQE_LEN),
    ]
}

/// Returns the address and length of a ring. One entry stays empty, and most libraries have the
/// count rounded up to a power of two.
fn ring(args: CallArgs<'_>, address: Field, entry_len: u64) -> (u64, u64) {
    let entries = (args.value(Role::Entries).unwrap_or(0) + 1).next_power_of_two();
    (address.read(args.bytes(&UHW_IN)), entries * entry_len)
}
