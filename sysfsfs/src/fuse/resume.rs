//! Starts a `fuser` session on a connection that an earlier server has initialized.
//!
//! `fuser` begins every session by reading an INIT request, and the kernel sends only one. So the session starts
//! on a file that holds such a request, and its descriptor is then replaced with the device.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use fuser::{Config, Filesystem, Session, SessionACL};
use rustix::fs::{MemfdFlags, memfd_create};

/// An INIT request of protocol 7.31 as 32-bit words. It offers no capability: none that the view asks for changes
/// the format of a message.
const INIT_REQUEST: [u32; 14] = {
    let (length, opcode, major, minor) = (56, 26, 7, 31);
    [length, opcode, 1, 0, 0, 0, 0, 0, 0, 0, major, minor, 0, 0]
};

/// A memfd that holds [`INIT_REQUEST`], and takes the reply.
pub(super) struct RecordedInit(OwnedFd);

impl RecordedInit {
    /// Creates the file.
    pub fn new() -> io::Result<Self> {
        let file = File::from(memfd_create("rdmaproxy-init", MemfdFlags::CLOEXEC)?);
        file.write_all_at(INIT_REQUEST.map(u32::to_ne_bytes).as_flattened(), 0)?;
        Ok(Self(file.into()))
    }

    /// Returns a session that serves `filesystem` on `device`, and expects no INIT there.
    #[allow(unsafe_code)]
    pub fn resume<F: Filesystem>(self, filesystem: F, device: OwnedFd) -> io::Result<Session<F>> {
        let session = Session::from_fd(filesystem, self.0, SessionACL::All, Config::default())?;
        let replaced = session.as_fd().as_raw_fd();
        // SAFETY: both descriptors are open. The session still owns its number, and does not use it meanwhile.
        match unsafe { libc::dup3(device.as_raw_fd(), replaced, libc::O_CLOEXEC) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(session),
        }
    }
}

impl AsFd for RecordedInit {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
