//! A traffic control (tc) ingress filter that drops a network interface's IP packets before the host's network stack
//! sees them, except those that RoCE needs: neighbour discovery, multicast queries (IGMP and MLD), and RoCE v2 itself.
//! Frames that are not IP, such as ARP, pass.
//!
//! A gVisor sandbox reads its interface (netdev) through a packet socket, which gets each packet before the filter
//! does. For RoCE, the host's stack is given the same addresses as the sandbox. If it also saw the sandbox's TCP, it
//! would reset every connection.

use std::io;

use abi::cast::low_u16;
use libc::{BPF_ABS, BPF_B, BPF_H, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET};
use netlink_packet_core::{DefaultNla, NLM_F_CREATE};
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcMessage, TcOption};

use super::namespace::NetNamespace;

/// The filter's tc priority. A high number runs late, so a network plugin's own filters see every packet first.
const PRIORITY: u32 = 0xfff0;
/// The UDP destination port of RoCE v2.
const ROCE_V2_PORT: u32 = 4791;

// ICMPv6 message types.
const MULTICAST_QUERY: u32 = 130;
const NEIGHBOUR_SOLICITATION: u32 = 135;
const NEIGHBOUR_ADVERTISEMENT: u32 = 136;

// The attributes and verdicts of a BPF classifier, from `linux/pkt_cls.h`.
const TCA_BPF_OPS_LEN: u16 = 4;
const TCA_BPF_OPS: u16 = 5;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;
const TC_ACT_UNSPEC: u32 = u32::MAX;
const TC_ACT_SHOT: u32 = 2;

/// Adds the filter to the ingress of the netdev `index`, after adding an ingress qdisc if it has none. `handle` is
/// a nonzero number of the caller's choice, by which [`remove`] finds the filter.
pub fn add(namespace: &NetNamespace, index: u32, handle: u32) -> anyhow::Result<()> {
    let mut qdisc = TcMessage::with_index(index.cast_signed());
    qdisc.header.parent = TcHandle::INGRESS;
    // `ffff:0` is the fixed handle of an ingress qdisc.
    qdisc.header.handle = TcHandle::from(0xffff_0000);
    qdisc.attributes.push(TcAttribute::Kind("ingress".into()));
    namespace.add_if_absent(libc::RTM_NEWQDISC, &qdisc)?;

    let program = program();
    let length = u16::try_from(program.len())?.to_ne_bytes();
    let options = [
        (TCA_BPF_OPS_LEN, length.to_vec()),
        (TCA_BPF_OPS, program.concat()),
        (TCA_BPF_FLAGS, TCA_BPF_FLAG_ACT_DIRECT.to_ne_bytes().into()),
    ];
    let options = options.map(|(kind, value)| TcOption::Other(DefaultNla::new(kind, value)));
    let mut filter = filter_message(index, handle);
    filter.attributes.push(TcAttribute::Options(options.into()));
    Ok(namespace.change(libc::RTM_NEWTFILTER, &filter, NLM_F_CREATE)?)
}

/// Removes the filter that has `handle` from the netdev `index`. Fails if the netdev has no such filter.
pub fn remove(namespace: &NetNamespace, index: u32, handle: u32) -> io::Result<()> {
    namespace.change(libc::RTM_DELTFILTER, &filter_message(index, handle), 0)
}

/// Builds the part of a request that identifies the filter.
fn filter_message(index: u32, handle: u32) -> TcMessage {
    let mut filter = TcMessage::with_index(index.cast_signed());
    filter.header.handle = handle.into();
    filter.header.parent = TcHandle {
        major: 0xffff,
        minor: TcHandle::MIN_INGRESS,
    };
    // `tcm_info` holds the priority, and the protocol in network byte order.
    let protocol = low_u16(libc::ETH_P_ALL.cast_unsigned().into());
    filter.header.info = PRIORITY << 16 | u32::from(protocol.to_be());
    filter.attributes.push(TcAttribute::Kind("bpf".to_owned()));
    filter
}

/// Assembles the filter in classic BPF, over an Ethernet frame. Each element is one `struct sock_filter`.
fn program() -> Vec<[u8; 8]> {
    // Offsets from the start of the frame: of the IP header, and of an IPv6 packet's payload.
    const IP: u32 = 14;
    const IPV6_PAYLOAD: u32 = IP + 40;
    // The indexes of the instructions that jumps lead to. `if_equal` takes a value, and the indexes to go to if it is
    // equal and if not. A bare number there is the index of the next instruction.
    const IPV6: u8 = 8;
    const ICMPV6: u8 = 13;
    const MLD: u8 = 17;
    const PASS: u8 = 22;
    const DROP: u8 = 23;

    let plain = |code: u32, operand: u32| (code, operand, None);
    let byte = |offset| plain(BPF_LD | BPF_B | BPF_ABS, offset);
    let half = |offset| plain(BPF_LD | BPF_H | BPF_ABS, offset);
    let if_equal = |value: u32, yes: u8, no: u8| (BPF_JMP | BPF_JEQ, value, Some([yes, no]));
    let [hop_by_hop, igmp, udp, icmpv6] = [
        libc::IPPROTO_HOPOPTS,
        libc::IPPROTO_IGMP,
        libc::IPPROTO_UDP,
        libc::IPPROTO_ICMPV6,
    ]
    .map(i32::cast_unsigned);
    let instructions = [
        // Load the EtherType. An IPv4 packet passes if it is IGMP, or UDP to RoCE's port. Its protocol is at byte 9.
        // `BPF_MSH` loads its header's length, and the destination port is 2 bytes past that header.
        half(12),
        if_equal(libc::ETH_P_IP.cast_unsigned(), 2, IPV6),
        byte(IP + 9),
        if_equal(igmp, PASS, 4),
        if_equal(udp, 5, DROP),
        plain(BPF_LDX | BPF_B | BPF_MSH, IP),
        plain(BPF_LD | BPF_H | BPF_IND, IP + 2),
        if_equal(ROCE_V2_PORT, PASS, DROP),
        // IPV6: a frame that is neither IPv4 nor IPv6 passes, as ARP and RoCE v1 must. So does UDP to RoCE's port. The
        // protocol ("next header") is at byte 6.
        if_equal(libc::ETH_P_IPV6.cast_unsigned(), 9, PASS),
        byte(IP + 6),
        if_equal(udp, 11, ICMPV6),
        half(IPV6_PAYLOAD + 2),
        if_equal(ROCE_V2_PORT, PASS, DROP),
        // ICMPV6: neighbour discovery passes.
        if_equal(icmpv6, 14, MLD),
        byte(IPV6_PAYLOAD),
        if_equal(NEIGHBOUR_SOLICITATION, PASS, 16),
        if_equal(NEIGHBOUR_ADVERTISEMENT, PASS, DROP),
        // MLD: a query passes, since a switch forgets the groups of a host that does not answer. It follows a
        // hop-by-hop header of 8 bytes, which starts with the next protocol and a length of 0.
        if_equal(hop_by_hop, 18, DROP),
        half(IPV6_PAYLOAD),
        if_equal(icmpv6 << 8, 20, DROP),
        byte(IPV6_PAYLOAD + 8),
        if_equal(MULTICAST_QUERY, PASS, DROP),
        // PASS, which hands the packet to the next filter, and DROP.
        plain(BPF_RET, TC_ACT_UNSPEC),
        plain(BPF_RET, TC_ACT_SHOT),
    ];
    // A jump is encoded as a distance from the next instruction.
    let encode = |((code, operand, targets), next): ((u32, u32, Option<[u8; 2]>), u8)| {
        let [yes, no] = targets.map_or([0, 0], |targets| targets.map(|target| target - next));
        let ([a, b], [c, d, e, f]) = (low_u16(code.into()).to_ne_bytes(), operand.to_ne_bytes());
        [a, b, yes, no, c, d, e, f]
    };
    instructions.into_iter().zip(1..).map(encode).collect()
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, SockFilter, Socket, Type};

    use super::program;

    /// Has the kernel run the filter on a frame. On a socket, the verdict is the number of bytes that are kept.
    fn passes(ether_type: u16, packet: &[u8]) -> bool {
        let decode = |[a, b, yes, no, operand @ ..]: [u8; 8]| {
            let code = u16::from_ne_bytes([a, b]);
            SockFilter::new(code, yes, no, u32::from_ne_bytes(operand))
        };
        let program: Vec<_> = program().into_iter().map(decode).collect();
        let (sender, mut receiver) = Socket::pair(Domain::UNIX, Type::DGRAM, None).unwrap();
        receiver.attach_filter(&program).unwrap();
        receiver.set_nonblocking(true).unwrap();
        let frame = [&[0; 12][..], &ether_type.to_be_bytes(), packet, &[0; 32]].concat();
        sender.send(&frame).unwrap();
        std::io::Read::read(&mut receiver, &mut [0; 256]).unwrap() == frame.len()
    }

    fn ipv4_passes(protocol: u8, payload: &[u8]) -> bool {
        // The header has one word of options.
        let mut header = [0; 24];
        (header[0], header[9]) = (0x46, protocol);
        passes(0x0800, &[&header, payload].concat())
    }

    fn ipv6_passes(protocol: u8, payload: &[u8]) -> bool {
        let mut header = [0; 40];
        (header[0], header[6]) = (0x60, protocol);
        passes(0x86dd, &[&header, payload].concat())
    }

    #[test]
    fn only_what_roce_needs_reaches_the_host() {
        let (roce, other) = ([0, 0, 0x12, 0xb7], [0x12, 0xb7, 0, 80]);
        for passes in [ipv4_passes, ipv6_passes] {
            assert!(passes(17, &roce));
            assert!(!passes(17, &other));
            assert!(!passes(6, &roce));
        }
        assert!(passes(0x0806, &[]), "ARP");
        assert!(!ipv4_passes(1, &[8]) && !ipv6_passes(58, &[128]), "ping");
        assert!(ipv6_passes(58, &[135]) && ipv6_passes(58, &[136]));
    }

    #[test]
    fn multicast_queries_reach_the_host() {
        assert!(ipv4_passes(2, &[0x11]));
        let after_options =
            |protocol, first| ipv6_passes(0, &[protocol, 0, 5, 2, 0, 0, 1, 0, first]);
        assert!(after_options(58, 130));
        assert!(!after_options(58, 128) && !after_options(6, 130));
    }
}
