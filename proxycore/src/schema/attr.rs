//! Describes the attributes of ioctl methods, which are their arguments.
//!
//! In a request, each attribute has a slot with an id, a length and 8 bytes of `data`. Names in
//! capitals, such as PTR_IN, are the kernel's `UVERBS_ATTR_*` declarations.
//!
//! Each constructor takes the kernel's name and id for the attribute, and then any lengths, in
//! bytes.

use super::{Field, MAX_LEN, Payload, Role, Rule, rules};

/// How an attribute's slot is used.
#[derive(Clone, Copy, Debug)]
pub enum AttrKind {
    /// An input, which is inline in `data` if it fits: PTR_IN, CONST_IN, FLAGS_IN and IDRS_ARRAY.
    In,
    /// An input whose payload the slot's `elem_id` chooses from this list: ENUM_IN.
    Enum(&'static [Payload]),
    /// A buffer that the kernel fills: PTR_OUT.
    Out,
    /// A handle or a descriptor in `data`, with a length of zero: IDR, FD and RAW_FD.
    Word,
    /// A handle or a descriptor that the call makes. The kernel writes it to `data`.
    NewWord,
}

/// One attribute that a method may have.
#[derive(Clone, Copy, Debug)]
pub struct Attr {
    /// The kernel's name for it.
    pub name: &'static str,
    /// Its `attr_id`, which is unique within the method.
    pub id: u16,
    /// How its slot is used.
    pub kind: AttrKind,
    /// The lengths that it may have, and the fields in it.
    pub payload: Payload,
    /// Whether the *kernel* fails the call without it (`UA_MANDATORY`). For an output, safety
    /// depends on this being right: see [`IoctlFrame`](crate::IoctlFrame).
    pub required: bool,
    /// Whether it names the file that gets a new queue's asynchronous events.
    pub is_event_file: bool,
    /// What the value means, for an attribute that is one number.
    pub role: Role,
    /// The rules on the value, for an attribute that is one number.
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
            is_event_file: false,
            role: Role::Plain,
            rules: &[],
        }
    }

    /// An input. Like every attribute, it is required unless made [`Attr::optional`].
    pub(super) const fn input(name: &'static str, id: u16, payload: Payload) -> Attr {
        Attr::new(name, id, AttrKind::In, payload)
    }

    /// An input of exactly `size` bytes. A CONST_IN has 8.
    pub(super) const fn number(name: &'static str, id: u16, size: usize) -> Attr {
        Attr::input(name, id, Payload::bytes(size, size))
    }

    /// An input of `min` bytes or more.
    pub(super) const fn in_buffer(name: &'static str, id: u16, min: usize) -> Attr {
        Attr::input(name, id, Payload::bytes(min, MAX_LEN))
    }

    /// A FLAGS_IN, which has 4 or 8 bytes.
    pub(super) const fn flags(name: &'static str, id: u16) -> Attr {
        Attr::input(name, id, Payload::bytes(4, 8)).is(Role::Bits)
    }

    /// The access flags of a new region.
    pub(super) const fn access(name: &'static str, id: u16) -> Attr {
        Attr::flags(name, id)
            .is(Role::RegionAccess)
            .with_rules(rules::ACCESS)
    }

    /// An ENUM_IN, with a payload for each variant.
    pub(super) const fn choice(name: &'static str, id: u16, variants: &'static [Payload]) -> Attr {
        Attr::new(name, id, AttrKind::Enum(variants), Payload::NONE)
    }

    /// An output.
    pub(super) const fn output(name: &'static str, id: u16, payload: Payload) -> Attr {
        Attr::new(name, id, AttrKind::Out, payload)
    }

    /// An output of exactly `size` bytes.
    pub const fn out_number(name: &'static str, id: u16, size: usize) -> Attr {
        Attr::output(name, id, Payload::bytes(size, size))
    }

    /// An output of `min` bytes or more.
    pub(super) const fn out_buffer(name: &'static str, id: u16, min: usize) -> Attr {
        Attr::output(name, id, Payload::bytes(min, MAX_LEN))
    }

    /// The handle of an existing object. Handles are private to the open file, so the kernel's own
    /// lookup is the only check needed.
    pub(super) const fn handle(name: &'static str, id: u16) -> Attr {
        Attr::new(name, id, AttrKind::Word, Payload::bytes(0, 0))
    }

    /// The handle of the object that the call destroys or changes, or of the region that it
    /// queries. Unlike a plain [`Attr::handle`], the proxy reads it, to find its own record of the
    /// object.
    pub(super) const fn subject(name: &'static str, id: u16) -> Attr {
        Attr::handle(name, id).is(Role::Subject)
    }

    /// An IDRS_ARRAY of `min` to `max` handles.
    pub(super) const fn handles(name: &'static str, id: u16, min: usize, max: usize) -> Attr {
        Attr::input(name, id, Payload::bytes(4 * min, 4 * max))
    }

    /// The handle of the object that the call makes.
    pub(super) const fn new_handle(name: &'static str, id: u16) -> Attr {
        Attr::new(name, id, AttrKind::NewWord, Payload::bytes(0, 0)).is(Role::NewHandle)
    }

    /// One of the caller's descriptors, as an FD or RAW_FD. For one that is sent as a 4-byte input,
    /// give [`Role::Descriptor`] to an [`Attr::number`].
    pub(super) const fn descriptor(name: &'static str, id: u16) -> Attr {
        Attr::handle(name, id).is(Role::Descriptor)
    }

    /// The optional FD of the file that gets a new queue's asynchronous events.
    pub(super) const fn event_file(name: &'static str, id: u16) -> Attr {
        Attr {
            is_event_file: true,
            ..Attr::descriptor(name, id).optional()
        }
    }

    /// An optional RAW_FD for a dma-buf that takes the place of the caller's memory.
    pub(super) const fn dma_buf(name: &'static str, id: u16) -> Attr {
        Attr::descriptor(name, id)
            .optional()
            .with_rules(rules::DMA_BUF)
    }

    /// An optional description of memory to pin, which the kernel calls a UMEM: the caller's
    /// memory, or part of a dma-buf, in which the device keeps a queue or a counter.
    pub(super) const fn buffer(name: &'static str, id: u16) -> Attr {
        Attr::input(name, id, rules::BUFFER).optional()
    }

    /// The descriptor that the call makes.
    pub(super) const fn new_descriptor(name: &'static str, id: u16) -> Attr {
        Attr::new_handle(name, id).is(Role::NewDescriptor)
    }

    /// Marks the attribute as one that the kernel does not require.
    pub const fn optional(self) -> Attr {
        Attr {
            required: false,
            ..self
        }
    }

    /// Sets the role of an attribute that is one number.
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

    /// Whether the attribute holds a command that the kernel passes to the firmware. The decoder
    /// checks every such command against the driver's [`FirmwareRule`](super::FirmwareRule)s.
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

/// The driver's own request, which the kernel calls UHW (user hardware) data. Its payload comes
/// from the driver's [`DriverData`](super::DriverData).
pub const UHW_IN: Attr = Attr::input("UVERBS_ATTR_UHW_IN", 0x1000, Payload::NONE).optional();
/// The driver's own response. Its payload comes from the driver's
/// [`DriverData`](super::DriverData).
pub const UHW_OUT: Attr = Attr::output("UVERBS_ATTR_UHW_OUT", 0x1001, Payload::NONE).optional();

/// The request of a legacy command. Its payload comes from the command's entry.
pub const CORE_IN: Attr = Attr::input("UVERBS_ATTR_CORE_IN", 0, Payload::NONE).optional();
/// The response of a legacy command. Its payload comes from the command's entry.
pub const CORE_OUT: Attr = Attr::output("UVERBS_ATTR_CORE_OUT", 1, Payload::NONE).optional();
/// The number of the legacy command that `INVOKE_WRITE` carries.
pub const WRITE_CMD: Attr = Attr::number("UVERBS_ATTR_WRITE_CMD", 2, 8);
