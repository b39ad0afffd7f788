//! The core's ioctl methods for flow counters and completion counters.
//!
//! Each entry gives the kernel's name, the object type, the method's id, the `Routing` (what it
//! needs, and what it counts against the sandbox's limits), and the attributes. An attribute gives
//! its name, its id and any size in bytes. A `subject` is a handle that the proxy reads, to find its
//! own record of the object. An `out_buffer`'s size is a minimum. The method that destroys flow
//! counters is in `mod.rs`.

use crate::schema::objects::*;
use crate::schema::{Attr, Method, Routing};

/// Makes a set of flow counters.
pub(crate) const COUNTERS_CREATE: Method = Method::new(
    "UVERBS_METHOD_COUNTERS_CREATE",
    COUNTERS,
    0,
    Routing::creates(COUNTERS),
    &[Attr::new_handle("UVERBS_ATTR_CREATE_COUNTERS_HANDLE", 0)],
);

/// Reads a set of flow counters.
pub(crate) const COUNTERS_READ: Method = Method::new(
    "UVERBS_METHOD_COUNTERS_READ",
    COUNTERS,
    2,
    Routing::DEFAULT,
    &[
        Attr::handle("UVERBS_ATTR_READ_COUNTERS_HANDLE", 0),
        Attr::out_buffer("UVERBS_ATTR_READ_COUNTERS_BUFF", 1, 0),
        Attr::flags("UVERBS_ATTR_READ_COUNTERS_FLAGS", 2).optional(),
    ],
);

/// Reports what the device's completion counters can do.
pub(crate) const QUERY_COMP_CNTR_CAPS: Method = Method::new(
    "UVERBS_METHOD_QUERY_COMP_CNTR_CAPS",
    DEVICE,
    8,
    Routing::DEFAULT,
    &[
        Attr::out_number("UVERBS_ATTR_QUERY_COMP_CNTR_CAPS_MAX_COUNTERS", 0, 4).optional(),
        Attr::out_number("UVERBS_ATTR_QUERY_COMP_CNTR_CAPS_MAX_VALUE", 1, 8).optional(),
        Attr::out_number(
            "UVERBS_ATTR_QUERY_COMP_CNTR_CAPS_SUPPORTED_QP_ATTACH_OPS",
            2,
            4,
        )
        .optional(),
    ],
);

/// Makes a completion counter.
pub(crate) const COMP_CNTR_CREATE: Method = Method::new(
    "UVERBS_METHOD_COMP_CNTR_CREATE",
    COMP_CNTR,
    0,
    Routing::creates(COMP_CNTR),
    &[Attr::new_handle("UVERBS_ATTR_CREATE_COMP_CNTR_HANDLE", 0)],
);

pub(crate) const COMP_CNTR_DESTROY: Method = Method::destroy(
    "UVERBS_METHOD_COMP_CNTR_DESTROY",
    COMP_CNTR,
    1,
    &[Attr::subject("UVERBS_ATTR_DESTROY_COMP_CNTR_HANDLE", 0)],
);

/// Changes the value of a completion counter.
pub(crate) const COMP_CNTR_MODIFY: Method = Method::new(
    "UVERBS_METHOD_COMP_CNTR_MODIFY",
    COMP_CNTR,
    2,
    Routing::DEFAULT,
    &[
        Attr::handle("UVERBS_ATTR_MODIFY_COMP_CNTR_HANDLE", 0),
        Attr::number("UVERBS_ATTR_MODIFY_COMP_CNTR_ENTRY", 1, 8),
        Attr::number("UVERBS_ATTR_MODIFY_COMP_CNTR_OP", 2, 8),
        Attr::number("UVERBS_ATTR_MODIFY_COMP_CNTR_VALUE", 3, 8),
    ],
);

pub(crate) const COMP_CNTR_READ: Method = Method::new(
    "UVERBS_METHOD_COMP_CNTR_READ",
    COMP_CNTR,
    3,
    Routing::DEFAULT,
    &[
        Attr::handle("UVERBS_ATTR_READ_COMP_CNTR_HANDLE", 0),
        Attr::number("UVERBS_ATTR_READ_COMP_CNTR_ENTRY", 1, 8),
        Attr::out_number("UVERBS_ATTR_READ_COMP_CNTR_RESP_VALUE", 2, 8),
    ],
);

/// Makes a counter count some of a QP's completions.
pub(crate) const QP_ATTACH_COMP_CNTR: Method = Method::new(
    "UVERBS_METHOD_QP_ATTACH_COMP_CNTR",
    QP,
    2,
    Routing::DEFAULT,
    &[
        Attr::handle("UVERBS_ATTR_QP_ATTACH_COMP_CNTR_HANDLE", 0),
        Attr::handle("UVERBS_ATTR_QP_ATTACH_COMP_CNTR_CNTR_HANDLE", 1),
        Attr::flags("UVERBS_ATTR_QP_ATTACH_COMP_CNTR_OP_MASK", 2),
    ],
);
