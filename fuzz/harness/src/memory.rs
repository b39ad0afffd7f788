//! A fake sandboxed process: a flat address space and a few open descriptors.

use std::fs::File;
use std::os::fd::{BorrowedFd, OwnedFd};

use abi::cast::to_usize;
use parking_lot::Mutex;
use proxycore::{Caller, CallerAccess, Errno, Failure, Image, ProcessAccess};

/// How many descriptors the process has open, numbered from 0.
const OPEN_DESCRIPTORS: i32 = 8;

pub fn dev_null() -> OwnedFd {
    File::open("/dev/null").unwrap().into()
}

/// An address space that starts at 0. Any access past its end fails with EFAULT.
#[derive(Default)]
pub struct FlatMemory(pub Mutex<Vec<u8>>);

impl FlatMemory {
    /// Runs `act` on the `len` bytes at `address`.
    fn at<T>(
        &self,
        address: u64,
        len: usize,
        act: impl FnOnce(&mut [u8]) -> T,
    ) -> Result<T, Failure> {
        let mut bytes = self.0.lock();
        let part = bytes
            .get_mut(to_usize(address)..)
            .and_then(|rest| rest.get_mut(..len));
        part.map(act).ok_or(Errno::EFAULT.into())
    }
}

impl CallerAccess for FlatMemory {
    fn caller(&self) -> Caller {
        Caller::default()
    }

    fn read(&self, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure> {
        parts.iter_mut().try_for_each(|(address, into)| {
            self.at(*address, into.len(), |part| into.copy_from_slice(part))
        })
    }

    fn write(&self, parts: &[(u64, &[u8])]) -> Result<(), Failure> {
        parts.iter().try_for_each(|(address, from)| {
            self.at(*address, from.len(), |part| part.copy_from_slice(from))
        })
    }

    fn descriptor(&self, number: i32) -> Result<Option<OwnedFd>, Failure> {
        Ok((0..OPEN_DESCRIPTORS).contains(&number).then(dev_null))
    }

    fn has_fd_socket(&self) -> bool {
        true
    }
}

impl ProcessAccess for FlatMemory {
    fn read(&self, _: Caller, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure> {
        CallerAccess::read(self, parts)
    }

    fn write(&self, _: Caller, parts: &[(u64, &[u8])]) -> Result<(), Failure> {
        CallerAccess::write(self, parts)
    }

    fn descriptor(&self, _: Caller, number: i32) -> Result<Option<OwnedFd>, Failure> {
        CallerAccess::descriptor(self, number)
    }

    fn fd_socket(&self, _: Caller, number: i32) -> Result<OwnedFd, Failure> {
        CallerAccess::descriptor(self, number)?.ok_or(Errno::EBADF.into())
    }

    fn post(&self, _: BorrowedFd<'_>, _: BorrowedFd<'_>) -> Result<(), Failure> {
        Ok(())
    }

    fn image(&self, caller: Caller) -> Result<Image, Failure> {
        Ok(Image(caller.tid.to_le_bytes().to_vec()))
    }

    fn adopt(&self, _: Caller, pid: u64) -> Result<u64, Failure> {
        Ok(pid)
    }
}
