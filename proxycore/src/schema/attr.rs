//! The attributes of ioctl methods.

use super::{Field, MAX_LEN, Payload, Role, Rule, rules};

/// The kernel's attribute types.
#[derive(Clone, Copy, Debug)]
pub enum AttrKind {
    /// PTR_IN, CONST_IN, FLAGS_IN and IDRS_ARRAY: bytes, inline when they fit.
    In,
    /// ENUM_IN: as `In`, with `elem_id` choosing the payload.
    Enum(&'static [Payload]),
    /// PTR_OUT
    Out,
    /// IDR, FD and RAW_FD: a number in `data`, with a length of zero.
    Word,
    /// An IDR or FD that the call makes: the kernel writes `data`.
    NewWord,
}

#[derive(Clone, Copy, Debug)]
pub struct Attr {
    pub name: &'static str,
    pub id: u16,
    pub kind: AttrKind,
    pub payload: Payload,
    /// Whether the *kernel* fails the call without it. For an output this is a security matter: see
    /// [`IoctlFrame`](crate::Frame).
    pub required: bool,
    /// Role and rules of an attribute that is one number.
    pub role: Role,
    pub rules: &'static [Rule],
}

impl Attr {
    const fn new(name: &'static str, id: u16, kind: AttrKind, payload: Payload) -> Attr {
        Attr {
            name,
            id,
            kind,
            payload,
            required: true,
            role: Role::Plain,
            rules: &[],
        }
    }

    pub(super) const fn input(name: &'static str, id: u16, payload: Payload) -> Attr {
        Attr::new(name, id, AttrKind::In, payload)
    }

    /// An input of exactly `size` bytes. A CONST_IN has 8.
    pub(super) const fn number(name: &'static str, id: u16, size: usize) -> Attr {
        Attr::input(name, id, Payload::bytes(size, size))
    }

    pub(super) const fn flags(name: &'static str, id: u16) -> Attr {
        Attr::input(name, id, Payload::bytes(4, 8)).is(Role::Bits)
    }

    pub(super) const fn choice(name: &'static str, id: u16, variants: &'static [Payload]) -> Attr {
        Attr::new(name, id, AttrKind::Enum(variants), Payload::NONE)
    }

    pub(super) const fn output(name: &'static str, id: u16, payload: Payload) -> Attr {
        Attr::new(name, id, AttrKind::Out, payload)
    }

    pub const fn out_number(name: &'static str, id: u16, size: usize) -> Attr {
        Attr::output(name, id, Payload::bytes(size, size))
    }

    pub(super) const fn out_buffer(name: &'static str, id: u16, min: usize) -> Attr {
        Attr::output(name, id, Payload::bytes(min, MAX_LEN))
    }

    /// Handles are private to the open file, so the kernel's own lookup is the whole check.
    pub(super) const fn handle(name: &'static str, id: u16) -> Attr {
        Attr::new(name, id, AttrKind::Word, Payload::bytes(0, 0))
    }

    /// The handle of the object that the call is about.
    pub(super) const fn subject(name: &'static str, id: u16) -> Attr {
        Attr::handle(name, id).is(Role::Subject)
    }

    pub(super) const fn handles(name: &'static str, id: u16, min: usize, max: usize) -> Attr {
        Attr::input(name, id, Payload::bytes(4 * min, 4 * max))
    }

    pub(super) const fn new_handle(name: &'static str, id: u16) -> Attr {
        Attr::new(name, id, AttrKind::NewWord, Payload::bytes(0, 0)).is(Role::NewHandle)
    }

    /// FD or RAW_FD. For a descriptor sent as a 4-byte input, give a `number` the role.
    pub(super) const fn descriptor(name: &'static str, id: u16) -> Attr {
        Attr::handle(name, id).is(Role::Descriptor)
    }

    /// A RAW_FD that puts a dma-buf in the place of the caller's memory.
    pub(super) const fn dma_buf(name: &'static str, id: u16) -> Attr {
        Attr::descriptor(name, id)
            .optional()
            .with_rules(rules::DMA_BUF)
    }

    /// UMEM: the caller's memory, or part of a dma-buf, for the device to keep a queue or a counter in.
    pub(super) const fn buffer(name: &'static str, id: u16) -> Attr {
        Attr::input(name, id, rules::BUFFER).optional()
    }

    pub(super) const fn new_descriptor(name: &'static str, id: u16) -> Attr {
        Attr::new_handle(name, id).is(Role::NewDescriptor)
    }

    pub const fn optional(self) -> Attr {
        Attr {
            required: false,
            ..self
        }
    }

    pub(super) const fn is(self, role: Role) -> Attr {
        Attr { role, ..self }
    }

    pub(super) const fn with_rules(self, rules: &'static [Rule]) -> Attr {
        Attr { rules, ..self }
    }

    /// Whether the kernel writes to the attribute's slot, which therefore cannot be read-only.
    pub const fn is_output(&self) -> bool {
        matches!(self.kind, AttrKind::Out | AttrKind::NewWord)
    }

    pub fn is_firmware_command(&self) -> bool {
        self.name.ends_with("_CMD_IN")
    }

    /// The attribute as one field of `len` bytes, if it is a number.
    pub(crate) fn as_field(&self, len: usize) -> Option<Field> {
        let is_number = self.payload.max <= 8 && self.payload.fields.is_empty();
        is_number.then(|| {
            Field::new(self.name, 0, len)
                .is(self.role)
                .with_rules(self.rules)
        })
    }
}

/// The driver's own request and response. Their payloads come from the driver's table.
pub const UHW_IN: Attr = Attr::input("UVERBS_ATTR_UHW_IN", 0x1000, Payload::NONE).optional();
pub const UHW_OUT: Attr = Attr::output("UVERBS_ATTR_UHW_OUT", 0x1001, Payload::NONE).optional();

/// The parts of a legacy command. Their payloads come from the command's entry.
pub const CORE_IN: Attr = Attr::input("UVERBS_ATTR_CORE_IN", 0, Payload::NONE).optional();
pub const CORE_OUT: Attr = Attr::output("UVERBS_ATTR_CORE_OUT", 1, Payload::NONE).optional();
pub const WRITE_CMD: Attr = Attr::number("UVERBS_ATTR_WRITE_CMD", 2, 8);
