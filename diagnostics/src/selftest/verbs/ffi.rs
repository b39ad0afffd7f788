//! The parts of `infiniband/verbs.h` that the self-test uses. They have not changed since libibverbs 1.1.

use std::ffi::{c_int, c_void};

pub type Pointer = *mut c_void;

pub const ACCESS_LOCAL_WRITE: u32 = 1;
pub const ACCESS_REMOTE_WRITE_AND_READ: u32 = 2 | 4;
pub const ACCESS_ON_DEMAND: u32 = 1 << 6;
pub const ACCESS_RELAXED_ORDERING: u32 = 1 << 20;

pub const QPT_RC: u32 = 2;
pub const QPT_UD: u32 = 4;

pub const WR_RDMA_WRITE: u32 = 0;
pub const WR_SEND: u32 = 2;
pub const WR_RDMA_READ: u32 = 4;

/// `IBV_WC_REM_ACCESS_ERR`
pub const WC_REMOTE_ACCESS_ERROR: u32 = 10;

pub const PORT_ACTIVE: u32 = 4;
pub const LINK_LAYER_ETHERNET: u8 = 2;

/// `enum ibv_qp_attr_mask`
pub mod changes {
    pub const STATE: i32 = 1;
    pub const ACCESS_FLAGS: i32 = 1 << 3;
    pub const PKEY_INDEX: i32 = 1 << 4;
    pub const PORT: i32 = 1 << 5;
    pub const QKEY: i32 = 1 << 6;
    pub const AV: i32 = 1 << 7;
    pub const PATH_MTU: i32 = 1 << 8;
    pub const TIMEOUT: i32 = 1 << 9;
    pub const RETRY_CNT: i32 = 1 << 10;
    pub const RNR_RETRY: i32 = 1 << 11;
    pub const RQ_PSN: i32 = 1 << 12;
    pub const MAX_QP_RD_ATOMIC: i32 = 1 << 13;
    pub const MIN_RNR_TIMER: i32 = 1 << 15;
    pub const SQ_PSN: i32 = 1 << 16;
    pub const MAX_DEST_RD_ATOMIC: i32 = 1 << 17;
    pub const DEST_QPN: i32 = 1 << 20;
}

/// The start of `ibv_context`. The data path's functions are inline in C, and go through this table.
#[repr(C)]
pub struct Context {
    _device: Pointer,
    _control_of_memory: [Pointer; 11],
    pub poll_cq: unsafe extern "C" fn(Pointer, c_int, *mut Completion) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(Pointer, c_int) -> c_int,
    _control_of_queues: [Pointer; 12],
    pub post_send: unsafe extern "C" fn(Pointer, *const SendRequest, *mut Pointer) -> c_int,
    pub post_recv: unsafe extern "C" fn(Pointer, *const ReceiveRequest, *mut Pointer) -> c_int,
}

/// The starts of `ibv_mr`, `ibv_qp` and `ibv_comp_channel`.
#[repr(C)]
pub struct Mr {
    _before: [u32; 9],
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
pub struct Qp {
    _before: [u32; 13],
    pub qp_num: u32,
}

#[repr(C)]
pub struct Channel {
    _context: Pointer,
    pub fd: c_int,
}

#[derive(Default)]
#[repr(C)]
pub struct DeviceAttr {
    pub fw_ver: [[u8; 32]; 2],
    _sizes: [u64; 4],
    pub vendor_id: u32,
    pub vendor_part_id: u32,
    _limits: [u32; 30],
    _pkeys_and_delay: [u8; 3],
    pub phys_port_cnt: u8,
}

#[derive(Default)]
#[repr(C)]
pub struct PortAttr {
    pub state: u32,
    _max_mtu: u32,
    pub active_mtu: u32,
    pub gid_tbl_len: u32,
    _counters: [u16; 9],
    pub lid: u16,
    _link: [u8; 10],
    pub link_layer: u8,
    _later: [u8; 17],
}

#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct AddressAttr {
    pub dgid: [u8; 16],
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u16,
    pub dlid: u16,
    pub service: [u8; 3],
    pub is_global: u8,
    pub port_num: u8,
}

#[repr(C)]
pub struct QpInitAttr {
    pub qp_context: usize,
    pub send_cq: Pointer,
    pub recv_cq: Pointer,
    pub srq: usize,
    /// Requests and scatter entries, for sending and receiving, and inline bytes.
    pub cap: [u32; 5],
    pub qp_type: u32,
    pub sq_sig_all: c_int,
}

#[derive(Default)]
#[repr(C)]
pub struct QpAttr {
    pub qp_state: u32,
    pub cur_qp_state: u32,
    pub path_mtu: u32,
    pub path_mig_state: u32,
    pub qkey: u32,
    pub psns: [u32; 2],
    pub dest_qp_num: u32,
    pub qp_access_flags: u32,
    pub cap: [u32; 5],
    pub ah_attr: AddressAttr,
    pub alt_ah_attr: AddressAttr,
    pub pkeys_and_draining: [u8; 6],
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub later: [u8; 11],
}

#[repr(C)]
pub struct SrqInitAttr {
    pub srq_context: usize,
    pub max_wr: u32,
    pub max_sge: u32,
    pub srq_limit: u32,
}

#[repr(C)]
pub struct Sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

#[derive(Default)]
#[repr(C)]
pub struct SendRequest {
    pub wr_id: u64,
    pub next: usize,
    pub sg_list: usize,
    pub num_sge: c_int,
    pub opcode: u32,
    pub send_flags: u32,
    pub imm_data: u32,
    pub remote_addr_or_ah: u64,
    pub rkey_or_remote_qpn: u32,
    pub remote_qkey: u32,
    pub later: [u64; 9],
}

#[derive(Default)]
#[repr(C)]
pub struct ReceiveRequest {
    pub wr_id: u64,
    pub next: usize,
    pub sg_list: usize,
    pub num_sge: c_int,
}

#[derive(Default)]
#[repr(C)]
pub struct Completion {
    _wr_id: u64,
    pub status: u32,
    _rest: [u32; 9],
}

const _: () = {
    assert!(size_of::<DeviceAttr>() == 232 && size_of::<AddressAttr>() == 32);
    assert!(size_of::<QpAttr>() == 144 && size_of::<SendRequest>() == 128);
    assert!(size_of::<Completion>() == 48);
};
