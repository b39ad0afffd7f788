//! [`Call`]: a verbs request that has been copied out of the memory of the tenant, the sandbox's
//! untrusted code, and checked against the schema, the allow-list of calls.
//!
//! The kernel is given only this copy, so the tenant cannot change a request after its check.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::schema::{
    Arg, Attr, CORE_IN, CORE_OUT, CallArgs, CallerNeeds, Driver, Field, Method, Role, Routing,
    UHW_IN, WRITE_CMD, WriteCommand, methods,
};

/// One `RDMA_VERBS_IOCTL` for the host's kernel, with its inputs and the buffers for its outputs.
#[derive(Debug)]
pub struct Call {
    /// The schema of the device's driver.
    pub driver: &'static Driver,
    /// The ioctl method. A legacy command is always `INVOKE_WRITE`, even if it arrived by `write`,
    /// because in that form the kernel follows no response pointer inside the request.
    pub method: &'static Method,
    /// The legacy command that `INVOKE_WRITE` carries, if this is one.
    pub command: Option<&'static WriteCommand>,
    /// What the kernel will take from the calling task: what the schema lists for the operation,
    /// and what the values of its fields add.
    pub(crate) caller_needs: CallerNeeds,
    /// The attributes that were sent and that the schema knows.
    pub args: Vec<Arg>,
    /// The descriptor that the kernel made for this call, such as a completion channel.
    pub created: Option<OwnedFd>,
}

impl Call {
    /// Builds a call of a method. It is not checked, and needs nothing of the caller: the proxy
    /// uses it for its own queries, and the decoder as a starting point.
    pub fn new(driver: &'static Driver, method: &'static Method, args: Vec<Arg>) -> Call {
        Call {
            driver,
            method,
            command: None,
            caller_needs: CallerNeeds::empty(),
            args,
            created: None,
        }
    }

    /// Builds a legacy command for the proxy's own use. Its response will be in [`CORE_OUT`].
    pub(crate) fn of_command(
        driver: &'static Driver,
        command: &'static WriteCommand,
        request: Vec<u8>,
    ) -> Call {
        let args = vec![
            Arg::with_value(&WRITE_CMD, command.number.into()),
            Arg {
                payload: command.request,
                ..Arg::new(&CORE_IN, request)
            },
            Arg {
                payload: command.response,
                ..Arg::new(&CORE_OUT, vec![0; command.response.size])
            },
        ];
        Call {
            command: Some(command),
            ..Call::new(driver, &methods::INVOKE_WRITE, args)
        }
    }

    /// The kernel's name for the command, or else for the method.
    pub fn name(&self) -> &'static str {
        self.command
            .map_or(self.method.name, |command| command.name)
    }

    /// What the command, or else the method, needs, and how it is checked and counted.
    pub fn routing(&self) -> &'static Routing {
        self.command
            .map_or(&self.method.routing, |command| &command.routing)
    }

    /// What the kernel will take from the task that makes this call.
    pub fn caller_needs(&self) -> CallerNeeds {
        self.caller_needs
    }

    /// Whether the call must be made by a task that stands in for the caller. If not, any thread of
    /// the proxy can make it.
    pub fn needs_caller(&self) -> bool {
        !self.caller_needs.is_empty()
    }

    /// Marks the call as needing nothing of the caller. A [`HostFile`](crate::HostFile) uses this
    /// when it has no stand-in for the caller and makes the call itself, so that the layout and the
    /// trace agree with that.
    pub fn waive_caller_needs(&mut self) {
        self.caller_needs = CallerNeeds::empty();
    }

    /// The argument for an attribute, if it was sent.
    pub fn arg(&self, attr: &Attr) -> Option<&Arg> {
        CallArgs(&self.args).arg(attr)
    }

    /// The argument for an attribute, if it was sent, for editing.
    pub fn arg_mut(&mut self, attr: &Attr) -> Option<&mut Arg> {
        self.args.iter_mut().find(|arg| arg.is(attr))
    }

    /// The bytes of an attribute. They are empty if it was not sent.
    pub fn bytes(&self, attr: &Attr) -> &[u8] {
        CallArgs(&self.args).bytes(attr)
    }

    /// The first field with this role, and the argument that holds it.
    pub fn find(&self, role: Role) -> Option<(&Arg, Field)> {
        CallArgs(&self.args).find(role)
    }

    /// The value of the first field with this role.
    pub fn value(&self, role: Role) -> Option<u64> {
        CallArgs(&self.args).value(role)
    }

    /// Overwrites the first field with this role. Does nothing if there is none.
    pub fn set(&mut self, role: Role, value: u64) {
        for arg in &mut self.args {
            if let Some(field) = arg.field(role) {
                return field.write(&mut arg.bytes, value);
            }
        }
    }

    /// The descriptors that the kernel will look up, in the order in which
    /// [`IoctlFrame::new`](crate::IoctlFrame::new) takes their numbers.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.args.iter().flat_map(|arg| {
            arg.descriptors
                .iter()
                .map(|(_, descriptor)| descriptor.as_fd())
        })
    }

    /// The address and length of each queue buffer that the kernel will pin. Those in the driver's
    /// request come first, led by the queue's own ring, and then those that attributes name.
    pub fn queue_buffers(&self) -> Vec<(u64, u64)> {
        let of_driver = self.driver.data_for(self.routing().verb).buffers;
        let mut buffers = of_driver.map_or_else(Vec::new, |buffers| buffers(CallArgs(&self.args)));
        for arg in self.args.iter().filter(|arg| !arg.is(&UHW_IN)) {
            let own = |role| arg.field(role).map(|field| field.read(&arg.bytes));
            let separate = || self.args.iter().find(|arg| arg.attr.role == Role::Length);
            let length = || own(Role::Length).or_else(|| separate().map(Arg::value));
            buffers.extend(own(Role::Address).and_then(|start| Some((start, length()?))));
        }
        buffers.retain(|(start, length)| *start != 0 && *length != 0);
        buffers
    }

    /// The address at which a registration starts in the caller's memory. A call that also has a
    /// descriptor has none, because its start is then an offset into that dma-buf.
    pub(crate) fn region_address(&self) -> Option<u64> {
        self.value(Role::RegionStart)
            .filter(|_| self.find(Role::Descriptor).is_none())
    }

    /// Whether the kernel will make a new descriptor, which must then be passed to the tenant.
    pub fn makes_descriptor(&self) -> bool {
        self.find(Role::NewDescriptor).is_some()
    }
}
