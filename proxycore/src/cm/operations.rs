//! The allow-list of rdma_cm commands, with their layouts from `rdma_user_cm.h`.
//!
//! Offsets and sizes are in bytes, and leave out the 8-byte header. An entry is
//! `operation(name, number, kind, size)`, and then the offsets of its `id` and `uid`,
//! `responds(pointer's offset, least length, greatest length)`, and fields as
//! `(name, offset, size)`. An id is rdma_cm's counterpart of a socket.

use std::ops::Range;

use crate::schema::Field;

/// How the proxy handles a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CmKind {
    /// Makes an id.
    Create,
    /// Destroys an id.
    Destroy,
    /// Binds an id to an address, which may pick a device at once.
    Bind,
    /// Resolves a destination. That picks a device at once if a source is named, and otherwise by
    /// the time of the resulting event.
    Resolve,
    /// Listens for connections, which an id with no device can do too.
    Listen,
    /// Reports on the id and its device, if it has one.
    Query,
    /// Acts on the id's device.
    Use,
    /// Acts on the id's device, and ends in an event.
    UseWithEvent,
    /// Accepts a connection request, and may give its id a uid.
    Accept,
    /// Sets an option of the id, or its InfiniBand path.
    SetOption,
    /// Joins a multicast group.
    Join,
    /// Leaves a multicast group.
    Leave,
    /// Moves an id to this file from another.
    Migrate,
    /// Reads the next event.
    GetEvent,
}

/// One allowed command, and the layout of its struct.
#[derive(Debug)]
pub struct CmOperation {
    /// The command's name, less `RDMA_USER_CM_CMD_`.
    pub name: &'static str,
    /// The `cmd` of its header.
    pub number: u32,
    /// How the proxy handles it.
    pub kind: CmKind,
    /// The size of its struct.
    pub(super) size: usize,
    /// The size of an older, shorter form that the kernel also accepts. Of a command with no such
    /// form, the kernel reads the whole struct, whatever length the header states.
    pub(super) older_size: Option<usize>,
    /// The id that it acts on.
    pub(super) id: Option<Field>,
    /// The caller's own value for what the command makes, which comes back in events.
    pub(super) uid: Option<Field>,
    pub(super) response: Option<ResponseLayout>,
    /// The bytes that must be zero.
    pub(super) reserved: Range<usize>,
    /// The name and the offset of each socket address.
    pub(super) addresses: &'static [(&'static str, usize)],
    /// Further fields, which a trace shows.
    pub(super) fields: &'static [Field],
}

/// Where a command's response goes, and how long it is.
#[derive(Clone, Copy, Debug)]
pub(super) struct ResponseLayout {
    /// The offset of the pointer to the response.
    pub pointer: usize,
    /// The kernel writes at least this many bytes, and then as many as there is room for, up to
    /// `max`.
    pub min: usize,
    pub max: usize,
}

/// Starts an entry of the table. The builder methods of [`CmOperation`] fill in the rest.
const fn operation(name: &'static str, number: u32, kind: CmKind, size: usize) -> CmOperation {
    CmOperation {
        name,
        number,
        kind,
        size,
        older_size: None,
        id: None,
        uid: None,
        response: None,
        reserved: 0..0,
        addresses: &[],
        fields: &[],
    }
}

impl CmOperation {
    /// The command's full name in `rdma_user_cm.h`.
    pub fn kernel_name(&self) -> String {
        format!("RDMA_USER_CM_CMD_{}", self.name)
    }

    const fn or_older(mut self, size: usize) -> CmOperation {
        self.older_size = Some(size);
        self
    }

    const fn id(mut self, offset: usize) -> CmOperation {
        self.id = Some(Field::new("id", offset, 4));
        self
    }

    const fn uid(mut self, offset: usize) -> CmOperation {
        self.uid = Some(Field::new("uid", offset, 8));
        self
    }

    const fn responds(mut self, pointer: usize, min: usize, max: usize) -> CmOperation {
        self.response = Some(ResponseLayout { pointer, min, max });
        self
    }

    const fn reserved(mut self, bytes: Range<usize>) -> CmOperation {
        self.reserved = bytes;
        self
    }

    const fn addresses(mut self, addresses: &'static [(&'static str, usize)]) -> CmOperation {
        self.addresses = addresses;
        self
    }

    const fn with(mut self, fields: &'static [Field]) -> CmOperation {
        self.fields = fields;
        self
    }
}

/// The name of a source address in [`CmOperation::addresses`].
pub(super) const SOURCE: &str = "src";
/// The size of `struct rdma_ucm_event_resp`.
pub(super) const EVENT_LEN: usize = 336;
/// `conn_param.valid` in `ACCEPT`. The kernel takes the new uid only if it is set.
pub(super) const ACCEPT_VALID: Field = Field::new("valid", 279, 1);
pub(super) const PORT_SPACE: Field = Field::new("ps", 16, 2);
pub(super) const QP_TYPE: Field = Field::new("qp_type", 18, 1);
pub(super) const MIGRATE_FD: Field = Field::new("fd", 12, 4);
pub(super) const QUERY_OPTION: Field = Field::new("option", 12, 4);
pub(super) const OPTION_VALUE: Field = Field::new("optval", 0, 8);
pub(super) const OPTION_LEVEL: Field = Field::new("level", 12, 4);
pub(super) const OPTION_NAME: Field = Field::new("optname", 16, 4);
pub(super) const OPTION_LEN: Field = Field::new("optlen", 20, 4);

pub(super) const DESTROY_ID: CmOperation = operation("DESTROY_ID", 1, CmKind::Destroy, 16)
    .responds(0, 4, 4)
    .id(8)
    .reserved(12..16);
pub(super) const QUERY_ROUTE: CmOperation = operation("QUERY_ROUTE", 5, CmKind::Query, 16)
    .responds(0, 200, 208)
    .id(8);
pub(super) const GET_EVENT: CmOperation =
    operation("GET_EVENT", 12, CmKind::GetEvent, 8).responds(0, 324, EVENT_LEN);
pub(super) const LEAVE_MCAST: CmOperation = operation("LEAVE_MCAST", 17, CmKind::Leave, 16)
    .responds(0, 4, 4)
    .id(8)
    .reserved(12..16);

pub(super) const MIGRATE_ID: CmOperation = operation("MIGRATE_ID", 18, CmKind::Migrate, 16)
    .responds(0, 4, 4)
    .id(8)
    .with(&[MIGRATE_FD]);

/// Every allowed command. `GET_OPTION` is left out, because no kernel implements it.
pub const OPERATIONS: &[CmOperation] = &[
    operation("CREATE_ID", 0, CmKind::Create, 24)
        .uid(0)
        .responds(8, 4, 4)
        .reserved(19..24)
        .with(&[PORT_SPACE, QP_TYPE]),
    DESTROY_ID,
    // `BIND_IP` starts with a response pointer that the kernel does not use.
    operation("BIND_IP", 2, CmKind::Bind, 40)
        .reserved(0..8)
        .addresses(&[(SOURCE, 8)])
        .id(36),
    operation("RESOLVE_IP", 3, CmKind::Resolve, 64)
        .addresses(&[(SOURCE, 0), ("dst", 28)])
        .id(56)
        .with(&[Field::new("timeout_ms", 60, 4)]),
    operation("RESOLVE_ROUTE", 4, CmKind::UseWithEvent, 8)
        .id(0)
        .with(&[Field::new("timeout_ms", 4, 4)]),
    QUERY_ROUTE,
    operation("CONNECT", 6, CmKind::UseWithEvent, 288)
        .or_older(280)
        .id(272)
        .reserved(276..280)
        .with(&[
            Field::new("qp_num", 0, 4),
            Field::new("private_data_len", 264, 1),
        ]),
    operation("LISTEN", 7, CmKind::Listen, 8)
        .id(0)
        .with(&[Field::new("backlog", 4, 4)]),
    operation("ACCEPT", 8, CmKind::Accept, 296)
        .or_older(288)
        .uid(0)
        .id(280)
        .reserved(284..288)
        .with(&[
            Field::new("qp_num", 8, 4),
            Field::new("private_data_len", 272, 1),
        ]),
    operation("REJECT", 9, CmKind::Use, 264)
        .id(0)
        .reserved(6..8)
        .with(&[Field::new("reason", 5, 1)]),
    operation("DISCONNECT", 10, CmKind::Use, 4).id(0),
    operation("INIT_QP_ATTR", 11, CmKind::Use, 16)
        .responds(0, 144, 144)
        .id(8)
        .with(&[Field::new("qp_state", 12, 4)]),
    GET_EVENT,
    operation("SET_OPTION", 14, CmKind::SetOption, 24)
        .id(8)
        .with(&[OPTION_LEVEL, OPTION_NAME, OPTION_LEN]),
    operation("NOTIFY", 15, CmKind::Use, 8)
        .id(0)
        .with(&[Field::new("event", 4, 4)]),
    operation("JOIN_IP_MCAST", 16, CmKind::Join, 48)
        .responds(0, 4, 4)
        .uid(8)
        .addresses(&[("group", 16)])
        .id(44),
    LEAVE_MCAST,
    MIGRATE_ID,
    operation("QUERY", 19, CmKind::Query, 16)
        .responds(0, 272, 280)
        .id(8)
        .with(&[QUERY_OPTION]),
    operation("BIND", 20, CmKind::Bind, 136)
        .id(0)
        .reserved(6..8)
        .addresses(&[(SOURCE, 8)]),
    operation("RESOLVE_ADDR", 21, CmKind::Resolve, 272)
        .id(0)
        .reserved(12..16)
        .addresses(&[(SOURCE, 16), ("dst", 144)])
        .with(&[Field::new("timeout_ms", 4, 4)]),
    operation("JOIN_MCAST", 22, CmKind::Join, 152)
        .responds(0, 4, 4)
        .uid(8)
        .id(16)
        .addresses(&[("group", 24)])
        .with(&[Field::new("join_flags", 22, 2)]),
];
