//! Where a message comes from and goes to: by its QP's path, or by the address vector in its WQE.

use super::checksum::{self, UDP};
use super::errors::Syndrome;
use super::field::fill;
use super::formats::{GRH_SIZE, av, grh, ipv4};
use super::ifc::{ads, qpc};
use super::message::{Address, GSI_QP, PortAddress, Route};
use super::port::{Link, Port};
use super::qp::{Qp, Service, path};
use super::roce::{self, RoceAddress};

/// The bit of a WQE's Q_Key that asks for the QP's own.
const USE_OWN_Q_KEY: u64 = 1 << 31;
/// The GRH's code for an InfiniBand transport header.
const TRANSPORT_HEADER: u64 = 0x1b;

/// The route from the QP `qpn` to the peer in its path. There is none if its source GID has gone.
pub fn connected(port: &Port, qpn: u64, qp: &Qp) -> Option<Route> {
    let source = port.address(qp.get(path(ads::SRC_ADDR_INDEX)))?;
    let destination = match source {
        PortAddress::Lid(_) => PortAddress::Lid(qp.get(path(ads::RLID))),
        PortAddress::Roce(source) => PortAddress::Roce(RoceAddress {
            mac: qp.get(roce::mac(path(ads::RMAC_47_32))),
            gid: qp.peer_gid(),
            ..source
        }),
    };
    Some(Route {
        from: Address { port: source, qpn },
        to: Address {
            port: destination,
            qpn: qp.get(qpc::REMOTE_QPN),
        },
        level: qp.get(path(ads::SL)),
        key: 0,
        grh: None,
    })
}

/// The route of a WQE of the QP `qpn`, and its segments after those that give the route.
pub fn of_request<'a>(
    port: &Port,
    qpn: u64,
    qp: &Qp,
    segments: &'a [u8],
) -> Result<(Route, &'a [u8]), Syndrome> {
    let no_source = Syndrome::LocalOperation;
    if !matches!(qp.service, Service::Datagram | Service::Dynamic) {
        return Ok((connected(port, qpn, qp).ok_or(no_source)?, segments));
    }
    let is_extended = av::EXTENDED.is_set(segments);
    let (vector, rest) = if is_extended {
        (segments, av::REST.bytes(segments))
    } else {
        (av::SHORT.bytes(segments), av::REST_IF_SHORT.bytes(segments))
    };
    let source = port.address(av::GID_INDEX.get(vector)).ok_or(no_source)?;
    let destination = match source {
        PortAddress::Lid(_) => PortAddress::Lid(av::LID.get(vector)),
        PortAddress::Roce(source) => PortAddress::Roce(RoceAddress {
            mac: av::MAC.get(vector),
            gid: roce::gid(av::GID, vector),
            ..source
        }),
    };
    let key = match (qp.service, av::Q_KEY.get(vector)) {
        (Service::Dynamic, _) => av::DC_KEY.get(vector),
        (_, q_key) if q_key & USE_OWN_Q_KEY == 0 => q_key,
        _ => qp.get(qpc::Q_KEY),
    };
    let is_global = port.link == Link::Ethernet || av::HAS_GRH.is_set(vector);
    let route = Route {
        from: Address {
            port: source,
            qpn: if qp.is_gsi { GSI_QP } else { qpn },
        },
        to: Address {
            port: destination,
            qpn: av::QP.get(vector),
        },
        level: av::SL.get(vector),
        key,
        grh: (is_global && qp.service == Service::Datagram)
            .then(|| network_header(port, source, vector)),
    };
    Ok((route, rest))
}

/// The header in front of a received datagram. An IPv6 header has a GRH's layout, and an IPv4 header takes the
/// second half of its room. The lengths are left out.
fn network_header(port: &Port, source: PortAddress, vector: &[u8]) -> [u8; GRH_SIZE] {
    let (source, is_routable) = match source {
        PortAddress::Lid(_) => (port.gid(), false),
        PortAddress::Roce(address) => (address.gid, address.is_routable),
    };
    let (class, hops) = (av::TRAFFIC_CLASS.get(vector), av::HOP_LIMIT.get(vector));
    let (destination, mut room) = (roce::gid(av::GID, vector), [0; GRH_SIZE]);
    if let Some(source) = source.to_ipv4_mapped().filter(|_| is_routable) {
        let header = &mut room[GRH_SIZE / 2..];
        let values = [
            (ipv4::VERSION, 4),
            (ipv4::HEADER_WORDS, 5),
            (ipv4::TRAFFIC_CLASS, class),
            (ipv4::TIME_TO_LIVE, hops),
            (ipv4::PROTOCOL, UDP),
        ];
        fill(header, &values);
        ipv4::SOURCE.put(header, &source.octets());
        ipv4::DESTINATION.put(header, &destination.octets()[12..]);
        checksum::seal_ipv4(header);
        return room;
    }
    let next = if is_routable { UDP } else { TRANSPORT_HEADER };
    let values = [
        (grh::VERSION, 6),
        (grh::TRAFFIC_CLASS, class),
        (grh::FLOW_LABEL, av::FLOW_LABEL.get(vector)),
        (grh::NEXT_HEADER, next),
        (grh::HOP_LIMIT, hops),
    ];
    fill(&mut room, &values);
    grh::SOURCE.put(&mut room, &source.octets());
    grh::DESTINATION.put(&mut room, &destination.octets());
    room
}
