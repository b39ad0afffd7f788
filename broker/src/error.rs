//! The ways in which a request to the broker can fail.

use std::io;

/// Why the broker did not carry out a request. A delegate is a task that makes system calls for the broker. It
/// ends after any failure of a request to it, except where that says otherwise.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// One of the broker's own system calls failed with this errno.
    Kernel(i32),
    /// The request was refused, with an errno for the sandbox and a reason for the log.
    Refused(i32, String),
    /// The delegate is frozen, and has not begun the call. It takes further requests.
    Frozen,
    /// The delegate lacks the caller's memory or credentials. It takes further requests.
    Unfit,
    /// The delegate ended before it began the call.
    Ended,
    /// The delegate has ended, or did not stop as it should. The call may have taken effect.
    Lost,
}

impl Error {
    /// Makes an [`Error::Refused`].
    pub(crate) fn refused(errno: i32, reason: impl Into<String>) -> Error {
        Error::Refused(errno, reason.into())
    }

    /// The refusal for a delegate that the kernel would not clone.
    pub fn cannot_clone(errno: i32) -> Error {
        let reason = format!(
            "cannot clone a delegate ({:?}); a process needs room for two more tasks, so raise the sandbox's \
             limit on them (pids.max, or `ulimit -u`)",
            nix::errno::Errno::from_raw(errno)
        );
        Error::Refused(errno, reason)
    }

    /// The refusal of a request that is malformed, or is not one for this kind of channel or sandbox.
    pub(crate) fn invalid() -> Error {
        Error::refused(libc::EINVAL, "the broker does not take this request")
    }

    /// Returns a `map_err` function for a step that should have worked. `action` completes "the broker cannot".
    pub(crate) fn cannot<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Error {
        move |error| {
            Error::refused(
                libc::EIO,
                format!("the broker cannot {action}: {}", error.into()),
            )
        }
    }
}

impl<E: Into<io::Error>> From<E> for Error {
    fn from(error: E) -> Error {
        let error = error.into();
        match error.raw_os_error() {
            Some(errno) => Error::Kernel(errno),
            None => Error::refused(libc::EIO, error.to_string()),
        }
    }
}
