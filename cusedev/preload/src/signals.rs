//! A CUSE reply cannot ask the kernel to restart a call, so a wait for an rdma_cm event ends with EINTR on
//! any signal, even on Ctrl-Z.

use crate::sys::{self, number};

/// SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV and SIGSYS. They do not come to a thread that waits.
const FAULTS: [usize; 7] = [4, 5, 6, 7, 8, 11, 31];

/// Whether the kernel would have restarted the call, whichever signal it was.
pub fn all_restart() -> bool {
    const SIG_IGN: usize = 1;
    const SA_RESTART: usize = 0x1000_0000;
    (1..=64)
        .filter(|signal| !FAULTS.contains(signal))
        .all(|signal| {
            // The handler, the flags, the restorer and the mask.
            let mut action = [0; 4];
            // SAFETY: the kernel writes its `struct sigaction`, which has these four words.
            let _ =
                unsafe { sys::call(number::SIGACTION, [signal, 0, &raw mut action as usize, 8]) };
            action[0] <= SIG_IGN || action[1] & SA_RESTART != 0
        })
}
