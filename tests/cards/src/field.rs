//! Fields of a card's structures.

use std::ops::Range;

/// A run of bits. They are counted from the first byte: from its most significant bit in a big-endian structure, and
/// from its least significant bit in a little-endian one.
///
/// The guest chooses how long most structures are. So bytes past the end read as zero, and are not written.
#[derive(Clone, Copy)]
pub struct Field {
    offset: usize,
    width: usize,
    is_little_endian: bool,
}

impl Field {
    /// A big-endian field of `width` bits. A width of 0 is an array that runs to the end of its structure.
    pub const fn new(offset: usize, width: usize) -> Self {
        Self {
            offset,
            width,
            is_little_endian: false,
        }
    }

    /// The same in a little-endian structure.
    pub const fn little_endian(offset: usize, width: usize) -> Self {
        Self {
            offset,
            width,
            is_little_endian: true,
        }
    }

    /// This field of a structure that is itself the field `outer`.
    pub const fn within(self, outer: Self) -> Self {
        Self {
            offset: outer.offset + self.offset,
            ..self
        }
    }

    fn range(self) -> Range<usize> {
        self.offset / 8..(self.offset + self.width).div_ceil(8)
    }

    fn clamped(self, length: usize) -> Range<usize> {
        let Range { start, end } = self.range();
        start.min(length)..if self.width == 0 {
            length
        } else {
            end.min(length)
        }
    }

    /// The bytes around a field of up to 64 bits as one number, the field's mask in that, and the mask's shift.
    fn window(self, data: &[u8]) -> (u128, u128, usize) {
        let bytes = self
            .range()
            .map(|index| data.get(index).copied().unwrap_or(0));
        let append = |window, byte| window << 8 | u128::from(byte);
        let (window, shift) = if self.is_little_endian {
            (bytes.rfold(0, append), self.offset % 8)
        } else {
            (
                bytes.fold(0, append),
                self.range().end * 8 - self.offset - self.width,
            )
        };
        (window, ((1 << self.width) - 1) << shift, shift)
    }

    /// The value of a field of up to 64 bits.
    pub fn get(self, data: &[u8]) -> u64 {
        let (window, mask, shift) = self.window(data);
        u64::try_from((window & mask) >> shift).unwrap_or(u64::MAX)
    }

    /// Whether the field is not zero.
    pub fn is_set(self, data: &[u8]) -> bool {
        self.get(data) != 0
    }

    /// Stores as many of the low bits of `value` as the field has. The card's counters wrap in this way.
    pub fn set(self, data: &mut [u8], value: u64) {
        let (window, mask, shift) = self.window(data);
        let mut bytes = (window & !mask | u128::from(value) << shift & mask).to_le_bytes();
        let bytes = &mut bytes[..self.range().len()];
        if !self.is_little_endian {
            bytes.reverse();
        }
        self.put(data, bytes);
    }

    /// The bytes of a nested structure or an array.
    pub fn bytes(self, data: &[u8]) -> &[u8] {
        &data[self.clamped(data.len())]
    }

    /// Stores the first bytes of a nested structure or an array.
    pub fn put(self, data: &mut [u8], bytes: &[u8]) {
        let range = self.clamped(data.len());
        for (byte, value) in data[range].iter_mut().zip(bytes) {
            *byte = *value;
        }
    }

    /// A blank structure of the size of this field.
    pub fn zeros(self) -> Vec<u8> {
        vec![0; self.range().len()]
    }

    /// A structure that is blank up to this array, which holds `bytes`.
    pub fn ending_in(self, bytes: &[u8]) -> Vec<u8> {
        [&vec![0; self.range().start], bytes].concat()
    }

    /// Copies the field between two structures of the same kind.
    pub fn copy(self, from: &[u8], to: &mut [u8]) {
        if self.width > 64 {
            self.put(to, self.bytes(from));
        } else {
            self.set(to, self.get(from));
        }
    }
}

/// Sets several fields.
pub fn fill(data: &mut [u8], values: &[(Field, u64)]) {
    for &(field, value) in values {
        field.set(data, value);
    }
}

/// Declares a module for each structure, with a [`Field`] for each `NAME = offset, width;`. Both are in bits. The
/// structures are big-endian, unless `little_endian:` comes first.
macro_rules! layouts {
    ($order:ident: $($(#[$doc:meta])* $layout:ident { $($name:ident = $offset:expr, $width:expr;)* })*) => {$(
        $(#[$doc])*
        pub mod $layout {
            use crate::field::Field;
            $(
                #[doc = concat!("The field `", stringify!($name), "`.")]
                pub const $name: Field = Field::$order($offset, $width);
            )*
        }
    )*};
    ($($layouts:tt)*) => { $crate::field::layouts! { new: $($layouts)* } };
}
pub(crate) use layouts;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_leaves_its_neighbours_alone() {
        let (field, mut data) = (Field::new(6, 12), [0xff; 4]);
        field.set(&mut data, 0xf801);
        assert_eq!(data, [0xfe, 0x00, 0x7f, 0xff]);
        assert_eq!(field.get(&data), 0x801);
    }

    #[test]
    fn a_little_endian_field_starts_at_the_low_bits() {
        let (field, mut data) = (Field::little_endian(6, 12), [0xff; 4]);
        field.set(&mut data, 0xf801);
        assert_eq!(data, [0x7f, 0x00, 0xfe, 0xff]);
        assert_eq!(field.get(&data), 0x801);
    }

    #[test]
    fn a_short_structure_is_padded() {
        let (field, mut data) = (Field::new(8, 64), [1, 2]);
        assert_eq!(field.get(&data), 2 << 56);
        field.set(&mut data, u64::MAX);
        assert_eq!(data, [1, 0xff]);
        assert!(Field::new(64, 0).bytes(&data).is_empty());
    }
}
