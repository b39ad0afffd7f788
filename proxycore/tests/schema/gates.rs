//! Tests requests as libraries send them: which features they need, and what they need of the
//! caller.

use proxycore::policy::{Feature, Features};
use proxycore::schema::{CallerNeeds, Role, drivers};
use proxycore::{Errno, MmapArgs};

use crate::request::{RequestBuilder, all_but, bytes, driver, only};

const RC: u64 = 2;
const RAW_PACKET: u64 = 8;

fn rc_qp(driver: &str) -> RequestBuilder {
    RequestBuilder::named(driver, "METHOD_QP_CREATE").number("QP_TYPE", RC)
}

/// Builds the request for a QP as the method, as the extended command and as the plain one.
fn qp_by_every_route(driver: &str, qp_type: u64) -> [RequestBuilder; 3] {
    let shifted = u32::try_from(qp_type).unwrap() << 8;
    [
        rc_qp(driver).number("QP_TYPE", qp_type),
        RequestBuilder::named(driver, "EX_CMD_CREATE_QP")
            .with("CORE_IN", bytes(64, &[(44, shifted)])),
        RequestBuilder::named(driver, "VERBS_CMD_CREATE_QP")
            .with("CORE_IN", bytes(56, &[(52, shifted)])),
    ]
}

#[test]
fn raw_packet_qps_are_off_by_every_route_of_every_driver() {
    for driver in drivers::ALL {
        for request in qp_by_every_route(driver.name, RAW_PACKET) {
            request.assert_needs(Feature::RawPacket);
        }
        for request in qp_by_every_route(driver.name, RC) {
            assert_eq!(request.refusal(&Features::default()), None);
        }
        rc_qp(driver.name)
            .with("SOURCE_QPN", vec![1; 4])
            .assert_needs(Feature::RawPacket);
        let source_qpn = bytes(64, &[(44, 4 << 8), (52, 1 << 10)]);
        RequestBuilder::named(driver.name, "EX_CMD_CREATE_QP")
            .with("CORE_IN", source_qpn)
            .assert_needs(Feature::RawPacket);
    }
}

#[test]
fn a_gated_method_is_refused_under_its_own_name() {
    for driver in drivers::ALL {
        for method in driver.all_methods() {
            if let Some((feature, errno)) = method.routing.feature {
                let request = RequestBuilder::of(driver, method);
                assert_eq!(request.errno(&all_but(feature)), Some(errno));
                assert_eq!(
                    request.decode(&all_but(feature)).unwrap_err().operation,
                    method.name
                );
            }
        }
    }
}

#[test]
fn every_way_to_name_a_dma_buf_needs_the_switch_and_is_translated() {
    let buffer = || bytes(32, &[(4, 7)]);
    for request in [
        RequestBuilder::named("efa", "REG_DMABUF_MR").with("MR_FD", bytes(4, &[(0, 7)])),
        RequestBuilder::named("mlx5", "METHOD_REG_MR").number("REG_MR_FD", 7),
        RequestBuilder::named("mlx5", "UMEM_REG").number("DMABUF_FD", 7),
        RequestBuilder::named("efa", "METHOD_CQ_CREATE").number("BUFFER_FD", 7),
        RequestBuilder::named("mlx5", "METHOD_CQ_CREATE").with("CQ_BUF_UMEM", buffer()),
        RequestBuilder::named("mlx5", "METHOD_CQ_CREATE").with("CQ_DBR_BUF_UMEM", buffer()),
        rc_qp("mlx5").with("QP_BUF_UMEM", buffer()),
        rc_qp("mlx5").with("QP_RQ_BUF_UMEM", buffer()),
        rc_qp("mlx5").with("QP_SQ_BUF_UMEM", buffer()),
        rc_qp("mlx5").with("QP_DBR_BUF_UMEM", buffer()),
        RequestBuilder::named("efa", "COMP_CNTR_CREATE").with("ERR_BUFFER", buffer()),
    ] {
        request.assert_needs(Feature::DmaBuf);
        assert_eq!(
            request
                .decode(&only(Feature::ALL))
                .unwrap()
                .descriptors()
                .count(),
            1
        );
    }
}

#[test]
fn a_buffer_in_the_callers_memory_has_no_descriptor() {
    let with_type = |kind| {
        RequestBuilder::named("mlx5", "METHOD_CQ_CREATE")
            .with("CQ_BUF_UMEM", bytes(32, &[(0, kind), (4, 7)]))
    };
    assert_eq!(
        with_type(1)
            .decode(&only(&[]))
            .unwrap()
            .descriptors()
            .count(),
        0
    );
    assert_eq!(with_type(2).errno(&only(Feature::ALL)), Some(Errno::EINVAL));
}

#[test]
fn the_dma_buf_probe_reaches_the_kernel_as_minus_one() {
    let probe = RequestBuilder::named("mlx5", "REG_DMABUF_MR").with("MR_FD", vec![0xff; 4]);
    let call = probe.decode(&Features::default()).unwrap();
    assert_eq!(
        (call.descriptors().count(), call.value(Role::Descriptor)),
        (0, Some(0xffff_ffff))
    );
}

#[test]
fn the_registration_method_takes_an_address_or_a_descriptor() {
    let neither = RequestBuilder::named("mlx5", "METHOD_REG_MR");
    let address = neither.clone().number("REG_MR_ADDR", 0x1000);
    let features = Features::default();
    assert_eq!(
        address.decode(&features).unwrap().value(Role::RegionStart),
        Some(0x1000)
    );
    assert_eq!(neither.errno(&features), Some(Errno::EINVAL));
    assert_eq!(
        address.clone().number("REG_MR_FD", 7).errno(&features),
        Some(Errno::EINVAL)
    );
    address
        .number("ACCESS_FLAGS", 1 << 6)
        .assert_needs(Feature::OnDemandPaging);
}

#[test]
fn data_direct_and_steering_memory_have_their_switches() {
    RequestBuilder::named("mlx5", "REG_DMABUF_MR")
        .number("MLX5_IB_ATTR_REG_DMABUF_MR_ACCESS_FLAGS", 1)
        .assert_needs(Feature::DataDirect);
    let memory = |kind| RequestBuilder::named("mlx5", "METHOD_DM_ALLOC").number("REQ_TYPE", kind);
    memory(1).assert_needs(Feature::FlowSteering);
    assert_eq!(memory(0).refusal(&Features::default()), None);
}

#[test]
fn a_resize_that_names_memory_needs_the_caller() {
    for (driver, needs) in [
        ("mlx5", CallerNeeds::PINNING),
        ("bnxt_re", CallerNeeds::PINNING),
        ("irdma", CallerNeeds::PINNING),
        ("rxe", CallerNeeds::empty()),
    ] {
        assert_eq!(
            RequestBuilder::named(driver, "RESIZE_CQ")
                .decode(&only(&[]))
                .unwrap()
                .caller_needs(),
            needs,
            "{driver}"
        );
    }
}

#[test]
fn the_doorbell_of_siw_is_rung_in_the_callers_address_space() {
    let needs = |driver| {
        RequestBuilder::named(driver, "POST_SEND")
            .decode(&only(&[]))
            .unwrap()
            .caller_needs()
    };
    assert_eq!(
        (needs("siw"), needs("rxe")),
        (CallerNeeds::MEMORY, CallerNeeds::empty())
    );
}

#[test]
fn only_a_controlled_qkey_needs_the_callers_capabilities() {
    let needs = |qkey| {
        let request = RequestBuilder::named("rxe", "VERBS_CMD_MODIFY_QP")
            .with("CORE_IN", bytes(112, &[(72, qkey)]));
        request.decode(&only(&[])).unwrap().caller_needs()
    };
    assert_eq!(
        [needs(1), needs(1 << 31)],
        [CallerNeeds::empty(), CallerNeeds::CAPABILITIES]
    );
}

#[test]
fn irdma_takes_no_read_only_memory_for_a_queue() {
    let errno = |region_type, access| {
        let request = RequestBuilder::named("irdma", "CMD_REG_MR")
            .with("CORE_IN", bytes(40, &[(36, access)]));
        request
            .with("UHW_IN", bytes(8, &[(0, region_type)]))
            .errno(&only(&[]))
    };
    assert_eq!(
        [errno(0, 0), errno(2, 1), errno(2, 0), errno(4, 1)],
        [None, None, Some(Errno::EINVAL), Some(Errno::EINVAL)]
    );
}

#[test]
fn irdma_alone_refuses_to_reregister() {
    let errno = |driver| RequestBuilder::named(driver, "REREG_MR").errno(&only(&[]));
    assert_eq!(
        [errno("irdma"), errno("mlx5")],
        [Some(Errno::EOPNOTSUPP), None]
    );
}

#[test]
fn only_an_rss_qp_of_mlx5_may_have_the_long_request() {
    let all = only(Feature::ALL);
    let long = |request: RequestBuilder| request.with("UHW_IN", vec![0xff; 152]);
    let [method, extended, plain] = qp_by_every_route("mlx5", RAW_PACKET).map(long);
    for request in [&method, &extended, &plain] {
        assert_eq!(request.errno(&all), Some(Errno::EOPNOTSUPP));
    }
    assert_eq!(
        extended
            .with("CORE_IN", bytes(64, &[(44, 8 << 8), (48, 1)]))
            .refusal(&all),
        None
    );
    let rss = method.number("IND_TABLE_HANDLE", 1);
    assert_eq!(rss.refusal(&all), None);
    assert_eq!(
        rss.with("UHW_IN", vec![0xff; 160]).errno(&all),
        Some(Errno::EOPNOTSUPP)
    );
    let new_flag = rc_qp("mlx5").with("UHW_IN", bytes(56, &[(28, 1 << 12)]));
    assert_eq!(new_flag.errno(&all), Some(Errno::EOPNOTSUPP));
}

#[test]
fn the_pointer_in_an_mlx5_flow_is_never_passed_on() {
    let request = RequestBuilder::named("mlx5", "EX_CMD_CREATE_FLOW");
    request.assert_needs(Feature::FlowSteering);
    let counters = request.with("UHW_IN", bytes(24, &[(0, 1), (8, 0x1000)]));
    assert_eq!(counters.errno(&only(Feature::ALL)), Some(Errno::EOPNOTSUPP));
}

#[test]
fn mlx5_mappings_are_checked_by_their_command() {
    let page = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE)
        .unwrap()
        .unwrap()
        .cast_unsigned();
    let allowed = |command: u64, features| {
        let mapping = MmapArgs {
            address: 0,
            length: page,
            protection: 0,
            flags: 0,
            offset: (command << 8) * page,
        };
        driver("mlx5").map_check.unwrap()(&mapping, &features).is_ok()
    };
    assert!(allowed(9, only(&[])) && allowed(8, Features::default()));
    assert!(!allowed(8, all_but(Feature::DeviceMemory)) && !allowed(1, only(Feature::ALL)));
}
