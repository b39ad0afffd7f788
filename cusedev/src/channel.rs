//! One open of `/dev/cuse`, which is one character device.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, IoSlice, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use abi::{NODE_MAJOR, NODE_MINORS};
use proxycore::Errno;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::{FromBytes, IntoBytes};

use crate::intake::Intake;
use crate::wire::{self, InHeader, InitOut, IoctlOut, OutHeader, WriteOut};

const MAX_WRITE: usize = abi::tunnel::MAX_LEN;

/// The kernel wants room for the largest write and its headers in every read.
pub(crate) const BUFFER_LEN: usize = MAX_WRITE + 4096;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("/dev/cuse is missing, because the cuse module is not loaded; run `modprobe cuse`")]
    NoModule,
    #[error("no permission to open /dev/cuse; run as root, and in a container pass that device in")]
    NoPermission,
    #[error("cannot create a CUSE device: {0}")]
    Io(#[from] io::Error),
}

#[derive(Debug)]
pub struct Channel {
    file: File,
    minor: u32,
}

impl Channel {
    /// Creates a device with a free number. It vanishes when the last holder of the channel is gone.
    pub fn create() -> Result<Arc<Channel>, Error> {
        const ATTEMPTS: usize = 16;
        for _ in 0..ATTEMPTS {
            // At random, so that a node left from a dead worker is unlikely to lead to a later grant's device.
            let minor = NODE_MINORS.start
                + (RandomState::new().hash_one(0) % NODE_MINORS.len() as u64) as u32;
            let channel = Channel {
                file: open()?,
                minor,
            };
            if channel.register()? {
                return Ok(Arc::new(channel));
            }
        }
        Err(io::Error::other("the kernel refused every device number; see its log").into())
    }

    /// A channel over any file that keeps messages apart, for a test to play the kernel.
    pub fn over(file: File) -> Arc<Channel> {
        Arc::new(Channel { file, minor: 0 })
    }

    pub fn major(&self) -> u32 {
        NODE_MAJOR
    }

    pub fn minor(&self) -> u32 {
        self.minor
    }

    /// Answers `CUSE_INIT`. False if the number was taken.
    fn register(&self) -> io::Result<bool> {
        let mut buffer = vec![0; BUFFER_LEN];
        let len = self.take(&mut buffer)?.unwrap_or(0);
        let Ok((
            header @ InHeader {
                opcode: wire::CUSE_INIT,
                ..
            },
            _,
        )) = InHeader::read_from_prefix(&buffer[..len])
        else {
            return Err(io::Error::other("/dev/cuse does not speak CUSE"));
        };
        // No unrestricted ioctls: their retries would cost a round trip per level of pointers.
        let init = InitOut {
            major: 7,
            minor: 31,
            max_read: MAX_WRITE as u32,
            max_write: MAX_WRITE as u32,
            dev_major: NODE_MAJOR,
            dev_minor: self.minor,
            ..InitOut::default()
        };
        let name = format!("DEVNAME=rdmaproxy-{}\0", self.minor);
        self.send(header.unique, 0, [init.as_bytes(), name.as_bytes()])?;
        // The write succeeds either way. A failure shows as a dead connection.
        let mut polled = [PollFd::new(&self.file, PollFlags::empty())];
        poll(&mut polled, Some(&Timespec::default()))?;
        Ok(!polled[0].revents().contains(PollFlags::ERR))
    }

    /// Reads a request, and returns its length. Once the file does not block, `None` if there is none.
    pub(crate) fn take(&self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        use rustix::io::Errno;
        loop {
            match rustix::io::read(&self.file, &mut *buffer) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(len) => return Ok(Some(len)),
                Err(Errno::AGAIN) => return Ok(None),
                Err(Errno::INTR | Errno::NOENT) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    fn send(&self, unique: u64, error: i32, [first, second]: [&[u8]; 2]) -> io::Result<()> {
        let len = (size_of::<OutHeader>() + first.len() + second.len()) as u32;
        let header = OutHeader { len, error, unique };
        (&self.file)
            .write_vectored(&[header.as_bytes(), first, second].map(IoSlice::new))
            .map(drop)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn open() -> Result<File, Error> {
    File::options()
        .read(true)
        .write(true)
        .open("/dev/cuse")
        .map_err(|error| match error.raw_os_error() {
            Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => Error::NoModule,
            Some(libc::EACCES | libc::EPERM) => Error::NoPermission,
            _ => error.into(),
        })
}

/// The duty to answer one request. Its caller waits, unkillably, so dropping this answers EIO.
#[derive(Debug)]
pub struct Reply {
    channel: Option<Arc<Channel>>,
    unique: u64,
    /// Claimed for this turn just before the answer, which the caller's next request can follow at once.
    intake: Option<(Arc<Intake>, u64)>,
}

impl Reply {
    pub(crate) fn new(
        channel: &Arc<Channel>,
        unique: u64,
        intake: Option<(Arc<Intake>, u64)>,
    ) -> Reply {
        Reply {
            intake,
            channel: Some(Arc::clone(channel)),
            unique,
        }
    }

    /// What an interrupt names the request by.
    pub fn unique(&self) -> u64 {
        self.unique
    }

    pub fn error(mut self, errno: Errno) {
        // A reply cannot carry the kernel's internal numbers, and ENOSYS would switch the request off for good.
        let carried = if errno == Errno::ENOSYS || !(1..512).contains(&errno.0) {
            Errno::EOPNOTSUPP
        } else {
            errno
        };
        self.send(-carried.0, [&[], &[]]);
    }

    pub fn written(self, count: usize) {
        self.bytes(
            WriteOut {
                size: count as u32,
                padding: 0,
            }
            .as_bytes(),
        );
    }

    /// Answers an ioctl. `output` overwrites the start of its argument.
    pub fn ioctl(mut self, result: Result<&[u8], Errno>) {
        let (result, output) = match result {
            Ok(output) => (0, output),
            // FUSE would make it ENOTTY, after which libibverbs stops using ioctls.
            Err(Errno::ENOSYS) => (-libc::EOPNOTSUPP, &[][..]),
            Err(errno) => (-errno.0, &[][..]),
        };
        self.send(
            0,
            [
                IoctlOut {
                    result,
                    ..IoctlOut::default()
                }
                .as_bytes(),
                output,
            ],
        );
    }

    pub fn bytes(mut self, bytes: &[u8]) {
        self.send(0, [bytes, &[]]);
    }

    fn send(&mut self, error: i32, parts: [&[u8]; 2]) {
        if let Some(channel) = self.channel.take() {
            self.intake
                .iter()
                .for_each(|(intake, turn)| intake.claim(*turn));
            // It fails only when the request is gone: aborted, or the caller's buffer was bad.
            let _ = channel.send(self.unique, error, parts);
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.send(-libc::EIO, [&[], &[]]);
    }
}

/// Wakes whoever polls one open file.
#[derive(Clone, Debug)]
pub struct Waker {
    channel: Arc<Channel>,
    handle: u64,
}

impl Waker {
    pub(crate) fn new(channel: &Arc<Channel>, handle: u64) -> Waker {
        Waker {
            channel: Arc::clone(channel),
            handle,
        }
    }

    pub fn wake(&self) {
        // It fails only when the device is gone.
        let _ = self
            .channel
            .send(0, wire::NOTIFY_POLL, [self.handle.as_bytes(), &[]]);
    }
}
