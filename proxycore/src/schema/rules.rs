//! Rules that a method and its legacy twin share, so that neither is a way round the other.

use super::{Rule, When};
use crate::Errno;
use crate::policy::Feature;

/// `IB_UVERBS_ACCESS_ON_DEMAND`
pub const ACCESS_ON_DEMAND: u64 = 1 << 6;

/// The access bits for which the kernel pins pages as writable: local write, remote write, remote
/// atomic and window binding.
pub const ACCESS_WRITABLE: u64 = 0b1_1011;

/// Bits 0 to 9 have a meaning today. Bits 20 to 29 are hints, which a kernel may ignore.
const ACCESS_KNOWN: u64 = 0x3ff | (0x3ff << 20);

pub const ACCESS: &[Rule] = &[
    Rule::refuse(When::AnyBit(!ACCESS_KNOWN), Errno::EINVAL),
    Rule::needs(When::AnyBit(ACCESS_ON_DEMAND), Feature::OnDemandPaging),
];

const QPT_RAW_PACKET: u64 = 8;

/// RC, UC, UD, raw packet, the two XRC types, and the driver's own.
pub const QP_TYPE: &[Rule] = &[
    Rule::refuse(
        When::NoneOf(&[2, 3, 4, QPT_RAW_PACKET, 9, 10, 0xff]),
        Errno::EINVAL,
    ),
    Rule::needs(When::Equals(QPT_RAW_PACKET), Feature::RawPacket),
];

pub const RAW_PACKET: &[Rule] = &[Rule::needs(When::Always, Feature::RawPacket)];
