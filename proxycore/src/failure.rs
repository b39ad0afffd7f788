//! The ways in which a call ends without success.

use std::fmt;

/// A positive error number. Not an enum, because drivers leak numbers that no libc names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Errno(pub i32);

macro_rules! errnos {
    ($($name:ident)*) => {
        impl Errno {
            $(pub const $name: Errno = Errno(libc::$name);)*
        }
    };
}

errnos! {
    EACCES EADDRNOTAVAIL EAGAIN EBADF EBUSY EFAULT EINTR EINVAL EIO EMFILE ENODATA ENOBUFS ENODEV ENOENT ENOMEM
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

/// The proxy's own "no": what the caller gets, and what the operator reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub errno: Errno,
    pub reason: String,
}

/// Something that the preload must supply before it repeats the call. Nothing has happened yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// A task that shares the caller's address space.
    Delegate,
    /// A socket over which a new descriptor can be sent.
    FdSocket,
    /// An ioctl from this address space, before pointers in a `write` are followed.
    Attachment,
    /// In the tunnel, copies of the memory that the request points to, or a touch of the pages to be pinned.
    Memory,
    /// A moment's wait. The caller's delegate is frozen, and the caller cannot freeze until it has an answer.
    Later,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The kernel's answer, passed on.
    Kernel(Errno),
    /// The kernel's answer, with a cause that the proxy knows and the error number does not tell.
    Explained(Refusal),
    Refused(Refusal),
    Needs(Need),
    /// The call was started, and its result never came. It may have taken effect.
    Lost(Refusal),
}

impl Failure {
    pub fn refused(errno: Errno, reason: impl Into<String>) -> Failure {
        Failure::Refused(Refusal {
            errno,
            reason: reason.into(),
        })
    }

    pub fn explained(errno: Errno, reason: String) -> Failure {
        Failure::Explained(Refusal { errno, reason })
    }

    pub fn invalid(reason: impl Into<String>) -> Failure {
        Failure::refused(Errno::EINVAL, reason)
    }

    /// Whether the kernel may have made an object all the same. It commits before its last write to
    /// memory that the tenant can take away.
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

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Failure::Kernel(errno) => write!(f, "{errno}"),
            Failure::Explained(refusal) | Failure::Refused(refusal) | Failure::Lost(refusal) => {
                write!(f, "{} ({})", refusal.errno, refusal.reason)
            }
            Failure::Needs(need) => write!(f, "needs {need:?}"),
        }
    }
}
