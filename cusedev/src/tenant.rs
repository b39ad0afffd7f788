//! A caller on this host, as a session sees it.

use std::cell::Cell;
use std::os::fd::OwnedFd;

use proxycore::{Caller, Failure, Sandbox, Tenant};

use crate::greeting::Attachments;

pub struct LocalTenant<'a> {
    sandbox: &'a dyn Sandbox,
    caller: Caller,
    has_mailbox: bool,
    /// For a `write`, until the caller has been found among them.
    unchecked: Cell<Option<&'a Attachments>>,
}

impl<'a> LocalTenant<'a> {
    pub fn of_ioctl(sandbox: &'a dyn Sandbox, caller: Caller) -> LocalTenant<'a> {
        LocalTenant {
            sandbox,
            caller,
            has_mailbox: false,
            unchecked: Cell::new(None),
        }
    }

    /// Its memory and descriptors are out of reach unless it has attached.
    pub fn of_write(
        sandbox: &'a dyn Sandbox,
        caller: Caller,
        attachments: &'a Attachments,
    ) -> LocalTenant<'a> {
        LocalTenant {
            unchecked: Cell::new(Some(attachments)),
            ..LocalTenant::of_ioctl(sandbox, caller)
        }
    }

    pub fn with_mailbox(self) -> LocalTenant<'a> {
        LocalTenant {
            has_mailbox: true,
            ..self
        }
    }

    fn reach(&self) -> Result<&'a dyn Sandbox, Failure> {
        if let Some(attachments) = self.unchecked.get() {
            attachments.require(self.sandbox, self.caller)?;
            self.unchecked.set(None);
        }
        Ok(self.sandbox)
    }
}

impl Tenant for LocalTenant<'_> {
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

    fn has_mailbox(&self) -> bool {
        self.has_mailbox
    }
}
