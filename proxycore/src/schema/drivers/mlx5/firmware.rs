//! The firmware commands that a sandbox may send through DEVX, mlx5's direct interface to the
//! firmware, from the kernel's `mlx5_ifc.h`.
//!
//! Left out, though the kernel would pass them: whatever changes the whole PCI function (scheduling
//! elements, the L2 table, VXLAN ports), commands tunnelled to another function, aliases of another
//! function's objects, and the open range of "general" opcodes.
//!
//! `Allowed::with` takes the policy's features that must be on, and then the values. A `BitField`
//! is its struct, name, offset and width, in bits.

use super::devx;
use crate::policy::Feature::{Counters, Devx, FlowSteering, RawPacket};
use crate::schema::{Allowed, BitField, FirmwareRule};

/// Makes a list of values with their C names, which share a prefix.
macro_rules! named {
    ($prefix:literal: $($name:tt = $value:literal),* $(,)?) => {
        &[$((concat!($prefix, stringify!($name)), $value)),*]
    };
}

macro_rules! opcodes {
    ($($list:tt)*) => { named!("MLX5_CMD_OP_": $($list)*) };
}

const HEADER: &str = "mlx5_ifc_general_obj_in_cmd_hdr_bits";
const OPCODE: BitField = BitField::new(HEADER, "opcode", 0, 16);

/// The opcodes allowed in `DEVX_OTHER`, by the features that they need.
const GENERAL: &[Allowed] = &[
    // The kernel answers these four in a context without DEVX.
    Allowed::with(
        &[],
        opcodes! {
            QUERY_HCA_CAP = 0x100, QUERY_ESW_FUNCTIONS = 0x740, QUERY_ESW_VPORT_CONTEXT = 0x752,
            QUERY_HCA_VPORT_CONTEXT = 0x762,
        },
    ),
    Allowed::with(
        &[Devx],
        opcodes! {
            QUERY_ADAPTER = 0x101, QUERY_ISSI = 0x10a, QUERY_VPORT_STATE = 0x750,
            QUERY_NIC_VPORT_CONTEXT = 0x754, QUERY_ROCE_ADDRESS = 0x760, NOP = 0x80d,
            QUERY_CONG_STATUS = 0x822, QUERY_CONG_PARAMS = 0x824, QUERY_LAG = 0x842,
        },
    ),
    Allowed::with(
        &[Devx, Counters],
        opcodes! {
            QUERY_VNIC_ENV = 0x76f, QUERY_VPORT_COUNTER = 0x770, QUERY_CONG_STATISTICS = 0x826,
        },
    ),
    Allowed::with(&[Devx, FlowSteering], opcodes! { SYNC_STEERING = 0xb00 }),
];

/// The opcodes allowed in `DEVX_OBJ_CREATE`.
const CREATE: &[Allowed] = &[
    Allowed::with(
        &[],
        opcodes! {
            CREATE_MKEY = 0x200, CREATE_CQ = 0x400, CREATE_QP = 0x500, CREATE_PSV = 0x600,
            CREATE_XRC_SRQ = 0x705, CREATE_DCT = 0x710, CREATE_XRQ = 0x717, ALLOC_Q_COUNTER = 0x771,
            ALLOC_PD = 0x800, ALLOC_XRCD = 0x80e, CREATE_RMP = 0x90c, CREATE_GENERAL_OBJECT = 0xa00,
        },
    ),
    // These make the parts of a raw packet QP.
    Allowed::with(
        &[RawPacket],
        opcodes! {
            ALLOC_TRANSPORT_DOMAIN = 0x816, CREATE_TIR = 0x900, CREATE_SQ = 0x904, CREATE_RQ = 0x908,
            CREATE_TIS = 0x912, CREATE_RQT = 0x916,
        },
    ),
    Allowed::with(
        &[FlowSteering],
        opcodes! {
            CREATE_FLOW_TABLE = 0x930, CREATE_FLOW_GROUP = 0x933, SET_FLOW_TABLE_ENTRY = 0x936,
            ALLOC_FLOW_COUNTER = 0x939, ALLOC_PACKET_REFORMAT_CONTEXT = 0x93d,
            ALLOC_MODIFY_HEADER_CONTEXT = 0x940,
        },
    ),
];

/// The opcodes allowed in `DEVX_OBJ_MODIFY`.
const MODIFY: &[Allowed] = &[
    Allowed::with(
        &[],
        opcodes! {
            MODIFY_CQ = 0x403, RST2INIT_QP = 0x502, INIT2RTR_QP = 0x503, RTR2RTS_QP = 0x504,
            RTS2RTS_QP = 0x505, SQERR2RTS_QP = 0x506, INIT2INIT_QP = 0x50e, ARM_XRC_SRQ = 0x708,
            ARM_DCT_FOR_KEY_VIOLATION = 0x714, ARM_XRQ = 0x71a, SET_XRQ_DC_PARAMS_ENTRY = 0x726,
            RELEASE_XRQ_ERROR = 0x729, MODIFY_XRQ = 0x72a, MODIFY_RMP = 0x90d,
            MODIFY_GENERAL_OBJECT = 0xa01,
        },
    ),
    Allowed::with(
        &[],
        &[
            ("MLX5_CMD_OP_2ERR_QP", 0x507),
            ("MLX5_CMD_OP_2RST_QP", 0x50a),
        ],
    ),
    Allowed::with(
        &[RawPacket],
        opcodes! {
            ARM_RQ = 0x703, MODIFY_TIR = 0x901, MODIFY_SQ = 0x905, MODIFY_RQ = 0x909, MODIFY_TIS = 0x913,
            MODIFY_RQT = 0x917,
        },
    ),
    Allowed::with(
        &[FlowSteering],
        opcodes! { SET_FLOW_TABLE_ENTRY = 0x936, MODIFY_FLOW_TABLE = 0x93c },
    ),
];

/// The opcodes allowed in `DEVX_OBJ_QUERY` and its asynchronous form.
const QUERY: &[Allowed] = &[
    Allowed::with(
        &[],
        opcodes! {
            QUERY_MKEY = 0x201, QUERY_CQ = 0x402, QUERY_QP = 0x50b, QUERY_SRQ = 0x702,
            QUERY_XRC_SRQ = 0x707, QUERY_DCT = 0x713, QUERY_XRQ = 0x719,
            QUERY_XRQ_DC_PARAMS_ENTRY = 0x725, QUERY_XRQ_ERROR_PARAMS = 0x727, QUERY_Q_COUNTER = 0x773,
            QUERY_RMP = 0x90f, QUERY_GENERAL_OBJECT = 0xa02,
        },
    ),
    Allowed::with(
        &[RawPacket],
        opcodes! {
            QUERY_TIR = 0x903, QUERY_SQ = 0x907, QUERY_RQ = 0x90b, QUERY_TIS = 0x915, QUERY_RQT = 0x919,
        },
    ),
    Allowed::with(
        &[FlowSteering],
        opcodes! {
            QUERY_FLOW_TABLE = 0x932, QUERY_FLOW_GROUP = 0x935, QUERY_FLOW_TABLE_ENTRY = 0x937,
            QUERY_FLOW_COUNTER = 0x93b, QUERY_PACKET_REFORMAT_CONTEXT = 0x93f,
            QUERY_MODIFY_HEADER_CONTEXT = 0x942,
        },
    ),
];

const ON_GENERAL_OBJECTS: &[(&str, u32)] = opcodes! {
    CREATE_GENERAL_OBJECT = 0xa00, MODIFY_GENERAL_OBJECT = 0xa01, QUERY_GENERAL_OBJECT = 0xa02,
};

/// The types of "general object" that are allowed.
const OBJECT_TYPES: &[Allowed] = &[
    Allowed::with(
        &[],
        named! { "MLX5_": GENERAL_OBJECT_TYPES_ENCRYPTION_KEY = 0xc, OBJ_TYPE_RESERVED_QPN = 0x2c },
    ),
    Allowed::with(
        &[FlowSteering],
        named! {
            "MLX5_": OBJ_TYPE_MATCH_DEFINER = 0x18, GENERAL_OBJECT_TYPES_SAMPLER = 0x20,
            OBJ_TYPE_HEADER_MODIFY_ARGUMENT = 0x23, GENERAL_OBJECT_TYPES_FLOW_METER_ASO = 0x24,
            OBJ_TYPE_STC = 0x40, OBJ_TYPE_RTC = 0x41, OBJ_TYPE_STE = 0x42, OBJ_TYPE_MODIFY_HDR_PATTERN = 0x43,
        },
    ),
];

const NEW_QP: &str = "mlx5_ifc_create_qp_in_bits";
const ON_NEW_QPS: &[(&str, u32)] = opcodes! { CREATE_QP = 0x500 };

const ZERO_ONLY: &[Allowed] = &[Allowed::ZERO];

/// A rule on the opcodes that some methods may carry.
const fn carried_by(methods: &'static [&'static str], allowed: &'static [Allowed]) -> FirmwareRule {
    FirmwareRule {
        methods,
        opcodes: &[],
        field: OPCODE,
        allowed,
    }
}

/// A rule on one field of the commands with some opcodes, or of every command if none is listed.
const fn within(
    opcodes: &'static [(&'static str, u32)],
    field: BitField,
    allowed: &'static [Allowed],
) -> FirmwareRule {
    FirmwareRule {
        methods: &[],
        opcodes,
        field,
        allowed,
    }
}

/// Every rule. A command must pass all that cover it.
pub const RULES: &[FirmwareRule] = &[
    carried_by(&[devx::OTHER.name], GENERAL),
    carried_by(&[devx::OBJ_CREATE.name], CREATE),
    carried_by(&[devx::OBJ_MODIFY.name], MODIFY),
    carried_by(&[devx::OBJ_QUERY.name, devx::OBJ_ASYNC_QUERY.name], QUERY),
    within(
        &[],
        BitField::new(HEADER, "vhca_tunnel_id", 0x20, 16),
        ZERO_ONLY,
    ),
    within(
        ON_GENERAL_OBJECTS,
        BitField::new(HEADER, "obj_type", 0x30, 16),
        OBJECT_TYPES,
    ),
    within(
        ON_GENERAL_OBJECTS,
        BitField::new(HEADER, "op_param.create.alias_object", 0x60, 1),
        ZERO_ONLY,
    ),
    // A QP's transport may not be a management or a raw one.
    within(
        ON_NEW_QPS,
        BitField::new(NEW_QP, "qpc.st", 0xc8, 8),
        &[Allowed::with(
            &[],
            named! { "MLX5_QPC_ST_": RC = 0, UC = 1, UD = 2, XRC = 3, DCI = 5 },
        )],
    ),
    // The next two fields would make a QP that carries IP packets under a number of its choosing,
    // as the verbs flag `SOURCE_QPN` does.
    within(
        ON_NEW_QPS,
        BitField::new(NEW_QP, "input_qpn", 0x48, 24),
        ZERO_ONLY,
    ),
    within(
        ON_NEW_QPS,
        BitField::new(NEW_QP, "qpc.ulp_stateless_offload_mode", 0x11c, 4),
        ZERO_ONLY,
    ),
    // In each of these queries, one bit makes it about another PCI function. Only steering has a
    // use for that.
    within(
        opcodes! {
            QUERY_HCA_CAP = 0x100, QUERY_VPORT_STATE = 0x750, QUERY_ESW_VPORT_CONTEXT = 0x752,
            QUERY_NIC_VPORT_CONTEXT = 0x754, QUERY_HCA_VPORT_CONTEXT = 0x762, QUERY_VNIC_ENV = 0x76f,
            QUERY_VPORT_COUNTER = 0x770, QUERY_Q_COUNTER = 0x773,
        },
        BitField::new("mlx5_ifc_query_vport_state_in_bits", "other_vport", 0x40, 1),
        &[Allowed::ZERO, Allowed::with(&[FlowSteering], &[("", 1)])],
    ),
];
