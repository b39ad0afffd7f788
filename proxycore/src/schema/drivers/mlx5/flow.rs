//! mlx5's methods for flow steering. These decide where a port's packets go, whoever they were
//! meant for, so making any such object needs the policy's `flow_steering` feature.
//!
//! A method gives its name, object type, id, `Routing` (what it needs and what it counts as) and
//! attributes. An attribute gives its name, id and any size in bytes; `subject` is the handle of
//! the object acted on. `handles` gives the least and the greatest count, and `in_buffer` the least
//! size.

use crate::policy::Feature;
use crate::schema::objects::{FLOW, FLOW_ACTION};
use crate::schema::{Attr, Method, ObjectType, Payload, Routing};

const MATCHER: ObjectType = ObjectType::new("MLX5_IB_OBJECT_FLOW_MATCHER", 0x1003);
const ANCHOR: ObjectType = ObjectType::new("MLX5_IB_OBJECT_STEERING_ANCHOR", 0x1009);

const fn creates(object: ObjectType) -> Routing {
    Routing::creates(object).needs_feature(Feature::FlowSteering)
}

/// The header values, or the mask, that a packet is matched against.
const MATCH: Payload = Payload {
    max: 640,
    ..Payload::of("mlx5_ib_match_params", 640).at_least(1)
};

/// The payload of each type of flow. A normal flow has a priority. The sniffer and the two default
/// flows have no payload.
const FLOW_TYPES: &[Payload] = &[
    Payload::bytes(2, 2),
    Payload::bytes(0, 0),
    Payload::bytes(0, 0),
    Payload::bytes(0, 0),
];

/// Makes a steering rule. The kernel asks for `CAP_NET_RAW`.
pub const CREATE: Method = Method::new(
    "MLX5_IB_METHOD_CREATE_FLOW",
    FLOW,
    0x1000,
    creates(FLOW).needs_capabilities(),
    &[
        Attr::new_handle("MLX5_IB_ATTR_CREATE_FLOW_HANDLE", 0x1000),
        Attr::input("MLX5_IB_ATTR_CREATE_FLOW_MATCH_VALUE", 0x1001, MATCH),
        Attr::handle("MLX5_IB_ATTR_CREATE_FLOW_DEST_QP", 0x1002).optional(),
        Attr::handle("MLX5_IB_ATTR_CREATE_FLOW_DEST_DEVX", 0x1003).optional(),
        Attr::handle("MLX5_IB_ATTR_CREATE_FLOW_MATCHER", 0x1004),
        Attr::handles("MLX5_IB_ATTR_CREATE_FLOW_ARR_FLOW_ACTIONS", 0x1005, 1, 2).optional(),
        Attr::number("MLX5_IB_ATTR_CREATE_FLOW_TAG", 0x1006, 4).optional(),
        Attr::handles("MLX5_IB_ATTR_CREATE_FLOW_ARR_COUNTERS_DEVX", 0x1007, 1, 1).optional(),
        Attr::in_buffer(
            "MLX5_IB_ATTR_CREATE_FLOW_ARR_COUNTERS_DEVX_OFFSET",
            0x1008,
            4,
        )
        .optional(),
        Attr::flags("MLX5_IB_ATTR_CREATE_FLOW_FLAGS", 0x1009).optional(),
    ],
);

pub const DESTROY: Method = Method::destroy(
    "MLX5_IB_METHOD_DESTROY_FLOW",
    FLOW,
    0x1001,
    &[Attr::subject("MLX5_IB_ATTR_DESTROY_FLOW_HANDLE", 0x1000)],
);

/// Makes a matcher, which says which header fields its rules compare.
pub const MATCHER_CREATE: Method = Method::new(
    "MLX5_IB_METHOD_FLOW_MATCHER_CREATE",
    MATCHER,
    0x1000,
    creates(MATCHER),
    &[
        Attr::new_handle("MLX5_IB_ATTR_FLOW_MATCHER_CREATE_HANDLE", 0x1000),
        Attr::input("MLX5_IB_ATTR_FLOW_MATCHER_MATCH_MASK", 0x1001, MATCH),
        Attr::choice("MLX5_IB_ATTR_FLOW_MATCHER_FLOW_TYPE", 0x1002, FLOW_TYPES),
        Attr::number("MLX5_IB_ATTR_FLOW_MATCHER_MATCH_CRITERIA", 0x1003, 1),
        Attr::flags("MLX5_IB_ATTR_FLOW_MATCHER_FLOW_FLAGS", 0x1004).optional(),
        Attr::number("MLX5_IB_ATTR_FLOW_MATCHER_FT_TYPE", 0x1005, 8).optional(),
        Attr::number("MLX5_IB_ATTR_FLOW_MATCHER_IB_PORT", 0x1006, 4).optional(),
    ],
);

pub const MATCHER_DESTROY: Method = Method::destroy(
    "MLX5_IB_METHOD_FLOW_MATCHER_DESTROY",
    MATCHER,
    0x1001,
    &[Attr::subject(
        "MLX5_IB_ATTR_FLOW_MATCHER_DESTROY_HANDLE",
        0x1000,
    )],
)
.needs_feature(Feature::FlowSteering);

/// Makes an action that rewrites packet headers.
pub const MODIFY_HEADER: Method = Method::new(
    "MLX5_IB_METHOD_FLOW_ACTION_CREATE_MODIFY_HEADER",
    FLOW_ACTION,
    0x1000,
    creates(FLOW_ACTION),
    &[
        Attr::new_handle("MLX5_IB_ATTR_CREATE_MODIFY_HEADER_HANDLE", 0x1000),
        Attr::in_buffer("MLX5_IB_ATTR_CREATE_MODIFY_HEADER_ACTIONS_PRM", 0x1001, 8),
        Attr::number("MLX5_IB_ATTR_CREATE_MODIFY_HEADER_FT_TYPE", 0x1002, 8),
    ],
);

/// Makes an action that adds or removes an encapsulation.
pub const PACKET_REFORMAT: Method = Method::new(
    "MLX5_IB_METHOD_FLOW_ACTION_CREATE_PACKET_REFORMAT",
    FLOW_ACTION,
    0x1001,
    creates(FLOW_ACTION),
    &[
        Attr::new_handle("MLX5_IB_ATTR_CREATE_PACKET_REFORMAT_HANDLE", 0x1000),
        Attr::number("MLX5_IB_ATTR_CREATE_PACKET_REFORMAT_TYPE", 0x1001, 8),
        Attr::number("MLX5_IB_ATTR_CREATE_PACKET_REFORMAT_FT_TYPE", 0x1002, 8),
        Attr::in_buffer("MLX5_IB_ATTR_CREATE_PACKET_REFORMAT_DATA_BUF", 0x1003, 1).optional(),
    ],
);

/// Makes a flow table through which user space's own tables can return to the kernel's. The kernel
/// asks for `CAP_NET_RAW`.
pub const ANCHOR_CREATE: Method = Method::new(
    "MLX5_IB_METHOD_STEERING_ANCHOR_CREATE",
    ANCHOR,
    0x1000,
    creates(ANCHOR).needs_capabilities(),
    &[
        Attr::new_handle("MLX5_IB_ATTR_STEERING_ANCHOR_CREATE_HANDLE", 0x1000),
        Attr::number("MLX5_IB_ATTR_STEERING_ANCHOR_FT_TYPE", 0x1001, 8),
        Attr::number("MLX5_IB_ATTR_STEERING_ANCHOR_PRIORITY", 0x1002, 2),
        // The kernel declares this attribute as an input, but writes through it.
        Attr::out_number("MLX5_IB_ATTR_STEERING_ANCHOR_FT_ID", 0x1003, 4),
    ],
);

pub const ANCHOR_DESTROY: Method = Method::destroy(
    "MLX5_IB_METHOD_STEERING_ANCHOR_DESTROY",
    ANCHOR,
    0x1001,
    &[Attr::subject(
        "MLX5_IB_ATTR_STEERING_ANCHOR_DESTROY_HANDLE",
        0x1000,
    )],
)
.needs_feature(Feature::FlowSteering);
