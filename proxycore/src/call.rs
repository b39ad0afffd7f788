//! A request that has been copied out of the tenant and checked. From here on only this copy is read.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::schema::{
    Attr, CORE_IN, CORE_OUT, Command, Driver, Field, Kind, Method, Payload, Place, Role, Routing,
    UHW_IN, WRITE_CMD, methods,
};

#[derive(Debug)]
pub struct Call {
    pub driver: &'static Driver,
    /// `INVOKE_WRITE` for a command, however it arrived: that form has no response pointer inside.
    pub method: &'static Method,
    pub command: Option<&'static Command>,
    pub place: Place,
    pub args: Vec<Arg>,
    /// The descriptor that the call made.
    pub created: Option<OwnedFd>,
}

#[derive(Debug)]
pub struct Arg {
    pub attr: &'static Attr,
    pub payload: Payload,
    /// The caller's flag: a kernel that does not know the attribute must fail the call.
    pub mandatory: bool,
    /// `elem_id`
    pub variant: u8,
    /// An input, the eight bytes of a word, or an output. An output starts as what the tenant's buffer
    /// held, so that a tail which the kernel leaves alone stays as it was.
    pub bytes: Vec<u8>,
    /// Whether the kernel marked this output as valid.
    pub valid: bool,
    /// Whether the kernel changed this output. It does not mark all that it writes.
    pub changed: bool,
    /// Our copies of the caller's descriptors, and the fields that name them.
    pub descriptors: Vec<(Field, OwnedFd)>,
    /// The staged buffers behind [`Role::OutPointer`] fields.
    pub nested: Vec<(Field, Vec<u8>)>,
    /// The tenant's address of the attribute's slot. A `write` has none.
    pub(crate) slot: Option<u64>,
    /// The tenant's address of the bytes, unless they came inline or are not to be copied back.
    pub(crate) buffer: Option<u64>,
}

impl Arg {
    pub fn new(attr: &'static Attr, bytes: Vec<u8>) -> Arg {
        Arg {
            attr,
            payload: attr.payload,
            mandatory: true,
            variant: 0,
            bytes,
            valid: false,
            changed: false,
            descriptors: Vec::new(),
            nested: Vec::new(),
            slot: None,
            buffer: None,
        }
    }

    /// An input with this value, or an output of the attribute's own size.
    pub fn with_value(attr: &'static Attr, value: u64) -> Arg {
        let mut bytes = value.to_le_bytes().to_vec();
        if !matches!(attr.kind, Kind::Word | Kind::NewWord) {
            bytes.resize(attr.payload.size, 0);
        }
        Arg::new(attr, bytes)
    }

    pub fn is(&self, attr: &Attr) -> bool {
        self.attr.id == attr.id && self.attr.name == attr.name
    }

    pub fn fields(&self) -> impl Iterator<Item = Field> + '_ {
        let whole = self.attr.as_field(self.bytes.len());
        whole
            .into_iter()
            .chain(self.payload.fields.iter().copied())
            .filter(|field| field.applies_to(&self.bytes))
    }

    /// The first eight bytes, as a number.
    pub fn value(&self) -> u64 {
        Field::new("", 0, 8).read(&self.bytes)
    }
}

impl Call {
    /// A call of the proxy's own, for the worker to make.
    pub fn new(driver: &'static Driver, method: &'static Method, args: Vec<Arg>) -> Call {
        Call {
            driver,
            method,
            command: None,
            place: Place::Worker,
            args,
            created: None,
        }
    }

    /// A command of the proxy's own. Its response will be in [`CORE_OUT`].
    pub fn of_command(
        driver: &'static Driver,
        command: &'static Command,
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

    pub fn arg(&self, attr: &Attr) -> Option<&Arg> {
        self.args.iter().find(|arg| arg.is(attr))
    }

    pub fn arg_mut(&mut self, attr: &Attr) -> Option<&mut Arg> {
        self.args.iter_mut().find(|arg| arg.is(attr))
    }

    /// The bytes of an attribute; none if it was not sent.
    pub fn bytes(&self, attr: &Attr) -> &[u8] {
        self.arg(attr).map_or(&[], |arg| &arg.bytes)
    }

    /// The first field with this role.
    pub fn find(&self, role: Role) -> Option<(&Arg, Field)> {
        self.args
            .iter()
            .find_map(|arg| Some((arg, arg.fields().find(|field| field.role == role)?)))
    }

    pub fn value(&self, role: Role) -> Option<u64> {
        self.find(role).map(|(arg, field)| field.read(&arg.bytes))
    }

    /// Overwrites the first field with this role.
    pub fn set(&mut self, role: Role, value: u64) {
        for arg in &mut self.args {
            let field = arg.fields().find(|field| field.role == role);
            if let Some(field) = field {
                return field.write(&mut arg.bytes, value);
            }
        }
    }

    /// The descriptors that the kernel will look up, in the order that [`Frame::new`](crate::Frame::new)
    /// wants their numbers.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.args.iter().flat_map(|arg| {
            arg.descriptors
                .iter()
                .map(|(_, descriptor)| descriptor.as_fd())
        })
    }

    /// The address and length of each queue buffer that the kernel will pin, the queue's own first.
    pub fn queue_buffers(&self) -> Vec<(u64, u64)> {
        let of_driver = self.driver.data_for(self.routing().verb).buffers;
        let mut buffers = of_driver.map_or_else(Vec::new, |buffers| buffers(self));
        for arg in self.args.iter().filter(|arg| !arg.is(&UHW_IN)) {
            let own = |role| {
                Some(
                    arg.fields()
                        .find(|field| field.role == role)?
                        .read(&arg.bytes),
                )
            };
            let apart = || self.args.iter().find(|arg| arg.attr.role == Role::Length);
            let length = || own(Role::Length).or_else(|| apart().map(Arg::value));
            buffers.extend(own(Role::Address).and_then(|start| Some((start, length()?))));
        }
        buffers.retain(|(start, length)| *start != 0 && *length != 0);
        buffers
    }

    pub fn makes_descriptor(&self) -> bool {
        self.find(Role::NewDescriptor).is_some()
    }
}
