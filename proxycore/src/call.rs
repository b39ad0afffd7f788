//! A request that has been copied out of the tenant and checked. From here on only this copy is read.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::schema::{
    Arg, Attr, CORE_IN, CORE_OUT, CallArgs, CallerNeeds, Driver, Field, Method, Role, Routing,
    UHW_IN, WRITE_CMD, WriteCommand, methods,
};

#[derive(Debug)]
pub struct Call {
    pub driver: &'static Driver,
    /// `INVOKE_WRITE` for a command, however it arrived: that form has no response pointer inside.
    pub method: &'static Method,
    pub command: Option<&'static WriteCommand>,
    pub(crate) caller_needs: CallerNeeds,
    pub args: Vec<Arg>,
    /// The descriptor that the call made.
    pub created: Option<OwnedFd>,
}

impl Call {
    /// A call of the proxy's own, for the worker to make.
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

    /// A command of the proxy's own. Its response will be in [`CORE_OUT`].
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

    pub fn name(&self) -> &'static str {
        self.command
            .map_or(self.method.name, |command| command.name)
    }

    pub fn routing(&self) -> &'static Routing {
        self.command
            .map_or(&self.method.routing, |command| &command.routing)
    }

    pub fn caller_needs(&self) -> CallerNeeds {
        self.caller_needs
    }

    pub fn needs_caller(&self) -> bool {
        !self.caller_needs.is_empty()
    }

    pub fn waive_caller_needs(&mut self) {
        self.caller_needs = CallerNeeds::empty();
    }

    pub fn arg(&self, attr: &Attr) -> Option<&Arg> {
        CallArgs(&self.args).arg(attr)
    }

    pub fn arg_mut(&mut self, attr: &Attr) -> Option<&mut Arg> {
        self.args.iter_mut().find(|arg| arg.is(attr))
    }

    /// The bytes of an attribute; none if it was not sent.
    pub fn bytes(&self, attr: &Attr) -> &[u8] {
        CallArgs(&self.args).bytes(attr)
    }

    /// The first field with this role.
    pub fn find(&self, role: Role) -> Option<(&Arg, Field)> {
        CallArgs(&self.args).find(role)
    }

    pub fn value(&self, role: Role) -> Option<u64> {
        CallArgs(&self.args).value(role)
    }

    /// Overwrites the first field with this role.
    pub fn set(&mut self, role: Role, value: u64) {
        for arg in &mut self.args {
            if let Some(field) = arg.field(role) {
                return field.write(&mut arg.bytes, value);
            }
        }
    }

    /// The descriptors that the kernel will look up, in the order that [`IoctlFrame::new`](crate::Frame::new)
    /// wants their numbers.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.args.iter().flat_map(|arg| {
            arg.descriptors
                .iter()
                .map(|(_, descriptor)| descriptor.as_fd())
        })
    }

    /// The address and length of each queue buffer that the kernel will pin, the queue's own first.
    pub(crate) fn queue_buffers(&self) -> Vec<(u64, u64)> {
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

    pub(crate) fn region_address(&self) -> Option<u64> {
        self.value(Role::RegionStart)
            .filter(|_| self.find(Role::Descriptor).is_none())
    }

    pub fn makes_descriptor(&self) -> bool {
        self.find(Role::NewDescriptor).is_some()
    }
}
