//! Converts the errors of system calls into `proxycore`'s error types.

use proxycore::{Errno, Failure};

/// Returns a `map_err` function for a system call that the worker (this process) makes for itself, and that should have
/// worked. The sandbox gets `EIO`, and the log gets "the worker cannot `action`" with the cause.
pub fn cannot<E: Into<std::io::Error>>(action: &'static str) -> impl Fn(E) -> Failure {
    move |error| {
        let reason = format!("the worker cannot {action}: {}", error.into());
        Failure::refused(Errno::EIO, reason)
    }
}

/// Converts rustix's error number into `proxycore`'s.
pub fn errno_of(error: rustix::io::Errno) -> Errno {
    Errno(error.raw_os_error())
}
