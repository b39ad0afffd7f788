//! Runs an rdma_cm command on an existing id, and keeps the id on the grant's devices: those that
//! the tenant, the sandbox's untrusted code, was given. An id is rdma_cm's counterpart of a socket.
//!
//! The kernel picks an id's device by its address. So the device is checked before a command that
//! uses it, and again after one that may have picked it. A foreign device is one outside the grant.

use super::{Binding, EventChannel, Membership, foreign_device};
use crate::cm::operations::ACCEPT_VALID;
use crate::cm::{CmCommand, CmKind};
use crate::{Caller, Errno, Failure};

/// How many of an id's commands may have ended in an event that the tenant has not read. The kernel
/// would queue any number.
const MAX_UNREAD: u32 = 8;

impl EventChannel {
    /// Runs a command on an id, stores the response in it, and records its effect. An id that the
    /// command bound to a foreign device is unbound again, and the command fails with ENODEV.
    pub fn run(&mut self, caller: Caller, command: &mut CmCommand) -> Result<(), Failure> {
        let (tenant_id, kind) = (command.id(), command.kind());
        let ends_in_event = matches!(kind, CmKind::Resolve | CmKind::UseWithEvent)
            || command.path_source().is_some();
        if ends_in_event {
            self.check_unread_limit(tenant_id)?;
        }
        let kernel_id = self.kernel_id(caller, tenant_id)?;
        self.check_binding(kernel_id, command)?;
        let charge = (kind == CmKind::Join).then(|| self.charge()).transpose()?;

        let mut sent = command
            .clone()
            .with_id(kernel_id)
            .with_uid(tenant_id.into());
        let result = self.file.call(caller, &mut sent);
        // A resolution picks a device at once if it names a source, and one that fails may still
        // leave the id bound.
        let picks_device = kind == CmKind::Bind
            || kind == CmKind::Resolve && (command.names_source() || result.is_err());
        // A resolution can bind the id at any moment, so a query is checked after it has run.
        if (picks_device || kind == CmKind::Query)
            && matches!(self.binding(kernel_id)?, Binding::Foreign)
        {
            if picks_device {
                self.unbind(tenant_id);
            }
            return Err(foreign_device());
        }
        match result {
            Err(Failure::Kernel(errno)) if picks_device => return Err(self.explain(caller, errno)),
            other => other?,
        }

        command.response = sent.response;
        let id = self.id(tenant_id)?;
        id.unread += u32::from(ends_in_event);
        if kind == CmKind::Accept && command.get(ACCEPT_VALID) != 0 {
            id.uid = command.uid();
        } else if kind == CmKind::SetOption && command.path_source().is_none() {
            id.options.insert(command.option_key(), command.clone());
        } else if let Some(_charge) = charge {
            id.groups.insert(command.response_u32());
            let group = Membership {
                id: tenant_id,
                uid: command.uid(),
                delivered: 0,
                _charge,
            };
            self.groups.insert(command.response_u32(), group);
        }
        Ok(())
    }

    /// Refuses a command that would end in an event if the id has too many unread ones.
    fn check_unread_limit(&mut self, tenant_id: u32) -> Result<(), Failure> {
        if self.id(tenant_id)?.unread < MAX_UNREAD {
            return Ok(());
        }
        if self.has_event() {
            let reason = format!(
                "the id has {MAX_UNREAD} events that were not read; read them with rdma_get_cm_event"
            );
            return Err(Failure::refused(Errno::ENOBUFS, reason));
        }
        // Nothing is queued, so the events that were counted will never reach the tenant. Start the
        // count again.
        self.id(tenant_id)?.unread = 0;
        Ok(())
    }

    /// Refuses a command if the id is on a foreign device, or on none when it needs one. The kernel
    /// is asked each time, since the tenant need not have read the event that reports a binding.
    fn check_binding(&self, kernel_id: u32, command: &CmCommand) -> Result<(), Failure> {
        let needs_device = match command.kind() {
            CmKind::Query => return Ok(()),
            CmKind::SetOption if command.path_source().is_none() => return Ok(()),
            CmKind::Bind | CmKind::Resolve | CmKind::Listen => false,
            _ => true,
        };
        match self.binding(kernel_id)? {
            Binding::Foreign => Err(foreign_device()),
            // The kernel would give the same error, unless a resolution bound the id after this
            // check.
            Binding::Unbound if needs_device => Err(Errno::EINVAL.into()),
            // On InfiniBand the kernel may send from whichever device has the path's source.
            Binding::Granted { source }
                if command.path_source().is_some_and(|gid| gid != source) =>
            {
                Err(Failure::invalid(
                    "the path does not start at the id's own GID",
                ))
            }
            _ => Ok(()),
        }
    }
}
