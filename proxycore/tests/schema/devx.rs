//! Tests that mlx5's DEVX needs its feature, and is no way round the other features.

use proxycore::Errno;
use proxycore::policy::{Feature, Features};

use crate::request::{RequestBuilder, all_but, bytes, only};

const CREATE_QP: u16 = 0x500;
const CREATE_GENERAL_OBJECT: u16 = 0xa00;

/// Builds a request that carries a firmware command. `set` gives the offset and value of each byte
/// to set besides the opcode.
fn firmware(method: &str, opcode: u16, set: &[(usize, u8)]) -> RequestBuilder {
    let mut command = vec![0; 64];
    command[..2].copy_from_slice(&opcode.to_be_bytes());
    for (offset, byte) in set {
        command[*offset] = *byte;
    }
    RequestBuilder::named("mlx5", method).with("CMD_IN", command)
}

/// Lists every opcode below 0x1000 that a method lets through.
fn passed(method: &str, features: &Features) -> Vec<u16> {
    (0..0x1000)
        .filter(|opcode| firmware(method, *opcode, &[]).decode(features).is_ok())
        .collect()
}

#[test]
fn a_devx_context_is_refused_at_all_three_lengths_by_both_routes() {
    for route in ["METHOD_GET_CONTEXT", "CMD_GET_CONTEXT"] {
        for len in [32, 24, 16] {
            let with_flags = |flags| {
                RequestBuilder::named("mlx5", route).with("UHW_IN", bytes(len, &[(8, flags)]))
            };
            with_flags(1).assert_needs(Feature::Devx);
            assert_eq!(with_flags(0).refusal(&Features::default()), None);
            assert_eq!(
                with_flags(2).errno(&only(Feature::ALL)),
                Some(Errno::EOPNOTSUPP)
            );
        }
    }
}

#[test]
fn without_devx_only_the_four_capability_queries_pass() {
    let features = all_but(Feature::Devx);
    assert_eq!(
        passed("DEVX_OTHER", &features),
        [0x100, 0x740, 0x752, 0x762]
    );
    let mlx5 = crate::request::driver("mlx5");
    for method in mlx5
        .methods
        .iter()
        .filter(|method| method.name.contains("DEVX") && !method.name.ends_with("OTHER"))
    {
        assert_eq!(
            method.routing.feature,
            Some((Feature::Devx, Errno::EOPNOTSUPP)),
            "{}",
            method.name
        );
    }
}

#[test]
fn what_ucx_nvshmem_and_gdaki_send_needs_devx_alone() {
    let needed: [(&str, &[u16]); 4] = [
        ("DEVX_OTHER", &[0x100, 0x760, 0x762, 0x842]),
        ("OBJ_CREATE", &[0x200, 0x400, 0x500, 0x710, 0x717, 0x90c]),
        (
            "OBJ_MODIFY",
            &[0x502, 0x503, 0x504, 0x505, 0x507, 0x50a, 0x726],
        ),
        ("OBJ_QUERY", &[0x50b, 0x713, 0x773]),
    ];
    for (method, opcodes) in needed {
        for opcode in opcodes {
            assert_eq!(
                firmware(method, *opcode, &[]).refusal(&only(&[Feature::Devx])),
                None,
                "{opcode:#x}"
            );
        }
    }
}

#[test]
fn ethernet_queues_and_steering_keep_their_own_switches() {
    // The firmware numbers these from 0x900 up to the general objects. Among them, only the RMP is RDMA's.
    let is_ethernet =
        |opcode: &u16| (0x900..0xa00).contains(opcode) && !(0x90c..=0x90f).contains(opcode);
    for method in [
        "DEVX_OTHER",
        "OBJ_CREATE",
        "OBJ_MODIFY",
        "OBJ_QUERY",
        "OBJ_ASYNC_QUERY",
    ] {
        let features = Features::default().switched(Feature::Devx, true);
        assert_eq!(
            passed(method, &features).into_iter().find(is_ethernet),
            None,
            "{method}"
        );
    }
    firmware("OBJ_CREATE", 0x904, &[]).assert_needs(Feature::RawPacket);
    firmware("OBJ_CREATE", 0x930, &[]).assert_needs(Feature::FlowSteering);
    firmware("OBJ_CREATE", CREATE_GENERAL_OBJECT, &[(7, 0x18)]).assert_needs(Feature::FlowSteering);
    firmware("DEVX_OTHER", 0x770, &[]).assert_needs(Feature::Counters);
    firmware("DEVX_OTHER", 0x100, &[(8, 0x80)]).assert_needs(Feature::FlowSteering);
}

#[test]
fn no_switch_opens_what_reaches_past_the_context() {
    let refused = [
        (
            "a tunnelled command",
            firmware("DEVX_OTHER", 0x100, &[(5, 1)]),
        ),
        (
            "ALLOW_OTHER_VHCA_ACCESS",
            firmware("DEVX_OTHER", 0xb16, &[]),
        ),
        ("SET_L2_TABLE_ENTRY", firmware("OBJ_CREATE", 0x829, &[])),
        ("a scheduling element", firmware("OBJ_CREATE", 0x782, &[])),
        (
            "an alias",
            firmware(
                "OBJ_CREATE",
                CREATE_GENERAL_OBJECT,
                &[(7, 0x2c), (12, 0x80)],
            ),
        ),
        (
            "an unknown object",
            firmware("OBJ_CREATE", CREATE_GENERAL_OBJECT, &[(6, 0xff), (7, 1)]),
        ),
        ("QP0", firmware("OBJ_CREATE", CREATE_QP, &[(25, 7)])),
        (
            "a raw datagram QP",
            firmware("OBJ_CREATE", CREATE_QP, &[(25, 9)]),
        ),
        (
            "a chosen QP number",
            firmware("OBJ_CREATE", CREATE_QP, &[(11, 1)]),
        ),
        ("an IPoIB QP", firmware("OBJ_CREATE", CREATE_QP, &[(35, 2)])),
    ];
    for (what, request) in refused {
        assert_eq!(
            request.errno(&only(Feature::ALL)),
            Some(Errno::EOPNOTSUPP),
            "{what}"
        );
    }
    assert_eq!(
        firmware("OBJ_CREATE", CREATE_GENERAL_OBJECT, &[(7, 0x2c)])
            .refusal(&only(&[Feature::Devx])),
        None
    );
}

#[test]
fn a_refusal_names_the_opcode() {
    let (_, reason) = firmware("OBJ_CREATE", 0x904, &[])
        .refusal(&only(&[Feature::Devx]))
        .unwrap();
    assert!(
        reason.starts_with("MLX5_CMD_OP_CREATE_SQ: raw_packet is off"),
        "{reason}"
    );
}

#[test]
fn a_umem_cannot_claim_to_be_paged_on_demand() {
    let umem = |access| {
        RequestBuilder::named("mlx5", "UMEM_REG")
            .number("REG_ACCESS", access)
            .errno(&only(Feature::ALL))
    };
    assert_eq!(
        [umem(7 | 1 << 20), umem(1 << 6)],
        [None, Some(Errno::EINVAL)]
    );
}
