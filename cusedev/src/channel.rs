//! Creates a CUSE character device, and reads and writes the messages of its connection to the kernel.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, IoSlice, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use abi::cast::low_u32;
use abi::{NODE_MAJOR, NODE_MINORS};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::{FromBytes, IntoBytes};

use crate::wire::{self, InHeader, InitOut, OutHeader};

/// The most bytes that one `read` or `write` request carries.
const MAX_WRITE: u32 = low_u32(abi::tunnel::MAX_LEN as u64);

/// The size of a buffer for requests. The kernel refuses a read with no room for the largest write and its headers.
pub(crate) const BUFFER_LEN: usize = MAX_WRITE as usize + 4096;

/// Why a CUSE device could not be created.
#[derive(Debug, thiserror::Error)]
pub enum CreateError {
    /// `/dev/cuse` does not exist, or has no driver.
    #[error("/dev/cuse is missing, because the cuse module is not loaded; run `modprobe cuse`")]
    NoModule,
    /// This process may not open `/dev/cuse`.
    #[error("no permission to open /dev/cuse; run as root, and in a container pass that device in")]
    NoPermission,
    /// Opening `/dev/cuse` or the handshake on it failed for another reason.
    #[error("cannot create a CUSE device: {0}")]
    Io(#[from] io::Error),
}

/// One open of `/dev/cuse`: the connection over which the kernel sends one character device's requests.
#[derive(Debug)]
pub struct CuseChannel {
    file: File,
    minor: u32,
}

impl CuseChannel {
    /// Creates a device with a free number. The kernel removes it when the channel is closed.
    pub fn create() -> Result<Arc<CuseChannel>, CreateError> {
        const ATTEMPTS: usize = 16;
        for _ in 0..ATTEMPTS {
            // The number is random, so that a node left by a server that has died is unlikely to lead to a later
            // server's device.
            let minor = NODE_MINORS.start
                + low_u32(RandomState::new().hash_one(0) % NODE_MINORS.len() as u64);
            if let Some(channel) = CuseChannel::create_as(minor)? {
                return Ok(channel);
            }
        }
        Err(io::Error::other("the kernel refused every device number; see its log").into())
    }

    /// Creates a device with this minor number. Returns `None` if the number is taken.
    pub fn create_as(minor: u32) -> Result<Option<Arc<CuseChannel>>, CreateError> {
        let channel = CuseChannel {
            file: open()?,
            minor,
        };
        Ok(channel.register()?.then(|| Arc::new(channel)))
    }

    /// Returns a channel over any file that keeps message boundaries, so that a test can play the kernel.
    pub fn over(file: File) -> Arc<CuseChannel> {
        Arc::new(CuseChannel { file, minor: 0 })
    }

    /// The device's minor number. Its major number is [`NODE_MAJOR`].
    pub fn minor(&self) -> u32 {
        self.minor
    }

    /// Answers `CUSE_INIT`, which creates the device. Returns false if the device number is taken.
    fn register(&self) -> io::Result<bool> {
        let mut buffer = vec![0; BUFFER_LEN];
        let len = self.read_request(&mut buffer)?.unwrap_or(0);
        let header = match InHeader::read_from_prefix(&buffer[..len]) {
            Ok((header, _)) if header.opcode == wire::CUSE_INIT => header,
            _ => return Err(io::Error::other("/dev/cuse does not speak CUSE")),
        };
        // `CUSE_UNRESTRICTED_IOCTL` is not set: its retries would cost a round trip for each level of pointers.
        let init = InitOut {
            // The version of the FUSE protocol, 7.31.
            major: 7,
            minor: 31,
            max_read: MAX_WRITE,
            max_write: MAX_WRITE,
            dev_major: NODE_MAJOR,
            dev_minor: self.minor,
            ..InitOut::default()
        };
        let name = format!("DEVNAME=rdmaproxy-{}\0", self.minor);
        self.send(header.unique, 0, [init.as_bytes(), name.as_bytes()])?;
        // The write succeeds even if the number is taken. The kernel then aborts the connection, which `poll` shows.
        let mut polled = [PollFd::new(&self.file, PollFlags::empty())];
        poll(&mut polled, Some(&Timespec::default()))?;
        Ok(!polled[0].revents().contains(PollFlags::ERR))
    }

    /// Reads one request and returns its length, or `None` if the file is non-blocking and has none.
    pub(crate) fn read_request(&self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        use rustix::io::Errno;
        loop {
            match rustix::io::read(&self.file, &mut *buffer) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(len) => return Ok(Some(len)),
                Err(Errno::AGAIN) => return Ok(None),
                // ENOENT means that the request was withdrawn while it was being read.
                Err(Errno::INTR | Errno::NOENT) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// Sends one message, whose body is in two parts: the reply to the request `unique`, or a notification if that is
    /// 0.
    pub(crate) fn send(
        &self,
        unique: u64,
        error: i32,
        [first, second]: [&[u8]; 2],
    ) -> io::Result<()> {
        let len = low_u32((size_of::<OutHeader>() + first.len() + second.len()) as u64);
        let header = OutHeader { len, error, unique };
        (&self.file)
            .write_vectored(&[header.as_bytes(), first, second].map(IoSlice::new))
            .map(drop)
    }
}

impl AsFd for CuseChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Opens `/dev/cuse`, and names the usual reasons for a failure.
fn open() -> Result<File, CreateError> {
    File::options()
        .read(true)
        .write(true)
        .open("/dev/cuse")
        .map_err(|error| match error.raw_os_error() {
            Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => CreateError::NoModule,
            Some(libc::EACCES | libc::EPERM) => CreateError::NoPermission,
            _ => error.into(),
        })
}
