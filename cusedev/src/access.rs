//! A caller on this host, as a session sees it.

use std::cell::Cell;
use std::os::fd::OwnedFd;

use proxycore::{Caller, CallerAccess, Failure, ProcessAccess};

use crate::greeting::Attachments;

pub struct DirectAccess<'a> {
    sandbox: &'a dyn ProcessAccess,
    caller: Caller,
    has_fd_socket: bool,
    /// For a `write`, until the caller has been found among them.
    unchecked: Cell<Option<&'a Attachments>>,
}

impl<'a> DirectAccess<'a> {
    pub fn of_ioctl(sandbox: &'a dyn ProcessAccess, caller: Caller) -> DirectAccess<'a> {
        DirectAccess {
            sandbox,
            caller,
            has_fd_socket: false,
            unchecked: Cell::new(None),
        }
    }

    /// Its memory and descriptors are out of reach unless it has attached.
    pub fn of_write(
        sandbox: &'a dyn ProcessAccess,
        caller: Caller,
        attachments: &'a Attachments,
    ) -> DirectAccess<'a> {
        DirectAccess {
            unchecked: Cell::new(Some(attachments)),
            ..DirectAccess::of_ioctl(sandbox, caller)
        }
    }

    pub fn with_fd_socket(self) -> DirectAccess<'a> {
        DirectAccess {
            has_fd_socket: true,
            ..self
        }
    }

    fn reach(&self) -> Result<&'a dyn ProcessAccess, Failure> {
        if let Some(attachments) = self.unchecked.get() {
            attachments.require(self.sandbox, self.caller)?;
            self.unchecked.set(None);
        }
        Ok(self.sandbox)
    }
}

impl CallerAccess for DirectAccess<'_> {
    fn caller(&self) -> Caller {
        self.caller
    }

    fn read(&self, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure> {
        self.reach()?.read(self.caller, parts)
    }

    fn write(&self, parts: &[(u64, &[u8])]) -> Result<(), Failure> {
        self.reach()?.write(self.caller, parts)
    }

    fn descriptor(&self, number: i32) -> Result<Option<OwnedFd>, Failure> {
        self.reach()?.descriptor(self.caller, number)
    }

    fn has_fd_socket(&self) -> bool {
        self.has_fd_socket
    }
}
