//! Rules that several operations share. A method and the equivalent legacy command must have the
//! same ones, so that neither is a way round the other.
//!
//! A feature is a switch in the sandbox's policy. A field is its C name, offset and size in bytes.

use super::{Field, Payload, Role, Rule, When};
use crate::Errno;
use crate::policy::Feature;

/// `IB_UVERBS_ACCESS_ON_DEMAND`: the region's pages are faulted in as needed, and not pinned.
pub const ACCESS_ON_DEMAND: u64 = 1 << 6;

/// The access bits for which the kernel pins pages as writable: local write, remote write, remote
/// atomic and window binding.
pub const ACCESS_WRITABLE: u64 = 0b1_1011;

/// The access bits that are allowed. Bits 0 to 9 have a meaning today. Bits 20 to 29 are hints,
/// which a kernel may ignore.
pub(super) const ACCESS_KNOWN: u64 = 0x3ff | (0x3ff << 20);

/// The rules on the access flags of a region.
pub(super) const ACCESS: &[Rule] = &[
    Rule::refuse(When::AnyBit(!ACCESS_KNOWN), Errno::EINVAL),
    Rule::needs_feature(When::AnyBit(ACCESS_ON_DEMAND), Feature::OnDemandPaging),
];

const QPT_RAW_PACKET: u64 = 8;

/// The rules on a QP's type. The allowed ones are RC, UC, UD, raw packet, the two XRC types, and
/// the driver's own.
pub(super) const QP_TYPE: &[Rule] = &[
    Rule::one_of(&[2, 3, 4, QPT_RAW_PACKET, 9, 10, 0xff]),
    Rule::needs_feature(When::Equals(QPT_RAW_PACKET), Feature::RawPacket),
];

/// The rule for an attribute that may be sent only with the `raw_packet` feature.
pub(super) const RAW_PACKET: &[Rule] = &[Rule::needs_feature(When::Always, Feature::RawPacket)];

/// The rule for an attribute that may be sent only with the `dma_buf` feature.
pub(super) const DMA_BUF: &[Rule] = &[Rule::needs_feature(When::Always, Feature::DmaBuf)];

const BUFFER_TYPE_DMABUF: u32 = 0;
const BUFFER_TYPE_VA: u32 = 1;

/// The description of a buffer, which is either part of a dma-buf or the caller's memory.
/// `only_if(0, ..)` makes a field depend on `type`, at offset 0, and `only_bits(0)` allows only
/// zero.
pub(super) const BUFFER: Payload = Payload::of("ib_uverbs_buffer_desc", 32).with(&[
    Field::new("type", 0, 4).with_rules(&[
        Rule::one_of(&[BUFFER_TYPE_DMABUF as u64, BUFFER_TYPE_VA as u64]),
        Rule::needs_feature(When::Equals(BUFFER_TYPE_DMABUF as u64), Feature::DmaBuf),
    ]),
    Field::new("fd", 4, 4)
        .is(Role::Descriptor)
        .only_if(0, BUFFER_TYPE_DMABUF),
    Field::new("flags", 8, 4).with_rules(&[Rule::only_bits(0)]),
    Field::new("optional_flags", 12, 4).with_rules(&[Rule::only_bits(0)]),
    Field::new("addr", 16, 8)
        .is(Role::Address)
        .only_if(0, BUFFER_TYPE_VA),
    Field::new("length", 24, 8).is(Role::Length),
]);
