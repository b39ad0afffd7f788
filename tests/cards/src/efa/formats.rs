//! The card's structures and their numbers, from the driver's `efa_admin_cmds_defs.h` and `efa_io_defs.h`.

use crate::field::layouts;

/// The size of an admin command, of its answer, and of a send WQE.
pub const ENTRY_SIZE: u64 = 64;
/// An admin command, its answer, or a send WQE.
pub type Entry = [u8; 64];
/// The size of a [`segment`], and of a [`receive`] segment.
pub const SEGMENT_SIZE: u8 = 16;

/// The admin commands: `enum efa_admin_aq_opcode`.
pub mod opcode {
    /// `EFA_ADMIN_CREATE_QP`.
    pub const CREATE_QP: u64 = 1;
    /// `EFA_ADMIN_MODIFY_QP`.
    pub const MODIFY_QP: u64 = 2;
    /// `EFA_ADMIN_QUERY_QP`.
    pub const QUERY_QP: u64 = 3;
    /// `EFA_ADMIN_DESTROY_QP`.
    pub const DESTROY_QP: u64 = 4;
    /// `EFA_ADMIN_CREATE_AH`.
    pub const CREATE_AH: u64 = 5;
    /// `EFA_ADMIN_DESTROY_AH`.
    pub const DESTROY_AH: u64 = 6;
    /// `EFA_ADMIN_REG_MR`.
    pub const REG_MR: u64 = 7;
    /// `EFA_ADMIN_DEREG_MR`.
    pub const DEREG_MR: u64 = 8;
    /// `EFA_ADMIN_CREATE_CQ`.
    pub const CREATE_CQ: u64 = 9;
    /// `EFA_ADMIN_DESTROY_CQ`.
    pub const DESTROY_CQ: u64 = 10;
    /// `EFA_ADMIN_GET_FEATURE`.
    pub const GET_FEATURE: u64 = 11;
    /// `EFA_ADMIN_SET_FEATURE`.
    pub const SET_FEATURE: u64 = 12;
    /// `EFA_ADMIN_GET_STATS`.
    pub const GET_STATS: u64 = 13;
    /// `EFA_ADMIN_ALLOC_PD`.
    pub const ALLOC_PD: u64 = 14;
    /// `EFA_ADMIN_DEALLOC_PD`.
    pub const DEALLOC_PD: u64 = 15;
    /// `EFA_ADMIN_ALLOC_UAR`.
    pub const ALLOC_UAR: u64 = 16;
    /// `EFA_ADMIN_DEALLOC_UAR`.
    pub const DEALLOC_UAR: u64 = 17;
    /// `EFA_ADMIN_CREATE_EQ`.
    pub const CREATE_EQ: u64 = 18;
    /// `EFA_ADMIN_DESTROY_EQ`.
    pub const DESTROY_EQ: u64 = 19;
}

/// What a send WQE asks for: `enum efa_io_send_op_type`.
pub mod operation {
    /// A message for a receive WQE.
    pub const SEND: u64 = 0;
    /// An RDMA read.
    pub const READ: u64 = 1;
    /// An RDMA write.
    pub const WRITE: u64 = 2;
}

layouts! {
    little_endian:

    /// What every admin command starts with: `efa_admin_aq_common_desc`.
    command {
        ID = 0, 16;
        OPCODE = 8 * 2, 8;
        HAS_BUFFER = 8 * 3 + 1, 1;
        IS_INDIRECT = 8 * 3 + 2, 1;
    }

    /// What every answer starts with: `efa_admin_acq_common_desc`.
    answer {
        ID = 0, 16;
        STATUS = 8 * 2, 8;
        PHASE = 8 * 3, 1;
        BODY = 8 * 8, 0;
    }

    /// A command or an answer that starts with an object's number, of 16 or of 32 bits.
    object {
        SHORT_IN = 8 * 4, 16;
        LONG_IN = 8 * 4, 32;
        SHORT_OUT = 8 * 8, 16;
    }

    /// Memory that goes with a command: `efa_admin_ctrl_buff_info`.
    control_buffer {
        LENGTH = 0, 32;
        ADDRESS = 8 * 4, 64;
    }

    /// `efa_admin_get_feature_cmd`, and the same field of `efa_admin_set_feature_cmd`.
    get_feature {
        FEATURE = 8 * 17, 8;
    }

    /// `efa_admin_feature_device_attr_desc`, in an answer.
    device_attr {
        FEATURES = 8 * 8, 64;
        PAGE_SIZES = 8 * 16, 64;
        ADMIN_API_VERSION = 8 * 28, 32;
        DOORBELL_BAR = 8 * 36, 16;
        CAPS = 8 * 40, 32;
        MAX_RDMA_SIZE = 8 * 44, 32;
        GUID = 8 * 48, 64;
    }

    /// `efa_admin_feature_queue_attr_desc`, in an answer.
    queue_attr {
        MAX_QP = 8 * 8, 32;
        MAX_SQ_DEPTH = 8 * 12, 32;
        INLINE_SIZE = 8 * 16, 32;
        MAX_RQ_DEPTH = 8 * 20, 32;
        MAX_CQ = 8 * 24, 32;
        MAX_CQ_DEPTH = 8 * 28, 32;
        SUB_CQS = 8 * 32, 16;
        MIN_SQ_DEPTH = 8 * 34, 16;
        MAX_SEND_SGES = 8 * 36, 16;
        MAX_RECV_SGES = 8 * 38, 16;
        MAX_MR = 8 * 40, 32;
        MAX_MR_PAGES = 8 * 44, 32;
        MAX_PD = 8 * 48, 32;
        MAX_AH = 8 * 52, 32;
        MAX_LLQ_SIZE = 8 * 56, 32;
        MAX_RDMA_SGES = 8 * 60, 16;
    }

    /// `efa_admin_event_queue_attr_desc`, in an answer.
    event_queue_attr {
        MAX_EQ = 8 * 8, 32;
        MAX_EQ_DEPTH = 8 * 12, 32;
        EVENTS = 8 * 16, 32;
    }

    /// `efa_admin_feature_aenq_desc`, in an answer.
    aenq_attr {
        SUPPORTED_GROUPS = 8 * 8, 32;
    }

    /// `efa_admin_feature_network_attr_desc`, in an answer.
    network_attr {
        ADDRESS = 8 * 8, 128;
        MTU = 8 * 24, 32;
    }

    /// `efa_admin_aq_get_stats_cmd`.
    get_stats {
        TYPE = 8 * 16, 8;
    }

    /// `efa_admin_create_qp_cmd`.
    create_qp {
        PD = 8 * 4, 16;
        TYPE = 8 * 6, 8;
        RQ_ADDRESS = 8 * 16, 64;
        SEND_CQ = 8 * 24, 32;
        RECV_CQ = 8 * 28, 32;
        SQ_SIZE = 8 * 40, 32;
        SQ_DEPTH = 8 * 44, 32;
        RQ_SIZE = 8 * 48, 32;
        UAR = 8 * 56, 16;
    }

    /// `efa_admin_create_qp_resp`.
    created_qp {
        HANDLE = 8 * 8, 32;
        NUMBER = 8 * 12, 16;
        SQ_DOORBELL = 8 * 20, 32;
        RQ_DOORBELL = 8 * 24, 32;
        SQ_OFFSET = 8 * 28, 32;
    }

    /// `efa_admin_modify_qp_cmd`.
    modify_qp {
        SETS_STATE = 8 * 4, 1;
        SETS_QKEY = 8 * 4 + 2, 1;
        SETS_PSN = 8 * 4 + 3, 1;
        SETS_RNR_RETRY = 8 * 4 + 5, 1;
        HANDLE = 8 * 8, 32;
        STATE = 8 * 12, 32;
        QKEY = 8 * 20, 32;
        PSN = 8 * 24, 32;
        RNR_RETRY = 8 * 29, 8;
    }

    /// `efa_admin_query_qp_resp`.
    queried_qp {
        STATE = 8 * 8, 32;
        QKEY = 8 * 12, 32;
        PSN = 8 * 16, 32;
        RNR_RETRY = 8 * 21, 8;
    }

    /// `efa_admin_create_ah_cmd`.
    create_ah {
        ADDRESS = 8 * 4, 128;
        PD = 8 * 20, 16;
    }

    /// `efa_admin_reg_mr_cmd`. `PAGES` holds four addresses, or a control buffer.
    reg_mr {
        PD = 8 * 4, 16;
        PAGES = 8 * 8, 256;
        LENGTH = 8 * 40, 64;
        LOG_PAGE = 8 * 48, 5;
        RIGHTS = 8 * 49, 8;
        IOVA = 8 * 56, 64;
    }

    /// `efa_admin_reg_mr_resp`.
    registered_mr {
        LKEY = 8 * 8, 32;
        RKEY = 8 * 12, 32;
    }

    /// `efa_admin_create_cq_cmd`.
    create_cq {
        HAS_EVENTS = 8 * 4 + 5, 1;
        ENTRY_WORDS = 8 * 5, 5;
        REPORTS_SOURCE = 8 * 5 + 5, 1;
        DEPTH = 8 * 6, 16;
        EQ = 8 * 8, 16;
        ADDRESS = 8 * 12, 64;
        UAR = 8 * 26, 16;
    }

    /// `efa_admin_create_cq_resp`.
    created_cq {
        NUMBER = 8 * 8, 16;
        DEPTH = 8 * 10, 16;
        DOORBELL = 8 * 12, 32;
        HAS_DOORBELL = 8 * 16, 1;
    }

    /// `efa_admin_create_eq_cmd`.
    create_eq {
        DEPTH = 8 * 4, 16;
        VECTOR = 8 * 6, 8;
        ENTRY_WORDS = 8 * 7, 5;
        ADDRESS = 8 * 8, 64;
    }

    /// A completion event: `efa_admin_eqe`.
    eqe {
        PHASE = 0, 1;
        CQ = 8 * 8, 16;
    }

    /// A send WQE: `efa_io_tx_wqe`. `COUNT` is the number of its segments, or of its inline bytes.
    wqe {
        ID = 0, 16;
        OPERATION = 8 * 2, 4;
        HAS_IMMEDIATE = 8 * 2 + 4, 1;
        IS_INLINE = 8 * 2 + 5, 1;
        QP = 8 * 4, 16;
        COUNT = 8 * 6, 16;
        IMMEDIATE = 8 * 8, 32;
        AH = 8 * 12, 16;
        QKEY = 8 * 16, 32;
        DATA = 8 * 32, 256;
        RDMA_REMOTE = 8 * 32, 128;
        RDMA_LOCAL = 8 * 48, 128;
    }

    /// A part of a region in a send WQE: `efa_io_tx_buf_desc` or `efa_io_remote_mem_addr`.
    segment {
        LENGTH = 0, 32;
        KEY = 8 * 4, 32;
        ADDRESS = 8 * 8, 64;
    }

    /// One segment of a receive WQE: `efa_io_rx_desc`.
    receive {
        ADDRESS = 0, 64;
        ID = 8 * 8, 16;
        LENGTH = 8 * 10, 16;
        KEY = 8 * 12, 24;
        IS_LAST = 8 * 15 + 7, 1;
    }

    /// A completion: `efa_io_rx_cdesc_ex`. A send's ends with `QP`.
    cqe {
        ID = 0, 16;
        STATUS = 8 * 2, 8;
        PHASE = 8 * 3, 1;
        QUEUE = 8 * 3 + 1, 2;
        HAS_IMMEDIATE = 8 * 3 + 3, 1;
        OPERATION = 8 * 3 + 4, 3;
        QP = 8 * 4, 16;
        LENGTH = 8 * 6, 16;
        AH = 8 * 8, 16;
        SOURCE_QP = 8 * 10, 16;
        IMMEDIATE = 8 * 12, 32;
        SOURCE_ADDRESS = 8 * 16, 128;
        WRITE_LENGTH_HIGH = 8 * 16, 16;
    }

    /// A store to a doorbell. `COUNT` is that of the entries posted, or for a CQ of those polled.
    doorbell {
        COUNT = 0, 16;
        ARMS = 8 * 3 + 7, 1;
    }

    /// A request for a register's value, and `efa_admin_mmio_req_read_less_resp`, which answers it.
    register_read {
        OFFSET = 8 * 2, 16;
        VALUE = 8 * 4, 32;
    }
}
