//! mlx5's own methods and attributes that ordinary verbs programs use, without DEVX, the direct
//! interface to the firmware.
//!
//! A method gives its name, object type, id, `Routing` (what it needs and what it counts as) and
//! attributes. An attribute gives its name, id and any size in bytes; `subject` is the handle of
//! the object acted on. A `handle` is any other object's, and a `buffer` optionally describes
//! memory to pin. The size of an `out_buffer` is a minimum, so 0 allows any. `Role::Bits` only
//! makes a trace show hexadecimal.

use super::data::CONTEXT_RESPONSE;
use crate::Errno;
use crate::policy::Feature;
use crate::schema::objects::{DEVICE, DM, PD};
use crate::schema::{
    Attr, Extension, Method, ObjectType, Payload, Role, Routing, Rule, When, methods,
};

/// A user access region: a page of doorbell registers that the program maps.
const UAR: ObjectType = ObjectType::new("MLX5_IB_OBJECT_UAR", 0x1008);

/// The flag that registers a dma-buf for the direct path between the NIC and a GPU.
const ACCESS_DATA_DIRECT: u64 = 1;

/// The attributes that the driver adds to the core's methods.
pub const EXTENSIONS: &[Extension] = &[
    Extension {
        method: &methods::QUERY_CONTEXT,
        attrs: &[Attr::output(
            "MLX5_IB_ATTR_QUERY_CONTEXT_RESP_UCTX",
            0x1000,
            CONTEXT_RESPONSE,
        )],
    },
    Extension {
        method: &methods::CQ_CREATE,
        attrs: &[
            Attr::number("MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX", 0x1002, 4).optional(),
            Attr::buffer("MLX5_IB_ATTR_CREATE_CQ_DBR_BUF_UMEM", 0x1003),
        ],
    },
    Extension {
        method: &methods::QP_CREATE,
        attrs: &[Attr::buffer("MLX5_IB_ATTR_CREATE_QP_DBR_BUF_UMEM", 0x1002)],
    },
    Extension {
        method: &methods::REG_DMABUF_MR,
        attrs: &[
            Attr::flags("MLX5_IB_ATTR_REG_DMABUF_MR_ACCESS_FLAGS", 0x1000)
                .optional()
                .with_rules(&[
                    Rule::only_bits(ACCESS_DATA_DIRECT),
                    Rule::needs_feature(When::AnyBit(ACCESS_DATA_DIRECT), Feature::DataDirect),
                ]),
        ],
    },
    Extension {
        method: &methods::DM_ALLOC,
        attrs: &[
            Attr::out_number("MLX5_IB_ATTR_ALLOC_DM_RESP_START_OFFSET", 0x1000, 8).is(Role::Bits),
            Attr::out_number("MLX5_IB_ATTR_ALLOC_DM_RESP_PAGE_INDEX", 0x1001, 2).optional(),
            // Type 0 is plain device memory. Every other is the memory that holds the steering
            // tables.
            Attr::number("MLX5_IB_ATTR_ALLOC_DM_REQ_TYPE", 0x1002, 8)
                .optional()
                .with_rules(&[Rule::needs_feature(
                    When::NoneOf(&[0]),
                    Feature::FlowSteering,
                )]),
        ],
    },
];

/// Reports a port's place in the NIC's embedded switch.
pub const QUERY_PORT: Method = Method::new(
    "MLX5_IB_METHOD_QUERY_PORT",
    DEVICE,
    0x1000,
    Routing::DEFAULT,
    &[
        Attr::number("MLX5_IB_ATTR_QUERY_PORT_PORT_NUM", 0x1000, 4),
        Attr::output(
            "MLX5_IB_ATTR_QUERY_PORT",
            0x1001,
            Payload::of("mlx5_ib_uapi_query_port", 40),
        ),
    ],
);

/// Reports the sysfs path of the data-direct device. With the feature off it fails with ENODEV,
/// because on any other error NCCL gives up on InfiniBand altogether.
pub const DATA_DIRECT_PATH: Method = Method::new(
    "MLX5_IB_METHOD_GET_DATA_DIRECT_SYSFS_PATH",
    DEVICE,
    0x1001,
    Routing::DEFAULT.needs_feature_or(Feature::DataDirect, Errno::ENODEV),
    &[Attr::out_buffer(
        "MLX5_IB_ATTR_GET_DATA_DIRECT_SYSFS_PATH",
        0x1000,
        0,
    )],
);

/// Reports the firmware's number for a protection domain.
pub const PD_QUERY: Method = Method::new(
    "MLX5_IB_METHOD_PD_QUERY",
    PD,
    0x1000,
    Routing::DEFAULT,
    &[
        Attr::handle("MLX5_IB_ATTR_QUERY_PD_HANDLE", 0x1000),
        Attr::out_number("MLX5_IB_ATTR_QUERY_PD_RESP_PDN", 0x1001, 4),
    ],
);

/// Returns the offset to map for an atomic operation on device memory.
pub const DM_MAP_OP_ADDR: Method = Method::new(
    "MLX5_IB_METHOD_DM_MAP_OP_ADDR",
    DM,
    0x1000,
    Routing::DEFAULT.needs_feature(Feature::DeviceMemory),
    &[
        Attr::handle("MLX5_IB_ATTR_DM_MAP_OP_ADDR_REQ_HANDLE", 0x1000),
        Attr::number("MLX5_IB_ATTR_DM_MAP_OP_ADDR_REQ_OP", 0x1001, 1),
        Attr::out_number("MLX5_IB_ATTR_DM_MAP_OP_ADDR_RESP_START_OFFSET", 0x1002, 8).is(Role::Bits),
        Attr::out_number("MLX5_IB_ATTR_DM_MAP_OP_ADDR_RESP_PAGE_INDEX", 0x1003, 2).optional(),
    ],
);

/// Reports the offset and the length of an allocation of device memory.
pub const DM_QUERY: Method = Method::new(
    "MLX5_IB_METHOD_DM_QUERY",
    DM,
    0x1001,
    Routing::DEFAULT.needs_feature(Feature::DeviceMemory),
    &[
        Attr::handle("MLX5_IB_ATTR_QUERY_DM_REQ_HANDLE", 0x1000),
        Attr::out_number("MLX5_IB_ATTR_QUERY_DM_RESP_START_OFFSET", 0x1001, 8).is(Role::Bits),
        Attr::out_number("MLX5_IB_ATTR_QUERY_DM_RESP_PAGE_INDEX", 0x1002, 2),
        Attr::out_number("MLX5_IB_ATTR_QUERY_DM_RESP_LENGTH", 0x1003, 8),
    ],
);

/// Allocates a page of doorbells.
pub const UAR_ALLOC: Method = Method::new(
    "MLX5_IB_METHOD_UAR_OBJ_ALLOC",
    UAR,
    0x1000,
    Routing::creates(UAR),
    &[
        Attr::new_handle("MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE", 0x1000),
        Attr::number("MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE", 0x1001, 8),
        Attr::out_number("MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET", 0x1002, 8).is(Role::Bits),
        Attr::out_number("MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH", 0x1003, 4),
        Attr::out_number("MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID", 0x1004, 4),
    ],
);

pub const UAR_DESTROY: Method = Method::destroy(
    "MLX5_IB_METHOD_UAR_OBJ_DESTROY",
    UAR,
    0x1001,
    &[Attr::subject("MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE", 0x1000)],
);
