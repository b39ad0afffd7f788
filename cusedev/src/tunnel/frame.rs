//! Parses a frame of the tunnel (`abi::tunnel`): one call that a program under gVisor has written to a node.

use abi::cast::to_usize;
use abi::need;
use abi::tunnel::{FrameHeader, MAGIC, MAX_FRAME_LEN, MAX_REGIONS, MemoryRange, TunnelKey};
use proxycore::{Errno, Token};
use zerocopy::FromBytes;

/// A frame whose lengths have been checked. Its contents are still untrusted.
pub(super) struct ParsedFrame<'a> {
    /// The secret by which the sender names its address space.
    pub token: Token,
    pub frame: FrameHeader,
    /// The copies of the program's memory, each with its address.
    copies: Vec<(u64, &'a [u8])>,
}

impl ParsedFrame<'_> {
    /// Returns the `len` bytes at `address` in the program, if one of the copies holds all of them.
    pub fn copy_of(&self, address: u64, len: usize) -> Option<&[u8]> {
        self.copies.iter().find_map(|(start, bytes)| {
            bytes
                .get(usize::try_from(address.checked_sub(*start)?).ok()?..)?
                .get(..len)
        })
    }
}

/// Parses the bytes of a `write`. Fails with `need::FRAME` if they do not start as a frame does.
pub(super) fn parse(bytes: &[u8]) -> Result<ParsedFrame<'_>, Errno> {
    let key = TunnelKey::read_from_prefix(bytes)
        .ok()
        .filter(|(key, _)| key.magic == MAGIC);
    let (TunnelKey { token, .. }, rest) = key.ok_or(Errno(need::FRAME))?;
    let (frame, rest) = FrameHeader::read_from_prefix(rest).map_err(|_| Errno::EINVAL)?;
    if frame.regions as usize > MAX_REGIONS || bytes.len() > MAX_FRAME_LEN {
        return Err(Errno::EINVAL);
    }
    let (mut regions, mut rest) = rest
        .split_at_checked(frame.regions as usize * size_of::<MemoryRange>())
        .ok_or(Errno::EINVAL)?;
    let mut copies = Vec::new();
    while let Ok((region, others)) = MemoryRange::read_from_prefix(regions) {
        // Bytes are missing if gVisor cut the write short, which it does at the first address that it cannot read.
        let (copy, after) = rest
            .split_at_checked(to_usize(region.length))
            .ok_or(Errno::EFAULT)?;
        copies.push((region.address, copy));
        (regions, rest) = (others, after);
    }
    match rest.is_empty() {
        true => Ok(ParsedFrame {
            token,
            frame,
            copies,
        }),
        false => Err(Errno::EINVAL),
    }
}
