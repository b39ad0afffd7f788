//! What the card and its driver exchange in queues and registers.
//!
//! Each table names the kernel's struct, in `device.h`, `qp.h` or `cq.h` under `include/linux/mlx5`.

use super::field::layouts;

layouts! {
    /// `struct mlx5_cmd_layout`: a slot of the command queue.
    slot {
        INPUT_LENGTH = 4 * 8, 32;
        INPUT_MAILBOX = 8 * 8, 64;
        INPUT = 16 * 8, 128;
        OUTPUT = 32 * 8, 128;
        OUTPUT_MAILBOX = 48 * 8, 64;
        OUTPUT_LENGTH = 56 * 8, 32;
        STATUS = 63 * 8, 7;
        OWNER = 63 * 8 + 7, 1;
    }
    /// `struct mlx5_cmd_prot_block`: a part of a command or reply that is too long for its slot.
    mailbox {
        NEXT = 560 * 8, 64;
    }
    /// `struct mlx5_eqe`: an event. The fields after its type are members of a union.
    eqe {
        TYPE = 8, 8;
        COMMAND_SLOTS = 32 * 8, 32;
        FAILED_CQ = 32 * 8, 32;
        CQ_SYNDROME = 43 * 8, 8;
        OBJECT = 56 * 8, 32;
    }
    /// `struct mlx5_cqe64`: a completion. `struct mlx5_err_cqe` has a syndrome in the place of its timestamp.
    cqe {
        CHECKSUM = 20 * 8, 16;
        SLID = 22 * 8, 16;
        HAS_GRH = 24 * 8 + 2, 2;
        SL = 24 * 8 + 4, 4;
        ROCE_HEADER = 24 * 8 + 6, 2;
        SOURCE_QP = 25 * 8, 24;
        USER_INDEX = 33 * 8, 24;
        IMMEDIATE = 36 * 8, 32;
        BYTE_COUNT = 44 * 8, 32;
        TIMESTAMP = 48 * 8, 64;
        SYNDROME = 55 * 8, 8;
        WQE_OPCODE = 56 * 8, 8;
        QP = 57 * 8, 24;
        WQE_COUNTER = 60 * 8, 16;
        OPCODE = 63 * 8, 4;
        SOLICITED = 63 * 8 + 6, 1;
    }
    /// The doorbell that `mlx5_cq_arm` rings.
    arm {
        SEQUENCE = 2, 2;
        SOLICITED_ONLY = 7, 1;
        CONSUMED = 8, 24;
        CQ = 5 * 8, 24;
    }
    /// `struct mlx5_wqe_ctrl_seg`: the start of a send WQE, whose first 8 bytes are also its doorbell.
    control {
        OPCODE = 3 * 8, 8;
        QP = 4 * 8, 24;
        SEGMENTS = 7 * 8 + 2, 6;
        SIGNALED = 11 * 8 + 4, 1;
        SOLICITED = 11 * 8 + 6, 1;
        IMMEDIATE = 12 * 8, 32;
        REST = 16 * 8, 0;
    }
    /// `struct mlx5_av`: the destination of a datagram or a DC request. Only an extended one has the fields after its LID.
    av {
        SHORT = 0, 128;
        Q_KEY = 0, 32;
        DC_KEY = 0, 64;
        EXTENDED = 8 * 8, 1;
        QP = 9 * 8, 24;
        SL = 12 * 8 + 4, 4;
        LID = 14 * 8, 16;
        REST_IF_SHORT = 16 * 8, 0;
        MAC = 20 * 8, 48;
        TRAFFIC_CLASS = 26 * 8, 8;
        HOP_LIMIT = 27 * 8, 8;
        HAS_GRH = 28 * 8 + 1, 1;
        GID_INDEX = 28 * 8 + 4, 8;
        FLOW_LABEL = 28 * 8 + 12, 20;
        GID = 32 * 8, 128;
        REST = 48 * 8, 0;
    }
    /// `struct ib_grh`, in `include/rdma/ib_verbs.h`: the header in front of a received datagram.
    grh {
        VERSION = 0, 4;
        TRAFFIC_CLASS = 4, 8;
        FLOW_LABEL = 12, 20;
        NEXT_HEADER = 6 * 8, 8;
        HOP_LIMIT = 7 * 8, 8;
        SOURCE = 8 * 8, 128;
        DESTINATION = 24 * 8, 128;
    }
    /// `struct iphdr`, in `include/uapi/linux/ip.h`: an IPv4 header.
    ipv4 {
        VERSION = 0, 4;
        HEADER_WORDS = 4, 4;
        TRAFFIC_CLASS = 8, 8;
        TIME_TO_LIVE = 8 * 8, 8;
        PROTOCOL = 9 * 8, 8;
        CHECKSUM = 10 * 8, 16;
        SOURCE = 12 * 8, 32;
        DESTINATION = 16 * 8, 32;
    }
    /// `struct mlx5_wqe_eth_seg`: what to do with a frame, and its first bytes.
    ethernet {
        WANTS_CHECKSUM = 4 * 8, 1;
        INLINE_LENGTH = 12 * 8 + 6, 10;
        INLINE = 14 * 8, 0;
    }
    /// `struct mlx5_wqe_raddr_seg`: the peer's memory.
    remote {
        ADDRESS = 0, 64;
        KEY = 8 * 8, 32;
        REST = 16 * 8, 0;
    }
    /// `struct mlx5_wqe_atomic_seg`: an atomic's operands.
    atomic {
        SWAP_OR_ADD = 0, 64;
        COMPARE = 8 * 8, 64;
        REST = 16 * 8, 0;
    }
    /// `struct mlx5_wqe_data_seg`: local memory. In `struct mlx5_wqe_inline_seg`, the data follows the length.
    data {
        IS_INLINE = 0, 1;
        LENGTH = 1, 31;
        KEY = 4 * 8, 32;
        INLINE = 4 * 8, 0;
        ADDRESS = 8 * 8, 64;
    }
    /// `struct mlx5_wqe_srq_next_seg`: the start of an SRQ's WQE.
    srq_link {
        NEXT = 2 * 8, 16;
        REST = 16 * 8, 0;
    }
    /// `struct mlx5_wqe_umr_ctrl_seg` and the context after it: a change to a memory key.
    umr {
        IS_INLINE = 0, 1;
        MUST_BE_IN_USE = 1, 1;
        MUST_BE_FREE = 2, 1;
        HAS_OFFSET = 3, 1;
        OCTOWORDS = 4 * 8, 16;
        OFFSET_LOW = 6 * 8, 16;
        MASK = 8 * 8, 64;
        OFFSET_HIGH = 16 * 8, 32;
        CONTEXT = 48 * 8, 512;
        REST = 112 * 8, 0;
    }
}

/// An entry of an EQ or a CQ.
pub type Entry = [u8; 64];

/// The size of a WQE's segment.
pub const SEGMENT: usize = 16;

/// The size of a GRH. Every received datagram starts with room for one.
pub const GRH_SIZE: usize = 40;

/// The size of an Ethernet header without a VLAN tag.
pub const ETHERNET_HEADER: usize = 14;

/// The operations of a send WQE that the card knows: `MLX5_OPCODE_*`.
pub mod operation {
    /// Nothing but a completion.
    pub const NOP: u64 = 0x00;
    /// An RDMA write.
    pub const WRITE: u64 = 0x08;
    /// An RDMA write with immediate data.
    pub const WRITE_IMMEDIATE: u64 = 0x09;
    /// A send.
    pub const SEND: u64 = 0x0a;
    /// A send with immediate data.
    pub const SEND_IMMEDIATE: u64 = 0x0b;
    /// An RDMA read.
    pub const READ: u64 = 0x10;
    /// An atomic compare and swap.
    pub const COMPARE_SWAP: u64 = 0x11;
    /// An atomic fetch and add.
    pub const FETCH_ADD: u64 = 0x12;
    /// A change to a memory key.
    pub const UMR: u64 = 0x25;
}

/// What a completion reports: `MLX5_CQE_*`.
#[derive(Clone, Copy)]
pub enum Completed {
    /// A send WQE succeeded.
    Request = 0,
    /// An RDMA write with immediate data arrived.
    WriteImmediate = 1,
    /// A send arrived.
    Send = 2,
    /// A send with immediate data arrived.
    SendImmediate = 3,
    /// Later completions are in the CQ's new buffer.
    Resize = 5,
    /// A send WQE failed.
    RequestError = 13,
    /// A receive WQE failed.
    ReceiveError = 14,
}

/// The kinds of event that the card raises: `MLX5_EVENT_TYPE_*`.
#[derive(Clone, Copy)]
pub enum Event {
    /// An armed CQ has a completion.
    Completion = 0x00,
    /// A connected QP that cannot send yet has had its first message.
    Established = 0x02,
    /// A CQ has failed.
    CqError = 0x04,
    /// A QP's queue is unusable.
    QpFatal = 0x05,
    /// Commands have ended.
    Command = 0x0a,
    /// A QP has refused its peer's request as invalid.
    InvalidRequest = 0x10,
    /// A QP has refused its peer access to memory.
    AccessError = 0x11,
    /// A QP will take no more WQEs from its SRQ.
    LastWqe = 0x13,
    /// An SRQ has fewer WQEs than its limit.
    SrqLimit = 0x14,
    /// A DC target has no connection left, and may be destroyed.
    TargetDrained = 0x1c,
}
