//! The allow-list of calls for Amazon's Elastic Fabric Adapter, from `efa-abi.h`.
//!
//! Its queues are kernel memory, which the library maps at an offset (an `mmap_key`) in the
//! response.
//!
//! A payload is a C struct and its size, and `up_to` takes any shorter length too. A field is its C
//! name, offset and size in bytes. An attribute is its name, id and any size; a `buffer` describes
//! memory to pin. `Role::Bits` only makes a trace show hexadecimal.

use crate::schema::methods::*;
use crate::schema::objects::MR;
use crate::schema::{
    Attr, Driver, DriverData, Extension, Field, Method, Payload, Role, Routing, Rule, Verb,
};

/// A `comp_mask` that must be zero, since its bits would announce fields that this list does not
/// know.
const NO_EXTENSIONS: Field = Field::new("comp_mask", 0, 4).with_rules(&[Rule::only_bits(0)]);

/// The driver's own request and response for each verb.
const DATA: &[DriverData] = &[
    DriverData::new(
        Verb::GetContext,
        Payload::up_to("efa_ibv_alloc_ucontext_cmd", 8),
        Payload::up_to("efa_ibv_alloc_ucontext_resp", 24),
    ),
    DriverData::response_only(
        Verb::QueryDevice,
        Payload::up_to("efa_ibv_ex_query_device_resp", 24),
    ),
    DriverData::response_only(Verb::AllocPd, Payload::up_to("efa_ibv_alloc_pd_resp", 8)),
    DriverData::response_only(Verb::CreateAh, Payload::up_to("efa_ibv_create_ah_resp", 8)),
    DriverData::new(
        Verb::CreateCq,
        Payload::up_to("efa_ibv_create_cq", 16).with(&[
            NO_EXTENSIONS,
            Field::new("num_sub_cqs", 8, 2),
            Field::new("flags", 10, 1).is(Role::Bits),
        ]),
        Payload::up_to("efa_ibv_create_cq_resp", 40)
            .with(&[Field::new("q_mmap_key", 8, 8).is(Role::Bits)]),
    ),
    DriverData::new(
        Verb::CreateQp,
        Payload::up_to("efa_ibv_create_qp", 24).with(&[
            NO_EXTENSIONS,
            Field::new("driver_qp_type", 12, 4),
            Field::new("flags", 16, 2).is(Role::Bits),
            Field::new("sl", 18, 1),
        ]),
        Payload::up_to("efa_ibv_create_qp_resp", 64)
            .with(&[Field::new("sq_db_mmap_key", 40, 8).is(Role::Bits)]),
    ),
];

/// Reports the ids of the interconnects through which the device reaches a region.
const MR_QUERY: Method = Method::new(
    "EFA_IB_METHOD_MR_QUERY",
    MR,
    0x1000,
    Routing::DEFAULT,
    &[
        Attr::subject("EFA_IB_ATTR_QUERY_MR_HANDLE", 0x1000),
        Attr::out_number("EFA_IB_ATTR_QUERY_MR_RESP_IC_ID_VALIDITY", 0x1001, 2),
        Attr::out_number("EFA_IB_ATTR_QUERY_MR_RESP_RECV_IC_ID", 0x1002, 2),
        Attr::out_number("EFA_IB_ATTR_QUERY_MR_RESP_RDMA_READ_IC_ID", 0x1003, 2),
        Attr::out_number("EFA_IB_ATTR_QUERY_MR_RESP_RDMA_RECV_IC_ID", 0x1004, 2),
    ],
);

/// `RDMA_DRIVER_EFA` in the kernel's `enum rdma_driver_id`.
const DRIVER_ID: u32 = 17;

pub const DRIVER: Driver = Driver {
    methods: &[
        MR_QUERY,
        QUERY_COMP_CNTR_CAPS,
        COMP_CNTR_CREATE,
        COMP_CNTR_DESTROY,
        COMP_CNTR_MODIFY,
        COMP_CNTR_READ,
        QP_ATTACH_COMP_CNTR,
    ],
    extensions: &[Extension {
        method: &COMP_CNTR_CREATE,
        attrs: &[
            Attr::buffer("EFA_IB_ATTR_CREATE_COMP_CNTR_COMP_BUFFER", 0x1000),
            Attr::buffer("EFA_IB_ATTR_CREATE_COMP_CNTR_ERR_BUFFER", 0x1001),
        ],
    }],
    ..Driver::new("efa", DRIVER_ID, DATA)
};
