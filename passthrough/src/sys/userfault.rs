//! A userfaultfd that reports when registered memory is unmapped, and blocks the unmapping task until the
//! report has been read.
//!
//! Ranges are registered for write protection, but nothing is ever protected, so no page fault is reported.
//! All ranges are addresses of the process that created the file.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use abi::cast::low_u32;
use linux_raw_sys::general::{
    UFFD_API, UFFD_FEATURE_EVENT_UNMAP, UFFD_FEATURE_WP_HUGETLBFS_SHMEM, UFFD_USER_MODE_ONLY,
    UFFDIO_REGISTER_MODE_WP, uffd_msg, uffdio_api, uffdio_continue, uffdio_range, uffdio_register,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER};

use super::{check, word};

/// The argument of `userfaultfd`. With these flags the call needs no privilege.
const FLAGS: u64 = (libc::O_NONBLOCK | libc::O_CLOEXEC) as u64 | UFFD_USER_MODE_ONLY as u64;

/// An open userfaultfd.
pub struct Userfault(pub OwnedFd);

impl Userfault {
    /// Fails if this kernel cannot watch shared memory, as none before Linux 5.19 can.
    pub fn probe() -> io::Result<()> {
        // SAFETY: the call takes no pointer.
        let number = check(unsafe { libc::syscall(libc::SYS_userfaultfd, FLAGS) })?;
        // SAFETY: the descriptor is new, and has no other owner.
        let file = unsafe { OwnedFd::from_raw_fd(low_u32(word(number)).cast_signed()) };
        Userfault(file).enable()
    }

    /// Turns on reports of unmapping. This must be the first request on each file, and is made only once.
    pub fn enable(&self) -> io::Result<()> {
        let mut api = uffdio_api {
            api: UFFD_API.into(),
            features: (UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_WP_HUGETLBFS_SHMEM).into(),
            ioctls: 0,
        };
        // SAFETY: the request takes this struct.
        unsafe { self.ioctl(UFFDIO_API, &mut api) }
    }

    /// Registers the mappings in a range. The kernel skips any hole without saying so.
    pub fn register(&self, pages: &Range<u64>) -> io::Result<()> {
        let mut register = uffdio_register {
            range: range(pages),
            mode: UFFDIO_REGISTER_MODE_WP.into(),
            ioctls: 0,
        };
        // SAFETY: the request takes this struct, and changes no memory of ours.
        unsafe { self.ioctl(UFFDIO_REGISTER, &mut register) }
    }

    /// Whether the range lies in one registered mapping, and no report is waiting.
    ///
    /// `UFFDIO_CONTINUE` checks exactly that before it starts. It then only maps pages, as a fault would.
    pub fn covers(&self, pages: &Range<u64>) -> bool {
        let mut request = uffdio_continue {
            range: range(pages),
            mode: 0,
            mapped: 0,
        };
        // SAFETY: the request takes this struct, and changes no memory of ours.
        let _ = unsafe { self.ioctl(UFFDIO_CONTINUE, &mut request) };
        // These errors come after the check: the first page was mapped already, or has not been allocated.
        let errno = i32::try_from(-request.mapped);
        request.mapped > 0 || matches!(errno, Ok(libc::EEXIST | libc::EFAULT))
    }

    /// Reads the waiting report, which lets the unmapping task go on.
    pub fn acknowledge(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; size_of::<uffd_msg>()]);
    }

    /// Makes one request on the file.
    ///
    /// # Safety
    /// `argument` must be of the type that the request takes.
    unsafe fn ioctl<T>(&self, request: u32, argument: &mut T) -> io::Result<()> {
        let (file, argument) = (self.0.as_raw_fd(), &raw mut *argument);
        // SAFETY: the caller vouches for the argument's type.
        check(unsafe { libc::syscall(libc::SYS_ioctl, file, request, argument) }).map(drop)
    }
}

fn range(pages: &Range<u64>) -> uffdio_range {
    uffdio_range {
        start: pages.start,
        len: pages.end - pages.start,
    }
}
