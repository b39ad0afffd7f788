//! mlx5's DEVX methods, which send firmware commands from user space, and the memory and event
//! channels that go with them.
//!
//! The command in each `*_CMD_IN` attribute is checked against the allow-list in `firmware.rs`.
//!
//! A method gives its name, object type, id, `Routing` (what it needs and what it counts as) and
//! attributes. An attribute gives its name, id and any size in bytes; `subject` is the handle of
//! the object acted on. The size of an `in_buffer` or `out_buffer` is a minimum. `Role::Bits` only
//! makes a trace show hexadecimal.

use crate::Errno;
use crate::policy::{Feature, Resource};
use crate::schema::{Attr, Method, ObjectType, Payload, Role, Routing, Rule, When, rules};

const DEVX: ObjectType = ObjectType::new("MLX5_IB_OBJECT_DEVX", 0x1000);
const OBJ: ObjectType = counted("MLX5_IB_OBJECT_DEVX_OBJ", 0x1001);
/// A UMEM: memory that is pinned for firmware objects to use.
pub const UMEM: ObjectType = counted("MLX5_IB_OBJECT_DEVX_UMEM", 0x1002);
const CMD_FD: ObjectType = ObjectType::new("MLX5_IB_OBJECT_DEVX_ASYNC_CMD_FD", 0x1004);
const EVENT_FD: ObjectType = ObjectType::new("MLX5_IB_OBJECT_DEVX_ASYNC_EVENT_FD", 0x1005);
const VAR: ObjectType = counted("MLX5_IB_OBJECT_VAR", 0x1006);
const PP: ObjectType = counted("MLX5_IB_OBJECT_PP", 0x1007);

/// An object type that counts against the policy's limit on `devx_objects`.
const fn counted(name: &'static str, id: u16) -> ObjectType {
    ObjectType::new(name, id).counted_as(Resource::DevxObjects)
}

/// The routing of a method that needs the `devx` feature and counts against no limit.
const GATED: Routing = Routing::DEFAULT.needs_feature(Feature::Devx);

const fn creates(object: ObjectType) -> Routing {
    Routing::creates(object).needs_feature(Feature::Devx)
}

/// The size of the header of a firmware command or of its answer, and so the least that either has.
const HEADER_LEN: usize = 16;

/// Sends a command that is about no object. The method itself needs no feature: four queries work
/// in any context, and libmlx5 learns the device's capabilities by them.
pub const OTHER: Method = Method::new(
    "MLX5_IB_METHOD_DEVX_OTHER",
    DEVX,
    0x1000,
    Routing::DEFAULT,
    &[
        Attr::in_buffer("MLX5_IB_ATTR_DEVX_OTHER_CMD_IN", 0x1000, HEADER_LEN),
        Attr::out_buffer("MLX5_IB_ATTR_DEVX_OTHER_CMD_OUT", 0x1001, HEADER_LEN),
    ],
);

/// Translates the context's index of a UAR (user access region, a page of doorbells) into the
/// device's.
pub const QUERY_UAR: Method = Method::new(
    "MLX5_IB_METHOD_DEVX_QUERY_UAR",
    DEVX,
    0x1001,
    GATED,
    &[
        Attr::number("MLX5_IB_ATTR_DEVX_QUERY_UAR_USER_IDX", 0x1000, 4),
        Attr::out_number("MLX5_IB_ATTR_DEVX_QUERY_UAR_DEV_IDX", 0x1001, 4),
    ],
);

/// Reports the event queue of a completion vector.
pub const QUERY_EQN: Method = Method::new(
    "MLX5_IB_METHOD_DEVX_QUERY_EQN",
    DEVX,
    0x1002,
    GATED,
    &[
        Attr::number("MLX5_IB_ATTR_DEVX_QUERY_EQN_USER_VEC", 0x1000, 4),
        Attr::out_number("MLX5_IB_ATTR_DEVX_QUERY_EQN_DEV_EQN", 0x1001, 4),
    ],
);

/// Sends some of the device's events to an event file, or to an eventfd.
pub const SUBSCRIBE_EVENT: Method = Method::new(
    "MLX5_IB_METHOD_DEVX_SUBSCRIBE_EVENT",
    DEVX,
    0x1003,
    GATED,
    &[
        Attr::descriptor("MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_FD_HANDLE", 0x1000),
        Attr::handle("MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_OBJ_HANDLE", 0x1001).optional(),
        Attr::in_buffer("MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_TYPE_NUM_LIST", 0x1002, 2),
        Attr::number("MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_FD_NUM", 0x1003, 4)
            .is(Role::Descriptor)
            .optional(),
        Attr::number("MLX5_IB_ATTR_DEVX_SUBSCRIBE_EVENT_COOKIE", 0x1004, 8)
            .is(Role::Bits)
            .optional(),
    ],
);

/// Sends a command that makes a firmware object.
pub const OBJ_CREATE: Method = Method::new(
    "MLX5_IB_METHOD_DEVX_OBJ_CREATE",
    OBJ,
    0x1000,
    creates(OBJ),
    &[
        Attr::new_handle("MLX5_IB_ATTR_DEVX_OBJ_CREATE_HANDLE", 0x1000),
        Attr::in_buffer("MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_IN", 0x1001, HEADER_LEN),
        Attr::out_buffer("MLX5_IB_ATTR_DEVX_OBJ_CREATE_CMD_OUT", 0x1002, HEADER_LEN),
    ],
);

pub const OBJ_DESTROY: Method = Method::destroy(
    "MLX5_IB_METHOD_DEVX_OBJ_DESTROY",
    OBJ,
    0x1001,
    &[Attr::subject(
        "MLX5_IB_ATTR_DEVX_OBJ_DESTROY_HANDLE",
        0x1000,
    )],
)
.needs_feature(Feature::Devx);

/// Sends a command that changes an object. The kernel checks that the command is about the object
/// whose handle comes with it.
pub const OBJ_MODIFY: Method = Method::new(
    "MLX5_IB_METHOD_DEVX_OBJ_MODIFY",
    OBJ,
    0x1002,
    GATED,
    &[
        Attr::handle("MLX5_IB_ATTR_DEVX_OBJ_MODIFY_HANDLE", 0x1000),
        Attr::in_buffer("MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_IN", 0x1001, HEADER_LEN),
        Attr::out_buffer("MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_OUT", 0x1002, HEADER_LEN),
    ],
);

/// Sends a command that queries an object.
pub const OBJ_QUERY: Method = Method::new(
    "MLX5_IB_METHOD_DEVX_OBJ_QUERY",
    OBJ,
    0x1003,
    GATED,
    &[
        Attr::handle("MLX5_IB_ATTR_DEVX_OBJ_QUERY_HANDLE", 0x1000),
        Attr::in_buffer("MLX5_IB_ATTR_DEVX_OBJ_QUERY_CMD_IN", 0x1001, HEADER_LEN),
        Attr::out_buffer("MLX5_IB_ATTR_DEVX_OBJ_QUERY_CMD_OUT", 0x1002, HEADER_LEN),
    ],
);

/// Sends a query whose answer is later read from a file made by [`CMD_FD_ALLOC`].
pub const OBJ_ASYNC_QUERY: Method = Method::new(
    "MLX5_IB_METHOD_DEVX_OBJ_ASYNC_QUERY",
    OBJ,
    0x1004,
    GATED,
    &[
        Attr::handle("MLX5_IB_ATTR_DEVX_OBJ_QUERY_ASYNC_HANDLE", 0x1000),
        Attr::in_buffer(
            "MLX5_IB_ATTR_DEVX_OBJ_QUERY_ASYNC_CMD_IN",
            0x1001,
            HEADER_LEN,
        ),
        Attr::descriptor("MLX5_IB_ATTR_DEVX_OBJ_QUERY_ASYNC_FD", 0x1002),
        Attr::number("MLX5_IB_ATTR_DEVX_OBJ_QUERY_ASYNC_WR_ID", 0x1003, 8).is(Role::Bits),
        Attr::number("MLX5_IB_ATTR_DEVX_OBJ_QUERY_ASYNC_OUT_LEN", 0x1004, 8),
    ],
);

/// Pins memory, a UMEM, for firmware objects to use. With a descriptor, the address is an offset
/// into that dma-buf.
pub const UMEM_REG: Method = Method::new(
    "MLX5_IB_METHOD_DEVX_UMEM_REG",
    UMEM,
    0x1000,
    creates(UMEM),
    &[
        Attr::new_handle("MLX5_IB_ATTR_DEVX_UMEM_REG_HANDLE", 0x1000),
        Attr::number("MLX5_IB_ATTR_DEVX_UMEM_REG_ADDR", 0x1001, 8).is(Role::RegionStart),
        Attr::number("MLX5_IB_ATTR_DEVX_UMEM_REG_LEN", 0x1002, 8).is(Role::RegionLength),
        Attr::flags("MLX5_IB_ATTR_DEVX_UMEM_REG_ACCESS", 0x1003)
            .is(Role::RegionAccess)
            .optional()
            .with_rules(UMEM_ACCESS),
        Attr::out_number("MLX5_IB_ATTR_DEVX_UMEM_REG_OUT_ID", 0x1004, 4),
        Attr::number("MLX5_IB_ATTR_DEVX_UMEM_REG_PGSZ_BITMAP", 0x1005, 8)
            .is(Role::Bits)
            .optional(),
        Attr::dma_buf("MLX5_IB_ATTR_DEVX_UMEM_REG_DMABUF_FD", 0x1006),
    ],
);

/// The rule on a UMEM's access flags. A UMEM is always pinned, so it may not claim on-demand
/// paging, which would escape the limit on pinned bytes.
const UMEM_ACCESS: &[Rule] = &[Rule::refuse(
    When::AnyBit(!rules::ACCESS_KNOWN | rules::ACCESS_ON_DEMAND),
    Errno::EINVAL,
)];

pub const UMEM_DEREG: Method = Method::destroy(
    "MLX5_IB_METHOD_DEVX_UMEM_DEREG",
    UMEM,
    0x1001,
    &[Attr::subject("MLX5_IB_ATTR_DEVX_UMEM_DEREG_HANDLE", 0x1000)],
)
.needs_feature(Feature::Devx);

/// Makes a file that delivers the answers to asynchronous queries.
pub const CMD_FD_ALLOC: Method = Method::new(
    "MLX5_IB_METHOD_DEVX_ASYNC_CMD_FD_ALLOC",
    CMD_FD,
    0x1000,
    GATED,
    &[Attr::new_descriptor(
        "MLX5_IB_ATTR_DEVX_ASYNC_CMD_FD_ALLOC_HANDLE",
        0x1000,
    )],
);

/// Makes a file that delivers subscribed events.
pub const EVENT_FD_ALLOC: Method = Method::new(
    "MLX5_IB_METHOD_DEVX_ASYNC_EVENT_FD_ALLOC",
    EVENT_FD,
    0x1000,
    GATED,
    &[
        Attr::new_descriptor("MLX5_IB_ATTR_DEVX_ASYNC_EVENT_FD_ALLOC_HANDLE", 0x1000),
        Attr::flags("MLX5_IB_ATTR_DEVX_ASYNC_EVENT_FD_ALLOC_FLAGS", 0x1001),
    ],
);

/// Allocates a VAR, a virtio doorbell page. The kernel asks for no DEVX context here, but only DEVX
/// objects can use such a page.
pub const VAR_ALLOC: Method = Method::new(
    "MLX5_IB_METHOD_VAR_OBJ_ALLOC",
    VAR,
    0x1000,
    creates(VAR),
    &[
        Attr::new_handle("MLX5_IB_ATTR_VAR_OBJ_ALLOC_HANDLE", 0x1000),
        Attr::out_number("MLX5_IB_ATTR_VAR_OBJ_ALLOC_MMAP_OFFSET", 0x1001, 8).is(Role::Bits),
        Attr::out_number("MLX5_IB_ATTR_VAR_OBJ_ALLOC_MMAP_LENGTH", 0x1002, 4),
        Attr::out_number("MLX5_IB_ATTR_VAR_OBJ_ALLOC_PAGE_ID", 0x1003, 4),
        // The only flag is for emulating PCI devices, and is refused.
        Attr::flags("MLX5_IB_ATTR_VAR_OBJ_ALLOC_FLAGS", 0x1004)
            .optional()
            .with_rules(&[Rule::only_bits(0)]),
    ],
);

pub const VAR_DESTROY: Method = Method::destroy(
    "MLX5_IB_METHOD_VAR_OBJ_DESTROY",
    VAR,
    0x1001,
    &[Attr::subject("MLX5_IB_ATTR_VAR_OBJ_DESTROY_HANDLE", 0x1000)],
)
.needs_feature(Feature::Devx);

/// Allocates an entry in the packet pacing table.
pub const PP_ALLOC: Method = Method::new(
    "MLX5_IB_METHOD_PP_OBJ_ALLOC",
    PP,
    0x1000,
    creates(PP),
    &[
        Attr::new_handle("MLX5_IB_ATTR_PP_OBJ_ALLOC_HANDLE", 0x1000),
        Attr::input(
            "MLX5_IB_ATTR_PP_OBJ_ALLOC_CTX",
            0x1001,
            Payload::bytes(1, 48),
        ),
        Attr::flags("MLX5_IB_ATTR_PP_OBJ_ALLOC_FLAGS", 0x1002),
        Attr::out_number("MLX5_IB_ATTR_PP_OBJ_ALLOC_INDEX", 0x1003, 2),
    ],
);

pub const PP_DESTROY: Method = Method::destroy(
    "MLX5_IB_METHOD_PP_OBJ_DESTROY",
    PP,
    0x1001,
    &[Attr::subject("MLX5_IB_ATTR_PP_OBJ_DESTROY_HANDLE", 0x1000)],
)
.needs_feature(Feature::Devx);
