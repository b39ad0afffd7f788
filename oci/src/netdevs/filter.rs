//! A tc filter that lets the host's network stack receive only what RoCE needs: ARP, neighbour discovery, and
//! RoCE's own packets.
//!
//! A gVisor sandbox reads a link through a packet socket, which gets each packet before the filter does. If the
//! host has the same address and saw the sandbox's TCP too, it would reset every connection.

use futures_util::StreamExt;
use libc::{BPF_ABS, BPF_B, BPF_H, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET};
use rtnetlink::packet_core::{
    DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::packet_route::tc::{TcAttribute, TcHandle, TcMessage, TcOption};

use super::link::{Network, unless_present};

/// Late, so that a network plugin's own filters see every packet first.
const PRIORITY: u32 = 0xfff0;
const ROCE_V2_PORT: u32 = 4791;
const NEIGHBOUR_SOLICITATION: u32 = 135;
const NEIGHBOUR_ADVERTISEMENT: u32 = 136;

/// From `pkt_cls.h`.
const TCA_BPF_OPS_LEN: u16 = 4;
const TCA_BPF_OPS: u16 = 5;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;
const TC_ACT_UNSPEC: u32 = u32::MAX;
const TC_ACT_SHOT: u32 = 2;

impl Network {
    /// Adds the filter to a link's ingress, under a handle of the caller's choice.
    pub async fn add_filter(&self, link: u32, handle: u32) -> anyhow::Result<()> {
        let qdisc = self.netlink.qdisc().add(link as i32).ingress();
        unless_present(qdisc.execute().await)?;
        let program = program();
        let length = (program.len() as u16).to_ne_bytes();
        let options = [
            (TCA_BPF_OPS_LEN, length.to_vec()),
            (TCA_BPF_OPS, program.concat()),
            (TCA_BPF_FLAGS, TCA_BPF_FLAG_ACT_DIRECT.to_ne_bytes().into()),
        ];
        let options = options.map(|(kind, value)| TcOption::Other(DefaultNla::new(kind, value)));
        let mut filter = identify(link, handle);
        filter.attributes.push(TcAttribute::Options(options.into()));
        self.request(RouteNetlinkMessage::NewTrafficFilter(filter), NLM_F_CREATE)
            .await
    }

    /// Removes the filter, if the link has it.
    pub async fn remove_filter(&self, link: u32, handle: u32) {
        let removal = RouteNetlinkMessage::DelTrafficFilter(identify(link, handle));
        let _ = self.request(removal, 0).await;
    }

    /// The library's own requests cannot name a BPF filter.
    async fn request(&self, message: RouteNetlinkMessage, flags: u16) -> anyhow::Result<()> {
        let mut message = NetlinkMessage::from(message);
        message.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
        let mut replies = self.netlink.clone().request(message)?;
        while let Some(reply) = replies.next().await {
            if let NetlinkPayload::Error(error) = reply.payload
                && error.code.is_some()
            {
                return Err(error.to_io().into());
            }
        }
        Ok(())
    }
}

fn identify(link: u32, handle: u32) -> TcMessage {
    let mut filter = TcMessage::with_index(link as i32);
    filter.header.handle = handle.into();
    filter.header.parent = TcHandle {
        major: 0xffff,
        minor: TcHandle::MIN_INGRESS,
    };
    filter.header.info = PRIORITY << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
    filter.attributes.push(TcAttribute::Kind("bpf".to_owned()));
    filter
}

/// In classic BPF, over an Ethernet frame. It drops IPv4 and IPv6 packets but for those named above.
fn program() -> Vec<[u8; 8]> {
    /// Where the IP header starts, and where IPv6's payload does.
    const IP: u32 = 14;
    const IPV6_PAYLOAD: u32 = IP + 40;
    /// The instructions that jumps lead to.
    const IPV6: u8 = 7;
    const ICMPV6: u8 = 12;
    const PASS: u8 = 16;
    const DROP: u8 = 17;

    let plain = |code: u32, operand: u32| (code, operand, None);
    let byte = |offset| plain(BPF_LD | BPF_B | BPF_ABS, offset);
    let half = |offset| plain(BPF_LD | BPF_H | BPF_ABS, offset);
    let if_equal = |value: u32, yes: u8, no: u8| (BPF_JMP | BPF_JEQ, value, Some([yes, no]));
    let (udp, icmpv6) = (libc::IPPROTO_UDP as u32, libc::IPPROTO_ICMPV6 as u32);
    let instructions = [
        half(12),
        if_equal(libc::ETH_P_IP as u32, 2, IPV6),
        byte(IP + 9),
        if_equal(udp, 4, DROP),
        plain(BPF_LDX | BPF_B | BPF_MSH, IP),
        plain(BPF_LD | BPF_H | BPF_IND, IP + 2),
        if_equal(ROCE_V2_PORT, PASS, DROP),
        // IPV6
        if_equal(libc::ETH_P_IPV6 as u32, 8, PASS),
        byte(IP + 6),
        if_equal(udp, 10, ICMPV6),
        half(IPV6_PAYLOAD + 2),
        if_equal(ROCE_V2_PORT, PASS, DROP),
        // ICMPV6
        if_equal(icmpv6, 13, DROP),
        byte(IPV6_PAYLOAD),
        if_equal(NEIGHBOUR_SOLICITATION, PASS, 15),
        if_equal(NEIGHBOUR_ADVERTISEMENT, PASS, DROP),
        // PASS and DROP
        plain(BPF_RET, TC_ACT_UNSPEC),
        plain(BPF_RET, TC_ACT_SHOT),
    ];
    let encode = |((code, operand, targets), next): ((u32, u32, Option<[u8; 2]>), u8)| {
        let [yes, no] = targets.map_or([0, 0], |targets| targets.map(|target| target - next));
        let ([a, b], [c, d, e, f]) = ((code as u16).to_ne_bytes(), operand.to_ne_bytes());
        [a, b, yes, no, c, d, e, f]
    };
    instructions.into_iter().zip(1..).map(encode).collect()
}
