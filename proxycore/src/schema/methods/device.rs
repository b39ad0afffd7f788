//! The core's ioctl methods that make a context and query a device.
//!
//! Each entry gives the kernel's name, the object type, the method's id, the `Routing` (what it
//! needs, and what it counts against the sandbox's limits), and the attributes. An attribute gives
//! its name, its id and any size in bytes. An `out_buffer`'s size is a minimum. A field is its C
//! name, offset and size. `UHW_IN` and `UHW_OUT` hold the driver's own request and response.

use crate::schema::objects::*;
use crate::schema::{
    Attr, CORE_IN, CORE_OUT, Field, Method, Payload, Routing, UHW_IN, UHW_OUT, Verb, WRITE_CMD,
};

/// Carries a legacy command. The routing that applies is that command's.
pub const INVOKE_WRITE: Method = Method::new(
    "UVERBS_METHOD_INVOKE_WRITE",
    DEVICE,
    0,
    Routing::DEFAULT,
    &[WRITE_CMD, CORE_IN, CORE_OUT, UHW_IN, UHW_OUT],
);

/// Lists the handles of the file's objects of one type.
pub const INFO_HANDLES: Method = Method::new(
    "UVERBS_METHOD_INFO_HANDLES",
    DEVICE,
    1,
    Routing::DEFAULT,
    &[
        Attr::number("UVERBS_ATTR_INFO_OBJECT_ID", 0, 8),
        Attr::out_number("UVERBS_ATTR_INFO_TOTAL_HANDLES", 1, 4).optional(),
        Attr::out_buffer("UVERBS_ATTR_INFO_HANDLES_LIST", 2, 4).optional(),
    ],
);

/// Reports the state and the attributes of a port.
pub(crate) const QUERY_PORT: Method = Method::new(
    "UVERBS_METHOD_QUERY_PORT",
    DEVICE,
    2,
    Routing::DEFAULT,
    &[
        Attr::number("UVERBS_ATTR_QUERY_PORT_PORT_NUM", 0, 8),
        Attr::output(
            "UVERBS_ATTR_QUERY_PORT_RESP",
            1,
            Payload::of("ib_uverbs_query_port_resp_ex", 48).with(&[
                Field::new("legacy_resp.gid_tbl_len", 16, 4),
                Field::new("legacy_resp.state", 26, 1),
                Field::new("legacy_resp.link_layer", 37, 1),
            ]),
        ),
    ],
);

/// Makes the file's context. The attribute `FD_ARR` is left out: its descriptors stand for rights
/// over the whole device, which no sandbox is given.
pub(crate) const GET_CONTEXT: Method = Method::new(
    "UVERBS_METHOD_GET_CONTEXT",
    DEVICE,
    3,
    Routing::GET_CONTEXT,
    &[
        Attr::out_number("UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS", 0, 4).optional(),
        Attr::out_number("UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT", 1, 8).optional(),
        UHW_IN,
        UHW_OUT,
    ],
);

/// Reports on the file's existing context, for a process that has imported it.
pub(crate) const QUERY_CONTEXT: Method = Method::new(
    "UVERBS_METHOD_QUERY_CONTEXT",
    DEVICE,
    4,
    Routing::DEFAULT,
    &[
        Attr::out_number("UVERBS_ATTR_QUERY_CONTEXT_NUM_COMP_VECTORS", 0, 4).optional(),
        Attr::out_number("UVERBS_ATTR_QUERY_CONTEXT_CORE_SUPPORT", 1, 8).optional(),
    ],
);

/// Lists the GIDs of all the device's ports.
pub const QUERY_GID_TABLE: Method = Method::new(
    "UVERBS_METHOD_QUERY_GID_TABLE",
    DEVICE,
    5,
    Routing::DEFAULT.verb(Verb::QueryGidTable),
    &[
        Attr::number("UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE", 0, 8),
        Attr::flags("UVERBS_ATTR_QUERY_GID_TABLE_FLAGS", 1).optional(),
        Attr::out_buffer("UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES", 2, 0),
        Attr::out_number("UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES", 3, 8),
    ],
);

/// Reads one slot of a port's GID table.
pub const QUERY_GID_ENTRY: Method = Method::new(
    "UVERBS_METHOD_QUERY_GID_ENTRY",
    DEVICE,
    6,
    Routing::DEFAULT.verb(Verb::QueryGidEntry),
    &[
        Attr::number("UVERBS_ATTR_QUERY_GID_ENTRY_PORT", 0, 8),
        Attr::number("UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX", 1, 8),
        Attr::flags("UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS", 2),
        Attr::output(
            "UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY",
            3,
            Payload::of("ib_uverbs_gid_entry", 32).with(&[
                Field::new("gid_type", 24, 4),
                Field::new("netdev_ifindex", 28, 4),
            ]),
        ),
    ],
);

/// Reports the speed of a port.
pub(crate) const QUERY_PORT_SPEED: Method = Method::new(
    "UVERBS_METHOD_QUERY_PORT_SPEED",
    DEVICE,
    7,
    Routing::DEFAULT,
    &[
        Attr::number("UVERBS_ATTR_QUERY_PORT_SPEED_PORT_NUM", 0, 8),
        Attr::out_number("UVERBS_ATTR_QUERY_PORT_SPEED_RESP", 1, 8),
    ],
);

/// Makes a file that delivers the context's asynchronous events.
pub(crate) const ASYNC_EVENT_ALLOC: Method = Method::new(
    "UVERBS_METHOD_ASYNC_EVENT_ALLOC",
    ASYNC_EVENT,
    0,
    Routing::DEFAULT,
    &[Attr::new_descriptor(
        "UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE",
        0,
    )],
);
