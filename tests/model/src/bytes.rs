//! Reads and builds kernel structs by offset and size. The model uses no struct definitions of the proxy's, so
//! that a mistake in those cannot hide in both.

/// Reads a little-endian number of `size` bytes at `offset`. Bytes past the end count as zeros.
pub fn field(bytes: &[u8], offset: usize, size: usize) -> u64 {
    let present = bytes.iter().skip(offset).take(size);
    present
        .rev()
        .fold(0, |value, byte| (value << 8) | u64::from(*byte))
}

/// Returns `len` zero bytes with these little-endian fields set, each given as (offset, size, value).
pub fn build_struct(len: usize, fields: &[(usize, usize, u64)]) -> Vec<u8> {
    let mut bytes = vec![0; len];
    for (offset, size, value) in fields {
        bytes[*offset..][..*size].copy_from_slice(&value.to_le_bytes()[..*size]);
    }
    bytes
}

/// Reads a big-endian number of `size` bytes at `offset`, as in mlx5's firmware commands.
pub fn big_endian(bytes: &[u8], offset: usize, size: usize) -> u64 {
    bytes
        .iter()
        .skip(offset)
        .take(size)
        .fold(0, |value, byte| (value << 8) | u64::from(*byte))
}
