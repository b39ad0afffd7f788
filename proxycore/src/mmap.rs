use crate::{Errno, Failure};

/// The arguments of `mmap`, less the descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MmapArgs {
    pub address: u64,
    pub length: u64,
    pub protection: i32,
    pub flags: i32,
    pub offset: u64,
}

impl MmapArgs {
    pub(crate) fn check_flags(&self) -> Result<(), Failure> {
        const PLACEMENT: i32 = libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE;
        const HINTS: i32 = libc::MAP_LOCKED | libc::MAP_POPULATE | libc::MAP_NORESERVE;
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
