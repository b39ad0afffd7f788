//! How a window, the memory from which the kernel reads a delegate's calls, is kept in place, and so where it may lie.

use common::low_addresses;
use proxycore::{Errno, Failure, MmapArgs};

use super::WINDOW_SIZE;

/// The usual `vm.mmap_min_addr`, below which the kernel maps nothing.
const FIRST_LOW_WINDOW: u64 = 64 << 10;
/// How many windows fit at the low addresses.
const LOW_WINDOWS: u64 = (low_addresses::END - FIRST_LOW_WINDOW) / WINDOW_SIZE;

/// What keeps a sandbox from putting memory of its own in the place of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowGuard {
    /// The window is sealed with `mseal`.
    Mseal,
    /// The window lies at [low addresses](low_addresses), where the sandbox's seccomp filter lets it unmap nothing.
    LowAddresses,
    /// Nothing of ours: the policy waives the guard, or the sandbox is gVisor's, whose programs cannot reach a window.
    None,
}

impl WindowGuard {
    /// The addresses at which a window may lie under [`WindowGuard::LowAddresses`], in ascending order.
    pub fn low_windows() -> impl Iterator<Item = u64> {
        (0..LOW_WINDOWS).map(|index| FIRST_LOW_WINDOW + index * WINDOW_SIZE)
    }

    /// The refusal for a process in which none of [`WindowGuard::low_windows`] is free.
    pub(super) fn no_room() -> Failure {
        Failure::refused(
            Errno::ENOMEM,
            "this kernel has no mseal, so the proxy needs addresses below 2 MiB, and the program has none free; \
             link it as a position-independent executable, use Linux 6.10 or later, or put \
             `waive = [\"window_guard\"]` in the policy",
        )
    }

    /// Refuses a mapping of a device that could replace a low window. A delegate makes it, and its seccomp filter is
    /// suspended. This holds for a grant with no guard too, whose caller may have the windows of another grant.
    pub(super) fn check_mapping(self, mapping: &MmapArgs) -> Result<(), Failure> {
        let replaces = mapping.flags & libc::MAP_FIXED != 0;
        match self != WindowGuard::Mseal && replaces && mapping.address < low_addresses::END {
            true => Err(Failure::refused(
                Errno::EPERM,
                "a device cannot be mapped with MAP_FIXED below 2 MiB on a kernel without mseal",
            )),
            false => Ok(()),
        }
    }
}
