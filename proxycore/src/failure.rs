//! The ways in which a request can fail: by the kernel's answer, or by the proxy's refusal.

use std::fmt;

/// A positive error number. It is not an enum, because drivers return numbers that no libc names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Errno(pub i32);

/// Defines a constant of [`Errno`] for each of libc's names.
macro_rules! errnos {
    ($($name:ident)*) => {
        impl Errno {
            $(
                #[doc = concat!("The error number `", stringify!($name), "`.")]
                pub const $name: Errno = Errno(libc::$name);
            )*
        }
    };
}

errnos! {
    EACCES EAGAIN EBADF EBUSY EFAULT EINTR EINVAL EIO EMFILE ENODATA ENOBUFS ENODEV ENOENT ENOMEM
    ENOSPC ENOSYS ENOTTY ENXIO EOPNOTSUPP EPERM EPROTONOSUPPORT ESRCH
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match nix::errno::Errno::from_raw(self.0) {
            nix::errno::Errno::UnknownErrno => write!(f, "errno {}", self.0),
            known => write!(f, "{known:?}"),
        }
    }
}

impl fmt::Debug for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<std::io::Error> for Errno {
    fn from(error: std::io::Error) -> Errno {
        error.raw_os_error().map_or(Errno::EIO, Errno)
    }
}

/// An error for the caller, with the proxy's explanation of it for the operator.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{errno} ({reason})")]
pub struct Refusal {
    /// The error number that the caller gets.
    pub errno: Errno,
    /// The cause, and where possible the fix, for the log.
    pub reason: String,
}

/// Something that the preload, our library in the sandbox's processes, must supply before it
/// repeats a request. The request has had no effect yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// The same request, by a way that shows who makes it.
    Caller,
    /// A delegate: a task that shares the caller's address space, and makes calls for it.
    Delegate,
    /// A socket over which a new descriptor can be sent.
    FdSocket,
    /// An ioctl from the caller's address space, which must come before the proxy follows pointers
    /// in a `write`. A set-uid program could otherwise be tricked into writing a request, by being
    /// given the file as its standard error.
    Attachment,
    /// Under gVisor, copies of the memory that the request points to, or an access to the pages to
    /// be pinned, so that the host has them mapped.
    Memory,
    /// A short wait. The caller's cgroup is being frozen: its delegate already is, and the caller
    /// cannot be until it has a reply.
    Later,
}

/// Why a request did not succeed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    /// The kernel's error, passed on.
    #[error("{0}")]
    Kernel(Errno),
    /// The kernel's error, with a cause that the proxy knows and the error number does not tell.
    #[error("{0}")]
    Explained(Refusal),
    /// The proxy refused the request.
    #[error("{0}")]
    Refused(Refusal),
    /// The request is to be repeated once the preload has supplied something.
    #[error("needs {0:?}")]
    Needs(Need),
    /// The call was started, but its result never came. It may have taken effect.
    #[error("{0}")]
    Lost(Refusal),
}

impl Failure {
    /// Makes a [`Failure::Refused`].
    pub fn refused(errno: Errno, reason: impl Into<String>) -> Failure {
        Failure::Refused(Refusal {
            errno,
            reason: reason.into(),
        })
    }

    /// Makes a [`Failure::Explained`].
    pub fn explained(errno: Errno, reason: String) -> Failure {
        Failure::Explained(Refusal { errno, reason })
    }

    /// Makes a [`Failure::Refused`] with EINVAL.
    pub fn invalid(reason: impl Into<String>) -> Failure {
        Failure::refused(Errno::EINVAL, reason)
    }

    /// Whether the kernel may have made or changed an object despite the failure. That is so after
    /// a lost result, and after EFAULT: the kernel commits before its last write to the outputs,
    /// and the program can unmap those.
    pub fn may_have_committed(&self) -> bool {
        match self {
            Failure::Kernel(errno) | Failure::Explained(Refusal { errno, .. }) => {
                *errno == Errno::EFAULT
            }
            Failure::Lost(_) => true,
            Failure::Refused(_) | Failure::Needs(_) => false,
        }
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Failure {
        Failure::Kernel(errno)
    }
}
