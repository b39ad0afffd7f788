//! A userfaultfd that reports when registered memory is unmapped, and holds the unmapper until the report is read.
//!
//! Ranges are registered for write protection, and nothing is ever protected, so no page fault is reported.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::{
    UFFD_API, UFFD_FEATURE_EVENT_UNMAP, UFFD_FEATURE_WP_HUGETLBFS_SHMEM, UFFD_USER_MODE_ONLY,
    UFFDIO_REGISTER_MODE_WP, uffd_msg, uffdio_api, uffdio_continue, uffdio_range, uffdio_register,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER};

use super::check;

/// The argument of `userfaultfd`. With these flags it needs no privilege.
pub const FLAGS: u64 = (libc::O_NONBLOCK | libc::O_CLOEXEC) as u64 | UFFD_USER_MODE_ONLY as u64;

pub struct Userfault(pub OwnedFd);

impl Userfault {
    /// Fails if this kernel cannot watch shared memory, as none before Linux 5.19 can.
    pub fn probe() -> io::Result<()> {
        // SAFETY: it takes no pointer, and returns a new descriptor.
        let file = unsafe {
            OwnedFd::from_raw_fd(check(libc::syscall(libc::SYS_userfaultfd, FLAGS))? as i32)
        };
        Userfault(file).enable()
    }

    /// Must be called once for each file, before anything else.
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
    /// `UFFDIO_CONTINUE` checks just that before it starts. All it then does is map pages as a fault would.
    pub fn covers(&self, pages: &Range<u64>) -> bool {
        let mut request = uffdio_continue {
            range: range(pages),
            mode: 0,
            mapped: 0,
        };
        // SAFETY: the request takes this struct, and changes no memory of ours.
        let _ = unsafe { self.ioctl(UFFDIO_CONTINUE, &mut request) };
        // The first page was mapped already, or has not been allocated.
        request.mapped > 0 || matches!(-request.mapped as i32, libc::EEXIST | libc::EFAULT)
    }

    /// Reads the waiting report, which lets the unmapper go on.
    pub fn release(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; size_of::<uffd_msg>()]);
    }

    /// # Safety
    /// `argument` must be of the type that the request takes.
    unsafe fn ioctl<T>(&self, request: u32, argument: &mut T) -> io::Result<()> {
        // SAFETY: the caller's promise.
        check(unsafe {
            libc::syscall(
                libc::SYS_ioctl,
                self.0.as_raw_fd(),
                request,
                &raw mut *argument,
            )
        })
        .map(drop)
    }
}

impl AsFd for Userfault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn range(pages: &Range<u64>) -> uffdio_range {
    uffdio_range {
        start: pages.start,
        len: pages.end - pages.start,
    }
}
