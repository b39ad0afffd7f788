//! A FUSE connection that outlives the processes that serve it. One process keeps the [`Connection`], and gives
//! each server in turn an [`Endpoint`].

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::ioctl::{Opcode, Setter, ioctl, opcode};

use super::resume::RecordedInit;
use super::state::StateFile;

const FUSE_DEV_IOC_CLONE: Opcode = opcode::read::<u32>(229, 0);
/// How many file handles each server has to itself: years' worth at any rate of `open`.
const HANDLES_PER_SERVER: u64 = 1 << 44;

/// The mounted file system of a view (a filtered sysfs), and all that must outlive one of its servers.
///
/// While there is no server, requests wait for the next. Once this and all endpoints are dropped, they fail.
pub struct Connection {
    /// The descriptor that was mounted. It is never read, and only keeps the connection up.
    device: OwnedFd,
    state: StateFile,
    mounted: SystemTime,
    next_first_handle: AtomicU64,
}

/// One server's access to a [`Connection`], for [`serve`](crate::serve).
///
/// The requests that a server had read when it died fail with ECONNABORTED once its endpoint is closed in every
/// process. So whoever forks a server must then drop its own copy.
pub struct Endpoint {
    /// A clone of the connection's descriptor, with its own list of requests that await a reply.
    pub(super) device: OwnedFd,
    /// The inode table, and whether the connection is initialized.
    pub(super) state: StateFile,
    /// What stands in for the kernel's INIT request if an earlier server has read that.
    pub(super) init: RecordedInit,
    /// The timestamp of every file.
    pub(super) mounted: SystemTime,
    /// The first of the file handles that no other server gives out.
    pub(super) first_handle: u64,
}

impl Connection {
    /// Takes over `device`, a `/dev/fuse` descriptor that the caller has mounted with `ro`, `allow_other` and
    /// `default_permissions`, and has not read. The mount's root is `/sys` itself. Readers are identified by their
    /// ids in the pid namespace that opened and mounted it.
    pub fn new(device: OwnedFd) -> io::Result<Self> {
        Ok(Self {
            device,
            state: StateFile::new()?,
            mounted: SystemTime::now(),
            next_first_handle: AtomicU64::new(0),
        })
    }

    /// Makes the endpoint for a new server, which must not start before the last one has ended. This opens
    /// `/dev/fuse`.
    pub fn endpoint(&self) -> io::Result<Endpoint> {
        let handles = &self.next_first_handle;
        Ok(Endpoint {
            device: clone_device(self.device.as_fd())?,
            state: self.state.try_clone()?,
            init: RecordedInit::new()?,
            mounted: self.mounted,
            first_handle: handles.fetch_add(HANDLES_PER_SERVER, Ordering::Relaxed),
        })
    }

    /// Whether the last mount is gone or the connection was aborted, so that no new server is needed.
    ///
    /// This does not wait, since every request would wake a process that waits on the device. Ask when a server
    /// has ended, which it does by itself in both cases.
    pub fn is_gone(&self) -> bool {
        let mut device = [PollFd::new(&self.device, PollFlags::empty())];
        let polled = rustix::io::retry_on_intr(|| poll(&mut device, Some(&Timespec::default())));
        polled.is_ok() && device[0].revents().contains(PollFlags::ERR)
    }
}

impl Endpoint {
    /// The descriptors that the server must keep open.
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.device.as_fd(), self.state.as_fd(), self.init.as_fd()]
    }
}

/// Opens `/dev/fuse` anew, and attaches it to the connection of `device`.
#[allow(unsafe_code)]
fn clone_device(device: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let clone = File::options().read(true).write(true).open("/dev/fuse")?;
    let number = device.as_raw_fd().cast_unsigned();
    // SAFETY: despite its direction bits, this request only reads a 32-bit descriptor number.
    unsafe { ioctl(&clone, Setter::<FUSE_DEV_IOC_CLONE, u32>::new(number)) }?;
    Ok(clone.into())
}
