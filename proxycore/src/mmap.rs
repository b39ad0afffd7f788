//! A sandboxed program's request to map part of a device, and the checks on it that hold for every
//! driver.

use crate::{Errno, Failure};

/// The arguments of `mmap`, less the descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MmapArgs {
    /// Where to place the mapping: a hint, unless the flags fix it.
    pub address: u64,
    /// The length in bytes.
    pub length: u64,
    /// The `PROT_*` bits.
    pub protection: i32,
    /// The `MAP_*` bits.
    pub flags: i32,
    /// The offset in bytes, by which the driver knows what to map.
    pub offset: u64,
}

impl MmapArgs {
    /// Refuses any flag but those for sharing, placement and paging, and any protection but reading
    /// and writing. A bad flag is a malformed request (EINVAL), and another protection, such as
    /// `PROT_EXEC`, a forbidden one (EPERM).
    pub(crate) fn check_flags(&self) -> Result<(), Failure> {
        const PLACEMENT: i32 = libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE;
        const HINTS: i32 = libc::MAP_LOCKED | libc::MAP_POPULATE | libc::MAP_NORESERVE;
        // `MAP_SHARED_VALIDATE` is the bits of `MAP_SHARED` and `MAP_PRIVATE` together, so all
        // three pass. The driver decides about a private mapping, as it does without the proxy.
        if self.flags & !(libc::MAP_SHARED_VALIDATE | PLACEMENT | HINTS) != 0 {
            return Err(Failure::invalid(format!(
                "mapping flags {:#x} are not allowed",
                self.flags
            )));
        }
        if self.protection & !(libc::PROT_READ | libc::PROT_WRITE) != 0 {
            return Err(Failure::refused(
                Errno::EPERM,
                "a device may be mapped only for reading and writing",
            ));
        }
        Ok(())
    }
}
