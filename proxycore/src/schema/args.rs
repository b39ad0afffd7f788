//! The arguments of a call: the bytes that were sent for each attribute, with that attribute's
//! entry in the schema, the allow-list of calls.

use std::os::fd::OwnedFd;

use super::{Attr, AttrKind, Field, Payload, Role};

/// One attribute of a call, copied into the proxy's memory.
#[derive(Debug)]
pub struct Arg {
    /// The attribute's entry in the schema.
    pub attr: &'static Attr,
    /// The layout of the bytes. It differs from the attribute's own for a variant of an enum, and
    /// for the generic attributes such as `UHW_IN`, the driver's own request.
    pub payload: Payload,
    /// The caller's `UVERBS_ATTR_F_MANDATORY`: a kernel that does not know the attribute must fail
    /// the call.
    pub mandatory: bool,
    /// Which variant of an enum attribute this is: the slot's `elem_id`.
    pub variant: u8,
    /// An input, the eight bytes of a handle or descriptor, or an output. An output starts as what
    /// the caller's buffer held, so that any part which the kernel leaves alone stays as it was.
    pub bytes: Vec<u8>,
    /// Whether the kernel marked this output as valid.
    pub valid: bool,
    /// Whether this output must be copied back: the kernel marked it as valid, or changed it
    /// without marking it.
    pub changed: bool,
    /// Our copies of the caller's descriptors, and the fields that name them.
    pub descriptors: Vec<(Field, OwnedFd)>,
    /// Our copies of the buffers that [`Role::OutPointer`] fields point to, and those fields.
    pub nested: Vec<(Field, Vec<u8>)>,
    /// The address of the attribute's slot in the caller's memory. A `write` has no slots.
    pub(crate) slot: Option<u64>,
    /// The address of the bytes in the caller's memory, unless they came inline or are not to be
    /// copied back.
    pub(crate) buffer: Option<u64>,
}

impl Arg {
    /// Makes a mandatory argument that has no address in the caller's memory.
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

    /// Makes an argument of the attribute's own size that holds `value`.
    pub fn with_value(attr: &'static Attr, value: u64) -> Arg {
        let mut bytes = value.to_le_bytes().to_vec();
        if !matches!(attr.kind, AttrKind::Word | AttrKind::NewWord) {
            bytes.resize(attr.payload.size, 0);
        }
        Arg::new(attr, bytes)
    }

    /// Whether this is the argument for `attr`. The name is compared too, since ids are unique only
    /// within a method.
    pub fn is(&self, attr: &Attr) -> bool {
        self.attr.id == attr.id && self.attr.name == attr.name
    }

    /// The fields that apply to these bytes. An attribute that is one number is itself a field.
    pub fn fields(&self) -> impl Iterator<Item = Field> + '_ {
        let whole = self.attr.as_field(self.bytes.len());
        whole
            .into_iter()
            .chain(self.payload.fields.iter().copied())
            .filter(|field| field.applies_to(&self.bytes))
    }

    /// The first field with this role.
    pub(crate) fn field(&self, role: Role) -> Option<Field> {
        self.fields().find(|field| field.role == role)
    }

    /// The first eight bytes, as a number.
    pub fn value(&self) -> u64 {
        Field::new("", 0, 8).read(&self.bytes)
    }
}

/// The arguments of one call, as the checks in the schema's tables read them.
#[derive(Clone, Copy)]
pub struct CallArgs<'a>(pub(crate) &'a [Arg]);

impl<'a> CallArgs<'a> {
    /// The argument for an attribute, if it was sent.
    pub(crate) fn arg(self, attr: &Attr) -> Option<&'a Arg> {
        self.0.iter().find(|arg| arg.is(attr))
    }

    /// The bytes of an attribute. They are empty if it was not sent.
    pub(crate) fn bytes(self, attr: &Attr) -> &'a [u8] {
        self.arg(attr).map_or(&[], |arg| &arg.bytes)
    }

    /// The first field with this role, and the argument that holds it.
    pub(crate) fn find(self, role: Role) -> Option<(&'a Arg, Field)> {
        self.0.iter().find_map(|arg| Some((arg, arg.field(role)?)))
    }

    /// The value of the first field with this role.
    pub(crate) fn value(self, role: Role) -> Option<u64> {
        self.find(role).map(|(arg, field)| field.read(&arg.bytes))
    }
}
