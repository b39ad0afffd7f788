use std::os::fd::OwnedFd;

use super::{Attr, AttrKind, Field, Payload, Role};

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
        if !matches!(attr.kind, AttrKind::Word | AttrKind::NewWord) {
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

    pub(crate) fn field(&self, role: Role) -> Option<Field> {
        self.fields().find(|field| field.role == role)
    }

    /// The first eight bytes, as a number.
    pub fn value(&self) -> u64 {
        Field::new("", 0, 8).read(&self.bytes)
    }
}

#[derive(Clone, Copy)]
pub struct CallArgs<'a>(pub(crate) &'a [Arg]);

impl<'a> CallArgs<'a> {
    pub(crate) fn arg(self, attr: &Attr) -> Option<&'a Arg> {
        self.0.iter().find(|arg| arg.is(attr))
    }

    pub(crate) fn bytes(self, attr: &Attr) -> &'a [u8] {
        self.arg(attr).map_or(&[], |arg| &arg.bytes)
    }

    pub(crate) fn find(self, role: Role) -> Option<(&'a Arg, Field)> {
        self.0.iter().find_map(|arg| Some((arg, arg.field(role)?)))
    }

    pub(crate) fn value(self, role: Role) -> Option<u64> {
        self.find(role).map(|(arg, field)| field.read(&arg.bytes))
    }
}
