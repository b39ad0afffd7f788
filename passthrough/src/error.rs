//! Converts the errors of system calls and of the broker into `proxycore`'s error types.

use std::io;

use broker::Error;
use proxycore::{Errno, Failure};

/// Returns a `map_err` function for a system call or a request to the broker that should have worked. The sandbox gets
/// `EIO`, and the log gets "the worker cannot `action`" with the cause. A refusal by the broker is passed on.
pub fn cannot<E: Into<Error>>(action: &'static str) -> impl Fn(E) -> Failure {
    move |error| match error.into() {
        Error::Refused(errno, reason) if errno != libc::EIO => {
            Failure::refused(Errno(errno), reason)
        }
        other => Failure::refused(
            Errno::EIO,
            format!("the worker cannot {action}: {}", to_io(other)),
        ),
    }
}

/// Converts the broker's error into std's.
pub fn to_io(error: Error) -> io::Error {
    match error {
        Error::Kernel(errno) => io::Error::from_raw_os_error(errno),
        Error::Refused(_, reason) => io::Error::other(reason),
        _ => io::Error::other("the broker has ended"),
    }
}

/// Converts rustix's error number into `proxycore`'s.
pub fn errno_of(error: rustix::io::Errno) -> Errno {
    Errno(error.raw_os_error())
}
