//! The firmware's commands and contexts, as far as the card uses them.
//!
//! The table `NAME` is the kernel's `struct mlx5_ifc_NAME_bits`, in `include/linux/mlx5/mlx5_ifc.h`. A field marked
//! as reserved is one that the kernel leaves to DEVX programs, and does not name. A width of 0 is an array, or a
//! structure that ends in one. `tests/host/test_cards.py` checks the tables against that header.

use super::field::layouts;

pub use {create_qp_out as any_out, destroy_qp_in as any_in};

layouts! {
    /// The start of a command, and the object that it acts on. All commands have these in the same places.
    destroy_qp_in {
        OPCODE = 0x0, 16;
        UID = 0x10, 16;
        OP_MOD = 0x30, 16;
        QPN = 0x48, 24;
    }
    /// The start of a reply, and the object that it has made. All replies have these in the same places.
    create_qp_out {
        STATUS = 0x0, 8;
        QPN = 0x48, 24;
        ECE = 0x60, 32;
    }
    /// The versions of the command interface.
    query_issi_out {
        SUPPORTED_ISSI_DW0 = 0x360, 32;
    }
    /// The reply that describes the board.
    query_adapter_out {
        QUERY_ADAPTER_STRUCT = 0x80, 2048;
    }
    /// The board.
    query_adapter_param_block {
        IEEE_VENDOR_ID = 0xc8, 24;
        VSD_CONTD_PSID = 0x780, 128;
    }
    /// The reply with one group of capabilities.
    query_hca_cap_out {
        CAPABILITY = 0x80, 32768;
    }
    /// The general capabilities.
    cmd_hca_cap {
        LOG_MAX_SRQ_SZ = 0x80, 8;
        LOG_MAX_QP_SZ = 0x88, 8;
        LOG_MAX_QP = 0x9b, 5;
        ECE_SUPPORT = 0xa3, 1;
        LOG_MAX_SRQ = 0xab, 5;
        LOG_MAX_CQ_SZ = 0xc8, 8;
        RELAXED_ORDERING_WRITE_UMR = 0xd0, 1;
        LOG_MAX_CQ = 0xdb, 5;
        LOG_MAX_EQ_SZ = 0xe0, 8;
        RELAXED_ORDERING_WRITE = 0xe8, 1;
        LOG_MAX_MKEY = 0xea, 6;
        LOG_MAX_EQ = 0xfc, 4;
        LOG_MAX_MRW_SZ = 0x109, 7;
        UMR_EXTENDED_TRANSLATION_OFFSET = 0x118, 1;
        LOG_MAX_KLM_LIST_SIZE = 0x11a, 6;
        LOG_MAX_RA_REQ_DC = 0x12a, 6;
        LOG_MAX_RA_RES_DC = 0x13a, 6;
        LOG_MAX_RA_REQ_QP = 0x14a, 6;
        LOG_MAX_RA_RES_QP = 0x15a, 6;
        VPORT_COUNTERS = 0x181, 1;
        IB_VIRT = 0x1a2, 1;
        NIC_FLOW_TABLE = 0x1a6, 1;
        DEVICE_MEMORY = 0x1a8, 1;
        PORT_TYPE = 0x1b6, 2;
        NUM_PORTS = 0x1b8, 8;
        LOG_MAX_MSG = 0x1c3, 5;
        CQE_VERSION = 0x1fc, 4;
        COMPACT_ADDRESS_VECTOR = 0x200, 1;
        DCT = 0x21a, 1;
        ETH_NET_OFFLOADS = 0x21c, 1;
        ROCE = 0x21d, 1;
        ATOMIC = 0x21e, 1;
        CQ_RESIZE = 0x221, 1;
        CQ_MODERATION = 0x222, 1;
        PG = 0x227, 1;
        XRC = 0x23c, 1;
        UD = 0x23d, 1;
        UC = 0x23e, 1;
        RC = 0x23f, 1;
        UAR_4K = 0x240, 1;
        LOG_PG_SZ = 0x258, 8;
        BF = 0x260, 1;
        LOG_BF_REG_SIZE = 0x26b, 5;
        MAX_WQE_SZ_SQ = 0x290, 16;
        MAX_WQE_SZ_RQ = 0x2b0, 16;
        MAX_WQE_SZ_SQ_DC = 0x2d0, 16;
        LOG_MAX_TRANSPORT_DOMAIN = 0x323, 5;
        LOG_MAX_PD = 0x32b, 5;
        LOG_MAX_RMP = 0x383, 5;
        LOG_MAX_RQT_SIZE = 0x393, 5;
        LOG_MAX_WQ_SZ = 0x3db, 5;
        LOG_MAX_VLAN_LIST = 0x3eb, 5;
        LOG_MAX_CURRENT_MC_LIST = 0x3f3, 5;
        LOG_MAX_CURRENT_UC_LIST = 0x3fb, 5;
        GENERAL_OBJ_TYPES = 0x400, 64;
        LOG_MAX_UCTX = 0x463, 5;
        LOG_MAX_UMEM = 0x46b, 5;
        DEVICE_FREQUENCY_MHZ = 0x4c0, 32;
        DEVICE_FREQUENCY_KHZ = 0x4e0, 32;
        NUM_OF_UARS_PER_PAGE = 0x520, 32;
    }
    /// The capabilities for atomics.
    atomic_caps {
        ATOMIC_REQ_8B_ENDIANNESS_MODE = 0x40, 2;
        SUPPORTED_ATOMIC_REQ_8B_ENDIANNESS_MODE_1 = 0x46, 1;
        ATOMIC_OPERATIONS = 0x90, 16;
        ATOMIC_SIZE_QP = 0xb0, 16;
        ATOMIC_SIZE_DC = 0xd0, 16;
    }
    /// The capabilities for device memory.
    device_mem_cap {
        MEMIC = 0x0, 1;
        LOG_MAX_MEMIC_ADDR_ALIGNMENT = 0x38, 8;
        MEMIC_BAR_START_ADDR = 0x40, 64;
        MEMIC_BAR_SIZE = 0x80, 32;
        MAX_MEMIC_SIZE = 0xa0, 32;
    }
    /// The capabilities for RoCE.
    roce_cap {
        L3_TYPE = 0x8c, 4;
        ROCE_VERSION = 0x98, 8;
        R_ROCE_DEST_UDP_PORT = 0xb0, 16;
        R_ROCE_MIN_SRC_UDP_PORT = 0xd0, 16;
        ROCE_ADDRESS_TABLE_SIZE = 0xf0, 16;
    }
    /// The capabilities for Ethernet frames.
    per_protocol_networking_offload_caps {
        CSUM_CAP = 0x0, 1;
        VLAN_CAP = 0x1, 1;
        SELF_LB_EN_MODIFIABLE = 0x8, 1;
        MAX_LSO_CAP = 0xb, 5;
        RSS_IND_TBL_CAP = 0x14, 4;
        CQE_CHECKSUM_FULL = 0x23, 1;
    }
    /// The capabilities for steering.
    flow_table_nic_cap {
        FLOW_TABLE_PROPERTIES_NIC_RECEIVE = 0x200, 512;
    }
    /// The capabilities of one kind of flow table.
    flow_table_prop_layout {
        FT_SUPPORT = 0x0, 1;
        FLOW_MODIFY_EN = 0x3, 1;
        MODIFY_ROOT = 0x4, 1;
        IDENTIFIED_MISS_TABLE_MODE = 0x5, 1;
        FLOW_TABLE_MODIFY = 0x6, 1;
        LOG_MAX_FT_SIZE = 0x22, 6;
        MAX_FT_LEVEL = 0x38, 8;
    }
    /// The reply that describes the port.
    query_hca_vport_context_out {
        HCA_VPORT_CONTEXT = 0x80, 4096;
    }
    /// The port.
    hca_vport_context {
        PORT_PHYSICAL_STATE = 0x110, 4;
        PORT_STATE = 0x118, 4;
        VPORT_STATE = 0x11c, 4;
        SYSTEM_IMAGE_GUID = 0x140, 64;
        PORT_GUID = 0x180, 64;
        NODE_GUID = 0x1c0, 64;
        CAP_MASK1 = 0x200, 32;
        CAP_MASK1_FIELD_SELECT = 0x220, 32;
        LID = 0x300, 16;
        SM_LID = 0x320, 16;
    }
    /// The command that changes the port.
    modify_hca_vport_context_in {
        HCA_VPORT_CONTEXT = 0x80, 4096;
    }
    /// The query of one GID.
    query_hca_vport_gid_in {
        GID_INDEX = 0x70, 16;
    }
    /// The reply with GIDs.
    query_hca_vport_gid_out {
        GIDS_NUM = 0x60, 16;
        GID = 0x80, 0;
    }
    /// The query of one P_Key.
    query_hca_vport_pkey_in {
        PKEY_INDEX = 0x70, 16;
    }
    /// The reply with P_Keys.
    query_hca_vport_pkey_out {
        PKEY = 0x80, 0;
    }
    /// The reply that says whether an Ethernet port is up.
    query_vport_state_out {
        STATE = 0x7c, 4;
    }
    /// The reply that describes an Ethernet port.
    query_nic_vport_context_out {
        NIC_VPORT_CONTEXT = 0x80, 2048;
    }
    /// An Ethernet port.
    nic_vport_context {
        SYSTEM_IMAGE_GUID = 0x140, 64;
        PORT_GUID = 0x180, 64;
        NODE_GUID = 0x1c0, 64;
        PERMANENT_ADDRESS = 0x7a0, 64;
    }
    /// The command that fills a slot of the RoCE GID table.
    set_roce_address_in {
        ROCE_ADDRESS_INDEX = 0x40, 16;
        ROCE_ADDRESS = 0x80, 256;
    }
    /// The reply with such a slot.
    query_roce_address_out {
        ROCE_ADDRESS = 0x80, 256;
    }
    /// A slot of the RoCE GID table.
    roce_addr_layout {
        SOURCE_L3_ADDRESS = 0x0, 128;
        SOURCE_MAC_47_32 = 0x90, 16;
        ROCE_VERSION = 0xd8, 8;
    }
    /// The port's counters.
    query_vport_counter_out {
        RECEIVED_IB_UNICAST = 0x180, 128;
        TRANSMITTED_IB_UNICAST = 0x200, 128;
    }
    /// The traffic in one direction.
    traffic_counter {
        PACKETS = 0x0, 64;
        OCTETS = 0x40, 64;
    }
    /// The command that reads or writes a register of the firmware.
    access_register_in {
        REGISTER_ID = 0x50, 16;
        REGISTER_DATA = 0x80, 0;
    }
    /// The reply with such a register.
    access_register_out {
        REGISTER_DATA = 0x80, 0;
    }
    /// The link's width and speed.
    ptys_reg {
        ETH_PROTO_CAPABILITY = 0x60, 32;
        ETH_PROTO_OPER = 0x120, 32;
        IB_LINK_WIDTH_OPER = 0x140, 16;
        IB_PROTO_OPER = 0x150, 16;
    }
    /// The link's MTU.
    pmtu_reg {
        MAX_MTU = 0x20, 16;
        ADMIN_MTU = 0x40, 16;
        OPER_MTU = 0x60, 16;
    }
    /// The link's virtual lanes.
    pvlc_reg {
        VL_HW_CAP = 0x3c, 4;
    }
    /// The command that makes a UMEM.
    create_umem_in {
        UMEM = 0x80, 0;
    }
    /// A UMEM: pinned memory on which DEVX objects are made.
    umem {
        LOG_PAGE_SIZE = 0x9b, 5;
        PAGE_OFFSET = 0xa0, 32;
        MTT = 0x100, 0;
    }
    /// The command that makes an EQ.
    create_eq_in {
        EQ_CONTEXT_ENTRY = 0x80, 512;
        EVENT_BITMASK = 0x2c0, 256;
        PAS = 0x880, 0;
    }
    /// An EQ's context.
    eqc {
        LOG_EQ_SIZE = 0x63, 5;
        INTR = 0xb4, 12;
        LOG_PAGE_SIZE = 0xc3, 5;
    }
    /// The command that makes a CQ. The one that resizes it has these fields too.
    create_cq_in {
        CQ_CONTEXT = 0x80, 512;
        CQ_UMEM_OFFSET = 0x280, 64; // reserved
        CQ_UMEM_ID = 0x2c0, 32; // reserved
        CQ_UMEM_VALID = 0x2e0, 1;
        PAS = 0x880, 0;
    }
    /// The reply that describes a CQ.
    query_cq_out {
        CQ_CONTEXT = 0x80, 512;
    }
    /// A CQ's context.
    cqc {
        STATUS = 0x0, 4;
        DBR_UMEM_VALID = 0x6, 1;
        CQE_SZ = 0x8, 3;
        OI = 0xe, 1;
        DBR_UMEM_ID = 0x20, 32; // reserved
        PAGE_OFFSET = 0x54, 6;
        LOG_CQ_SIZE = 0x63, 5;
        UAR_PAGE = 0x68, 24;
        C_EQN_OR_APU_ELEMENT = 0xa0, 32;
        LOG_PAGE_SIZE = 0xc3, 5;
        PRODUCER_COUNTER = 0x168, 24;
        DBR_ADDR = 0x1c0, 64;
    }
    /// The command that makes a memory key.
    create_mkey_in {
        MKEY_UMEM_VALID = 0x61, 1;
        MEMORY_KEY_MKEY_ENTRY = 0x80, 512;
        MKEY_UMEM_ID = 0x320, 32; // reserved
        MKEY_UMEM_OFFSET = 0x340, 64; // reserved
        KLM_PAS_MTT = 0x880, 0;
    }
    /// The reply that describes a memory key.
    query_mkey_out {
        MEMORY_KEY_MKEY_ENTRY = 0x80, 512;
    }
    /// A memory key's context.
    mkc {
        FREE = 0x1, 1;
        ACCESS_MODE_4_2 = 0x3, 3;
        RELAXED_ORDERING_WRITE = 0xd, 1;
        UMR_EN = 0x10, 1;
        A = 0x11, 1;
        RW = 0x12, 1;
        RR = 0x13, 1;
        LW = 0x14, 1;
        LR = 0x15, 1;
        ACCESS_MODE_1_0 = 0x16, 2;
        MKEY_7_0 = 0x38, 8;
        LENGTH64 = 0x60, 1;
        PD = 0x68, 24;
        START_ADDR = 0x80, 64;
        LEN = 0xc0, 64;
        TRANSLATIONS_OCTWORD_SIZE = 0x1a0, 32;
        LOG_PAGE_SIZE = 0x1da, 6;
    }
    /// The command that makes an RMP, which is an SRQ. The one that modifies it has this field too.
    create_rmp_in {
        CTX = 0x100, 0;
    }
    /// The reply that describes an SRQ.
    query_rmp_out {
        RMP_CONTEXT = 0x100, 1920;
    }
    /// An SRQ's context.
    rmpc {
        WQ = 0x180, 0;
    }
    /// An SRQ's work queue.
    wq {
        PAGE_OFFSET = 0x2b, 5;
        LWM = 0x30, 16;
        PD = 0x48, 24;
        UAR_PAGE = 0x68, 24;
        DBR_ADDR = 0x80, 64;
        LOG_WQ_STRIDE = 0x10c, 4;
        LOG_WQ_PG_SZ = 0x113, 5;
        LOG_WQ_SZ = 0x11b, 5;
        DBR_UMEM_VALID = 0x120, 1;
        WQ_UMEM_VALID = 0x121, 1;
        DBR_UMEM_ID = 0x140, 32;
        WQ_UMEM_ID = 0x160, 32;
        WQ_UMEM_OFFSET = 0x180, 64;
        PAS = 0x600, 0;
    }
    /// The command that makes a QP.
    create_qp_in {
        QPC = 0xc0, 1856;
        WQ_UMEM_OFFSET = 0x800, 64;
        WQ_UMEM_ID = 0x840, 32;
        WQ_UMEM_VALID = 0x860, 1;
        PAS = 0x880, 0;
    }
    /// A command that changes a QP's state. They all have these fields.
    rst2init_qp_in {
        OPT_PARAM_MASK = 0x80, 32;
        ECE = 0xa0, 32;
        QPC = 0xc0, 1856;
    }
    /// The reply that describes a QP.
    query_qp_out {
        QPC = 0xc0, 1856;
    }
    /// A QP's context.
    qpc {
        STATE = 0x0, 4;
        ST = 0x8, 8;
        PM_STATE = 0x13, 2;
        PD = 0x28, 24;
        MTU = 0x40, 3;
        LOG_MSG_MAX = 0x43, 5;
        LOG_RQ_SIZE = 0x49, 4;
        LOG_RQ_STRIDE = 0x4d, 3;
        NO_SQ = 0x50, 1;
        LOG_SQ_SIZE = 0x51, 4;
        RLKY = 0x5b, 1;
        UAR_PAGE = 0x68, 24;
        USER_INDEX = 0x88, 24;
        LOG_PAGE_SIZE = 0xa3, 5;
        REMOTE_QPN = 0xa8, 24;
        PRIMARY_ADDRESS_PATH = 0xc0, 352;
        LOG_SRA_MAX = 0x388, 3;
        RETRY_COUNT = 0x38d, 3;
        RNR_RETRY = 0x390, 3;
        NEXT_SEND_PSN = 0x3c8, 24;
        CQN_SND = 0x3e8, 24;
        LOG_RRA_MAX = 0x488, 3;
        RRE = 0x490, 1;
        RWE = 0x491, 1;
        RAE = 0x492, 1;
        PAGE_OFFSET = 0x494, 6;
        MIN_RNR_NAK = 0x4a3, 5;
        NEXT_RCV_PSN = 0x4a8, 24;
        CQN_RCV = 0x4e8, 24;
        DBR_ADDR = 0x500, 64;
        Q_KEY = 0x540, 32;
        RQ_TYPE = 0x565, 3;
        SRQN_RMPN_XRQN = 0x568, 24;
        DC_ACCESS_KEY = 0x640, 64;
        DBR_UMEM_VALID = 0x683, 1;
        DBR_UMEM_ID = 0x720, 32; // reserved
    }
    /// A QP's path to its peer.
    ads {
        PKEY_INDEX = 0x10, 16;
        GRH = 0x28, 1;
        MLID = 0x29, 7;
        RLID = 0x30, 16;
        ACK_TIMEOUT = 0x40, 5;
        SRC_ADDR_INDEX = 0x48, 8;
        STAT_RATE = 0x54, 4;
        HOP_LIMIT = 0x58, 8;
        TCLASS = 0x64, 8;
        FLOW_LABEL = 0x6c, 20;
        RGID_RIP = 0x80, 128;
        SL = 0x124, 4;
        VHCA_PORT_NUM = 0x128, 8;
        RMAC_47_32 = 0x130, 16;
    }
    /// The command that makes a DC target.
    create_dct_in {
        DCT_CONTEXT_ENTRY = 0x80, 512;
    }
    /// The reply that describes a DC target.
    query_dct_out {
        DCT_CONTEXT_ENTRY = 0x80, 512;
    }
    /// A DC target's context.
    dctc {
        USER_INDEX = 0x28, 24;
        CQN = 0x48, 24;
        RRE = 0x6c, 1;
        RWE = 0x6d, 1;
        RAE = 0x6e, 1;
        MIN_RNR_NAK = 0x93, 5;
        SRQN_XRQN = 0xa8, 24;
        PD = 0xc8, 24;
        DC_ACCESS_KEY = 0x100, 64;
        MY_ADDR_INDEX = 0x168, 8;
    }
    /// The command that makes an Ethernet send queue. The one for a receive queue has this field too.
    create_sq_in {
        CTX = 0x100, 0;
    }
    /// An Ethernet send queue's context. A receive queue's has these fields too.
    sqc {
        STATE = 0x8, 4;
        CQN = 0x48, 24;
        WQ = 0x180, 0;
    }
    /// The command that destroys a flow table.
    destroy_flow_table_in {
        TABLE_ID = 0xa8, 24;
    }
    /// The command that destroys a group of a flow table's rules.
    destroy_flow_group_in {
        GROUP_ID = 0xc0, 32;
    }
    /// The command that allocates device memory.
    alloc_memic_in {
        RANGE_START_ADDR = 0x80, 64;
    }
    /// The reply that says where that is.
    alloc_memic_out {
        MEMIC_START_ADDR = 0x40, 64;
    }
    /// The start of a command on a "general object".
    general_obj_in_cmd_hdr {
        OBJ_TYPE = 0x30, 16;
    }
}

/// The commands that the card knows. `NAME` is the kernel's `MLX5_CMD_OP_NAME`, with `TO_` for a leading `2`.
pub mod opcode {
    macro_rules! opcodes {
        ($($name:ident = $value:literal;)*) => {$(
            #[doc = concat!("The command `", stringify!($name), "`.")]
            pub const $name: u64 = $value;
        )*};
    }

    opcodes! {
        QUERY_HCA_CAP = 0x100;
        QUERY_ADAPTER = 0x101;
        INIT_HCA = 0x102;
        TEARDOWN_HCA = 0x103;
        ENABLE_HCA = 0x104;
        DISABLE_HCA = 0x105;
        QUERY_PAGES = 0x107;
        MANAGE_PAGES = 0x108;
        SET_HCA_CAP = 0x109;
        QUERY_ISSI = 0x10a;
        SET_ISSI = 0x10b;
        CREATE_MKEY = 0x200;
        QUERY_MKEY = 0x201;
        DESTROY_MKEY = 0x202;
        ALLOC_MEMIC = 0x205;
        DEALLOC_MEMIC = 0x206;
        CREATE_EQ = 0x301;
        DESTROY_EQ = 0x302;
        CREATE_CQ = 0x400;
        DESTROY_CQ = 0x401;
        QUERY_CQ = 0x402;
        MODIFY_CQ = 0x403;
        CREATE_QP = 0x500;
        DESTROY_QP = 0x501;
        RST2INIT_QP = 0x502;
        INIT2RTR_QP = 0x503;
        RTR2RTS_QP = 0x504;
        RTS2RTS_QP = 0x505;
        SQERR2RTS_QP = 0x506;
        TO_ERR_QP = 0x507;
        TO_RST_QP = 0x50a;
        QUERY_QP = 0x50b;
        INIT2INIT_QP = 0x50e;
        CREATE_XRC_SRQ = 0x705;
        DESTROY_XRC_SRQ = 0x706;
        CREATE_DCT = 0x710;
        DESTROY_DCT = 0x711;
        DRAIN_DCT = 0x712;
        QUERY_DCT = 0x713;
        QUERY_VPORT_STATE = 0x750;
        QUERY_NIC_VPORT_CONTEXT = 0x754;
        MODIFY_NIC_VPORT_CONTEXT = 0x755;
        QUERY_ROCE_ADDRESS = 0x760;
        SET_ROCE_ADDRESS = 0x761;
        QUERY_HCA_VPORT_CONTEXT = 0x762;
        MODIFY_HCA_VPORT_CONTEXT = 0x763;
        QUERY_HCA_VPORT_GID = 0x764;
        QUERY_HCA_VPORT_PKEY = 0x765;
        QUERY_VPORT_COUNTER = 0x770;
        ALLOC_Q_COUNTER = 0x771;
        DEALLOC_Q_COUNTER = 0x772;
        QUERY_Q_COUNTER = 0x773;
        ALLOC_PD = 0x800;
        DEALLOC_PD = 0x801;
        ALLOC_UAR = 0x802;
        DEALLOC_UAR = 0x803;
        ACCESS_REG = 0x805;
        NOP = 0x80d;
        ALLOC_XRCD = 0x80e;
        DEALLOC_XRCD = 0x80f;
        ALLOC_TRANSPORT_DOMAIN = 0x816;
        DEALLOC_TRANSPORT_DOMAIN = 0x817;
        QUERY_LAG = 0x842;
        CREATE_TIR = 0x900;
        MODIFY_TIR = 0x901;
        DESTROY_TIR = 0x902;
        CREATE_SQ = 0x904;
        MODIFY_SQ = 0x905;
        DESTROY_SQ = 0x906;
        CREATE_RQ = 0x908;
        MODIFY_RQ = 0x909;
        DESTROY_RQ = 0x90a;
        CREATE_RMP = 0x90c;
        MODIFY_RMP = 0x90d;
        DESTROY_RMP = 0x90e;
        QUERY_RMP = 0x90f;
        CREATE_TIS = 0x912;
        DESTROY_TIS = 0x914;
        CREATE_RQT = 0x916;
        MODIFY_RQT = 0x917;
        DESTROY_RQT = 0x918;
        SET_FLOW_TABLE_ROOT = 0x92f;
        CREATE_FLOW_TABLE = 0x930;
        DESTROY_FLOW_TABLE = 0x931;
        CREATE_FLOW_GROUP = 0x933;
        DESTROY_FLOW_GROUP = 0x934;
        SET_FLOW_TABLE_ENTRY = 0x936;
        DELETE_FLOW_TABLE_ENTRY = 0x938;
        MODIFY_FLOW_TABLE = 0x93c;
        CREATE_GENERAL_OBJECT = 0xa00;
        DESTROY_GENERAL_OBJECT = 0xa03;
        CREATE_UCTX = 0xa04;
        DESTROY_UCTX = 0xa06;
        CREATE_UMEM = 0xa08;
        DESTROY_UMEM = 0xa0a;
    }
}
