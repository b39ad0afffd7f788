//! A traffic control (tc) ingress filter that drops a network interface's IP packets before the host's network stack
//! sees them, except those that RoCE needs: neighbour discovery, and RoCE v2 itself. Frames that are not IP, such as
//! ARP, pass.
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
    const IPV6: u8 = 7;
    const ICMPV6: u8 = 12;
    const PASS: u8 = 16;
    const DROP: u8 = 17;

    let plain = |code: u32, operand: u32| (code, operand, None);
    let byte = |offset| plain(BPF_LD | BPF_B | BPF_ABS, offset);
    let half = |offset| plain(BPF_LD | BPF_H | BPF_ABS, offset);
    let if_equal = |value: u32, yes: u8, no: u8| (BPF_JMP | BPF_JEQ, value, Some([yes, no]));
    let (udp, icmpv6) = (
        libc::IPPROTO_UDP.cast_unsigned(),
        libc::IPPROTO_ICMPV6.cast_unsigned(),
    );
    let instructions = [
        // Load the EtherType. An IPv4 packet passes if it is UDP to RoCE's port. Its protocol is at byte 9. `BPF_MSH`
        // loads its header's length, and the destination port is 2 bytes past that header.
        half(12),
        if_equal(libc::ETH_P_IP.cast_unsigned(), 2, IPV6),
        byte(IP + 9),
        if_equal(udp, 4, DROP),
        plain(BPF_LDX | BPF_B | BPF_MSH, IP),
        plain(BPF_LD | BPF_H | BPF_IND, IP + 2),
        if_equal(ROCE_V2_PORT, PASS, DROP),
        // IPV6: a frame that is neither IPv4 nor IPv6 passes, as ARP and RoCE v1 must. So does UDP to RoCE's port. The
        // protocol ("next header") is at byte 6.
        if_equal(libc::ETH_P_IPV6.cast_unsigned(), 8, PASS),
        byte(IP + 6),
        if_equal(udp, 10, ICMPV6),
        half(IPV6_PAYLOAD + 2),
        if_equal(ROCE_V2_PORT, PASS, DROP),
        // ICMPV6: neighbour discovery passes.
        if_equal(icmpv6, 13, DROP),
        byte(IPV6_PAYLOAD),
        if_equal(NEIGHBOUR_SOLICITATION, PASS, 15),
        if_equal(NEIGHBOUR_ADVERTISEMENT, PASS, DROP),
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
