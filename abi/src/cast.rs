//! Integer conversions that the cast lints cannot see to be harmless, or that drop bits on purpose.

#![allow(clippy::cast_possible_truncation)]

/// Converts a 64-bit number to `usize`. Nothing is lost, since only 64-bit targets are supported.
pub const fn to_usize(value: u64) -> usize {
    value as usize
}

/// The low 32 bits of a number, as the kernel takes them from a register or a wide field.
pub const fn low_u32(value: u64) -> u32 {
    value as u32
}

/// The low 16 bits of a number.
pub const fn low_u16(value: u64) -> u16 {
    value as u16
}
