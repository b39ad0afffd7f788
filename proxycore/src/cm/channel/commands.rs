use super::{Binding, EventChannel, Membership, foreign_device};
use crate::cm::operations::ACCEPT_VALID;
use crate::cm::{CmCommand, CmKind};
use crate::{Caller, Errno, Failure};

/// How many of an id's commands may have ended in an event that nobody has read. The kernel would queue any number.
const MAX_UNREAD: u32 = 8;

impl EventChannel {
    /// Runs a command on an id that exists.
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
        let picks_device = kind == CmKind::Bind
            || kind == CmKind::Resolve && (command.names_source() || result.is_err());
        // A resolution can end at any moment, so a query is judged after it has run.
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
        // Its events were of those that the tenant does not get.
        self.id(tenant_id)?.unread = 0;
        Ok(())
    }

    /// The caller need not have read the event that says where its id is.
    fn check_binding(&self, kernel_id: u32, command: &CmCommand) -> Result<(), Failure> {
        let needs_device = match command.kind() {
            CmKind::Query => return Ok(()),
            CmKind::SetOption if command.path_source().is_none() => return Ok(()),
            CmKind::Bind | CmKind::Resolve | CmKind::Listen => false,
            _ => true,
        };
        match self.binding(kernel_id)? {
            Binding::Foreign => Err(foreign_device()),
            // The kernel would say the same, unless a resolution ended in between.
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
