//! Gives a session, `proxycore`'s state for one open node, access to the memory and descriptors of a caller that is an
//! ordinary process on this host.

use std::cell::Cell;
use std::os::fd::OwnedFd;

use abi::cast::to_usize;
use proxycore::{Caller, CallerAccess, Errno, Failure, ProcessAccess};

use crate::attachments::Attachments;

/// Access to one caller, for one request.
pub struct DirectAccess<'a> {
    sandbox: &'a dyn ProcessAccess,
    caller: Caller,
    /// Whether the preload, our library in the sandbox, has supplied a descriptor socket, on which it can be sent a
    /// descriptor that the call creates.
    has_fd_socket: bool,
    /// The programs that have shown that they mean to use the node ([`Attachments`]), among which the caller must be
    /// found before the first access. It is `None` once that check has passed, and for an ioctl.
    required: Cell<Option<&'a Attachments>>,
}

impl<'a> DirectAccess<'a> {
    /// Returns access to the caller of an ioctl, which needs no check.
    pub fn of_ioctl(sandbox: &'a dyn ProcessAccess, caller: Caller) -> DirectAccess<'a> {
        DirectAccess {
            sandbox,
            caller,
            has_fd_socket: false,
            required: Cell::new(None),
        }
    }

    /// Returns access to the caller of a `write`. Each access fails unless the caller's program is attached, because
    /// a set-uid program can be tricked into writing to a node.
    pub fn of_write(
        sandbox: &'a dyn ProcessAccess,
        caller: Caller,
        attachments: &'a Attachments,
    ) -> DirectAccess<'a> {
        DirectAccess {
            required: Cell::new(Some(attachments)),
            ..DirectAccess::of_ioctl(sandbox, caller)
        }
    }

    /// Marks the call as one that came with a descriptor socket.
    pub fn with_fd_socket(self) -> DirectAccess<'a> {
        DirectAccess {
            has_fd_socket: true,
            ..self
        }
    }

    /// Returns the way into the sandbox's processes, once the caller has passed any check that is due.
    fn checked_sandbox(&self) -> Result<&'a dyn ProcessAccess, Failure> {
        if let Some(attachments) = self.required.get() {
            attachments.require(self.sandbox, self.caller)?;
            self.required.set(None);
        }
        Ok(self.sandbox)
    }
}

impl CallerAccess for DirectAccess<'_> {
    fn caller(&self) -> Caller {
        self.caller
    }

    fn read(&self, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure> {
        self.checked_sandbox()?.read(self.caller, parts)
    }

    fn write(&self, parts: &[(u64, &[u8])]) -> Result<(), Failure> {
        self.checked_sandbox()?.write(self.caller, parts)
    }

    fn descriptor(&self, number: i32) -> Result<Option<OwnedFd>, Failure> {
        self.checked_sandbox()?.descriptor(self.caller, number)
    }

    fn has_fd_socket(&self) -> bool {
        self.has_fd_socket
    }
}

/// Copies the `count` bytes of a `write` that the preload has wrapped in an ioctl.
pub fn wrapped_write(
    access: &dyn CallerAccess,
    address: u64,
    count: u64,
) -> Result<Vec<u8>, Failure> {
    /// The longest such write. No command that the preload wraps is longer.
    const MAX_LEN: u64 = 4096;
    if count > MAX_LEN {
        return Err(Errno::EINVAL.into());
    }
    let mut bytes = vec![0; to_usize(count)];
    access.read(&mut [(address, &mut bytes)]).map(|()| bytes)
}
