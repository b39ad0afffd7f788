//! The constants and structs of libibverbs' `infiniband/verbs.h` that the self-test uses. Their layout has not
//! changed since libibverbs 1.1.
//!
//! Fields keep their C names. One that starts with `_` only fills the space of C fields that are not used.

use std::ffi::{c_int, c_void};

/// A pointer to any libibverbs object.
pub type Pointer = *mut c_void;

/// `IBV_ACCESS_LOCAL_WRITE`: the device may write the region.
pub const ACCESS_LOCAL_WRITE: u32 = 1;
/// `IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ`: a peer may write and read it.
pub const ACCESS_REMOTE_WRITE_AND_READ: u32 = 2 | 4;
/// Local and remote reads and writes.
pub const ACCESS_READ_WRITE: u32 = ACCESS_LOCAL_WRITE | ACCESS_REMOTE_WRITE_AND_READ;
/// `IBV_ACCESS_ON_DEMAND`: pages are faulted in rather than pinned.
pub const ACCESS_ON_DEMAND: u32 = 1 << 6;
/// `IBV_ACCESS_RELAXED_ORDERING`: PCIe may reorder the device's accesses.
pub const ACCESS_RELAXED_ORDERING: u32 = 1 << 20;

/// `IBV_QPT_RC`: a reliable connection.
pub const QPT_RC: u32 = 2;
/// `IBV_QPT_UD`: unreliable datagrams.
pub const QPT_UD: u32 = 4;

/// `IBV_WR_RDMA_WRITE`: the opcode that writes the peer's memory.
pub const WR_RDMA_WRITE: u32 = 0;
/// `IBV_WR_SEND`: the opcode that fills the peer's next receive buffer.
pub const WR_SEND: u32 = 2;
/// `IBV_WR_RDMA_READ`: the opcode that reads the peer's memory.
pub const WR_RDMA_READ: u32 = 4;

/// `IBV_WC_REM_ACCESS_ERR`: the completion status when the peer refuses access to its memory.
pub const WC_REMOTE_ACCESS_ERROR: u32 = 10;

/// `IBV_PORT_ACTIVE`: the state of a port that carries data.
pub const PORT_ACTIVE: u32 = 4;
/// `IBV_LINK_LAYER_ETHERNET`: the link layer of RoCE and iWARP.
pub const LINK_LAYER_ETHERNET: u8 = 2;

/// `enum ibv_qp_attr_mask`: the bits that select which fields of a [`QpAttr`] to apply.
pub mod qp_mask {
    /// Selects `qp_state`.
    pub const STATE: i32 = 1;
    /// Selects `qp_access_flags`.
    pub const ACCESS_FLAGS: i32 = 1 << 3;
    /// Selects the P_Key index.
    pub const PKEY_INDEX: i32 = 1 << 4;
    /// Selects `port_num`.
    pub const PORT: i32 = 1 << 5;
    /// Selects `qkey`.
    pub const QKEY: i32 = 1 << 6;
    /// Selects `ah_attr`, the address vector.
    pub const AV: i32 = 1 << 7;
    /// Selects `path_mtu`.
    pub const PATH_MTU: i32 = 1 << 8;
    /// Selects `timeout`.
    pub const TIMEOUT: i32 = 1 << 9;
    /// Selects `retry_cnt`.
    pub const RETRY_CNT: i32 = 1 << 10;
    /// Selects `rnr_retry`.
    pub const RNR_RETRY: i32 = 1 << 11;
    /// Selects the receive queue's first packet sequence number.
    pub const RQ_PSN: i32 = 1 << 12;
    /// Selects `max_rd_atomic`.
    pub const MAX_QP_RD_ATOMIC: i32 = 1 << 13;
    /// Selects `min_rnr_timer`.
    pub const MIN_RNR_TIMER: i32 = 1 << 15;
    /// Selects the send queue's first packet sequence number.
    pub const SQ_PSN: i32 = 1 << 16;
    /// Selects `max_dest_rd_atomic`.
    pub const MAX_DEST_RD_ATOMIC: i32 = 1 << 17;
    /// Selects `dest_qp_num`.
    pub const DEST_QPN: i32 = 1 << 20;
}

/// The start of `ibv_context`, with the driver's table of functions. The data path's functions are inline in C
/// rather than exported, and call through this table.
#[repr(C)]
pub struct ContextPrefix {
    _device: Pointer,
    _earlier_ops: [Pointer; 11],
    /// Implements `ibv_poll_cq`.
    pub poll_cq: unsafe extern "C" fn(Pointer, c_int, *mut Completion) -> c_int,
    /// Implements `ibv_req_notify_cq`.
    pub req_notify_cq: unsafe extern "C" fn(Pointer, c_int) -> c_int,
    _middle_ops: [Pointer; 12],
    /// Implements `ibv_post_send`.
    pub post_send: unsafe extern "C" fn(Pointer, *const SendRequest, *mut Pointer) -> c_int,
    /// Implements `ibv_post_recv`.
    pub post_recv: unsafe extern "C" fn(Pointer, *const ReceiveRequest, *mut Pointer) -> c_int,
}

/// The start of `ibv_mr`, a memory region.
#[repr(C)]
pub struct MrPrefix {
    _before: [u32; 9],
    /// The key for local work requests.
    pub lkey: u32,
    /// The key for a peer's RDMA reads and writes.
    pub rkey: u32,
}

/// The start of `ibv_qp`, a queue pair.
#[repr(C)]
pub struct QpPrefix {
    _before: [u32; 13],
    /// The number by which a peer addresses it.
    pub qp_num: u32,
}

/// The start of `ibv_comp_channel`.
#[repr(C)]
pub struct CompChannelPrefix {
    _context: Pointer,
    /// The descriptor that is readable while an event is pending.
    pub fd: c_int,
}

/// `ibv_device_attr`, the result of `ibv_query_device`.
#[derive(Default)]
#[repr(C)]
pub struct DeviceAttr {
    /// The firmware's version, as a C string of up to 64 bytes. It is in halves so that `Default` can be
    /// derived.
    pub fw_ver: [[u8; 32]; 2],
    _sizes: [u64; 4],
    /// The vendor's IEEE id.
    pub vendor_id: u32,
    /// The vendor's id for the chip.
    pub vendor_part_id: u32,
    _limits: [u32; 30],
    _pkeys_and_delay: [u8; 3],
    /// The number of ports.
    pub phys_port_cnt: u8,
}

/// `ibv_port_attr`, the result of `ibv_query_port`, with room for later versions' fields.
#[derive(Default)]
#[repr(C)]
pub struct PortAttr {
    /// The logical state, such as [`PORT_ACTIVE`].
    pub state: u32,
    _max_mtu: u32,
    /// The MTU, as an `enum ibv_mtu`: `128 << active_mtu` bytes.
    pub active_mtu: u32,
    /// The number of slots in the GID table.
    pub gid_tbl_len: u32,
    _counters: [u16; 9],
    /// The port's InfiniBand local id.
    pub lid: u16,
    _link: [u8; 10],
    /// The link layer, such as [`LINK_LAYER_ETHERNET`].
    pub link_layer: u8,
    _later: [u8; 17],
}

/// `ibv_ah_attr`, a destination, with its `ibv_global_route` inlined.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct AddressAttr {
    /// The destination's GID.
    pub dgid: [u8; 16],
    /// The routing header's flow label.
    pub flow_label: u32,
    /// The source GID's index in the port's table.
    pub sgid_index: u8,
    /// The routing header's hop limit.
    pub hop_limit: u8,
    /// The routing header's traffic class, and a byte of padding.
    pub traffic_class: u16,
    /// The destination's InfiniBand local id.
    pub dlid: u16,
    /// `sl`, `src_path_bits` and `static_rate`.
    pub service: [u8; 3],
    /// 1 if packets have a routing header, which RoCE requires.
    pub is_global: u8,
    /// The local port.
    pub port_num: u8,
}

/// `ibv_qp_init_attr`, the argument of `ibv_create_qp`.
#[repr(C)]
pub struct QpInitAttr {
    /// A pointer for the program's own use.
    pub qp_context: usize,
    /// The completion queue for sends.
    pub send_cq: Pointer,
    /// The completion queue for receives.
    pub recv_cq: Pointer,
    /// The shared receive queue, or 0.
    pub srq: usize,
    /// `ibv_qp_cap`: the most send requests, receive requests, buffers ([`Sge`]) per send, buffers per receive,
    /// and inline bytes.
    pub cap: [u32; 5],
    /// The transport, such as [`QPT_RC`].
    pub qp_type: u32,
    /// 1 if every send produces a completion.
    pub sq_sig_all: c_int,
}

/// `ibv_qp_attr`, the argument of `ibv_modify_qp`.
#[derive(Default)]
#[repr(C)]
pub struct QpAttr {
    /// The new state: 1 is INIT, 2 is RTR (ready to receive) and 3 is RTS (ready to send).
    pub qp_state: u32,
    /// The state that the queue pair is assumed to be in.
    pub cur_qp_state: u32,
    /// The connection's MTU, as an `enum ibv_mtu`.
    pub path_mtu: u32,
    /// The state of path migration.
    pub path_mig_state: u32,
    /// The key that datagrams must carry.
    pub qkey: u32,
    /// `rq_psn` and `sq_psn`, the first packet sequence numbers.
    pub psns: [u32; 2],
    /// The peer's QP number.
    pub dest_qp_num: u32,
    /// What the peer may do, as `ACCESS_*` flags.
    pub qp_access_flags: u32,
    /// The queues' sizes, as in [`QpInitAttr::cap`].
    pub cap: [u32; 5],
    /// The peer's address.
    pub ah_attr: AddressAttr,
    /// The peer's address on the alternate path.
    pub alt_ah_attr: AddressAttr,
    /// `pkey_index`, `alt_pkey_index`, `en_sqd_async_notify` and `sq_draining`.
    pub pkeys_and_draining: [u8; 6],
    /// The most reads and atomics that this end may have outstanding.
    pub max_rd_atomic: u8,
    /// The most reads and atomics that the peer may have outstanding.
    pub max_dest_rd_atomic: u8,
    /// The encoded delay that the peer must wait after a "receiver not ready".
    pub min_rnr_timer: u8,
    /// The local port.
    pub port_num: u8,
    /// The timeout for an acknowledgement: 4.096 µs times 2 to this power.
    pub timeout: u8,
    /// The number of retries after a timeout.
    pub retry_cnt: u8,
    /// The number of retries after a "receiver not ready"; 7 is unlimited.
    pub rnr_retry: u8,
    /// The remaining fields, which stay zero.
    pub later: [u8; 11],
}

/// `ibv_srq_init_attr`, the argument of `ibv_create_srq`.
#[repr(C)]
pub struct SrqInitAttr {
    /// A pointer for the program's own use.
    pub srq_context: usize,
    /// The most receive requests.
    pub max_wr: u32,
    /// The most SGEs in a request.
    pub max_sge: u32,
    /// The fill level that raises an event; ignored at creation.
    pub srq_limit: u32,
}

/// `ibv_sge`, a scatter-gather entry: one local buffer of a work request.
#[repr(C)]
pub struct Sge {
    /// The buffer's address.
    pub addr: u64,
    /// The buffer's size in bytes.
    pub length: u32,
    /// The local key of the region that holds the buffer.
    pub lkey: u32,
}

/// `ibv_send_wr`, a work request for the send queue.
#[derive(Default)]
#[repr(C)]
pub struct SendRequest {
    /// A number that the completion repeats.
    pub wr_id: u64,
    /// The address of the next request, or 0.
    pub next: usize,
    /// The address of an array of [`Sge`].
    pub sg_list: usize,
    /// The length of that array.
    pub num_sge: c_int,
    /// The operation, such as [`WR_SEND`].
    pub opcode: u32,
    /// The `IBV_SEND_*` flags.
    pub send_flags: u32,
    /// The immediate data, for the opcodes that have it.
    pub imm_data: u32,
    /// The remote address for RDMA, or the `ibv_ah` pointer for a datagram.
    pub remote_addr_or_ah: u64,
    /// The remote key for RDMA, or the receiver's QP number for a datagram.
    pub rkey_or_remote_qpn: u32,
    /// The receiver's Q_Key, for a datagram.
    pub remote_qkey: u32,
    /// The remaining fields, which stay zero.
    pub later: [u64; 9],
}

/// `ibv_recv_wr`, a work request for the receive queue.
#[derive(Default)]
#[repr(C)]
pub struct ReceiveRequest {
    /// A number that the completion repeats.
    pub wr_id: u64,
    /// The address of the next request, or 0.
    pub next: usize,
    /// The address of an array of [`Sge`].
    pub sg_list: usize,
    /// The length of that array.
    pub num_sge: c_int,
}

/// `ibv_wc`, a work completion.
#[derive(Default)]
#[repr(C)]
pub struct Completion {
    _wr_id: u64,
    /// The `ibv_wc_status`, which is 0 for success.
    pub status: u32,
    _rest: [u32; 9],
}

// The sizes of the C structs on a 64-bit target.
const _: () = {
    assert!(size_of::<DeviceAttr>() == 232 && size_of::<AddressAttr>() == 32);
    assert!(size_of::<QpAttr>() == 144 && size_of::<SendRequest>() == 128);
    assert!(size_of::<Completion>() == 48);
};
