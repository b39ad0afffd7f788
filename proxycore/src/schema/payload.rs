//! Describes the bytes of an attribute or a command: their length, their fields, and the rules on
//! the fields' values.

use abi::cast::{low_u32, to_usize};

use super::CallerNeeds;
use crate::Errno;
use crate::policy::{Feature, Resource};

/// The most bytes that an attribute can have, since its length is a `u16`.
pub const MAX_LEN: usize = u16::MAX as usize;

/// The lengths that a run of bytes may have, and the fields in it that matter to the proxy.
#[derive(Clone, Copy, Debug)]
pub struct Payload {
    /// The C struct, or "" for a number or a plain buffer.
    pub name: &'static str,
    /// That struct's size in the newest headers.
    pub struct_size: usize,
    /// The fewest bytes allowed.
    pub min: usize,
    /// How many bytes the schema, our allow-list, understands. In an input, any byte past these
    /// must be zero.
    pub size: usize,
    /// The most bytes allowed.
    pub max: usize,
    /// The fields that the proxy checks, acts on or traces.
    pub fields: &'static [Field],
}

impl Payload {
    /// A payload that the schema knows nothing of: as an input, it must be empty or all zeros.
    pub const NONE: Payload = Payload::of("", 0);

    /// Bytes that the kernel treats as data, whatever they are.
    pub(super) const fn bytes(min: usize, max: usize) -> Payload {
        Payload {
            name: "",
            struct_size: 0,
            min,
            size: max,
            max,
            fields: &[],
        }
    }

    /// A struct of at least `size` bytes. Newer libraries may lengthen it, but in an input the
    /// extra bytes must be zero.
    pub(super) const fn of(name: &'static str, size: usize) -> Payload {
        Payload {
            name,
            struct_size: size,
            min: size,
            size,
            max: MAX_LEN,
            fields: &[],
        }
    }

    /// Lowers the minimum length, to accept the shorter forms of older libraries.
    pub(super) const fn at_least(self, min: usize) -> Payload {
        Payload { min, ..self }
    }

    /// A struct of any length, even none, for a driver that checks the length itself.
    pub(super) const fn up_to(name: &'static str, size: usize) -> Payload {
        Payload::of(name, size).at_least(0)
    }

    /// Allows an array after the struct. The operation's own check, or the kernel, validates it.
    pub(super) const fn and_array(self) -> Payload {
        Payload {
            size: MAX_LEN,
            ..self
        }
    }

    /// Sets the fields.
    pub(super) const fn with(self, fields: &'static [Field]) -> Payload {
        Payload { fields, ..self }
    }
}

/// An unsigned little-endian number of up to 8 bytes inside a payload.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    /// The C member, with dots for nested ones.
    pub name: &'static str,
    /// The offset in bytes from the start of the payload.
    pub offset: usize,
    /// The size in bytes.
    pub size: usize,
    /// What the value means to the proxy.
    pub role: Role,
    /// The rules on the value.
    pub rules: &'static [Rule],
    /// An offset and a value, for a field that applies only while the `u32` at that offset has that
    /// value.
    pub only_if: Option<(usize, u32)>,
}

impl Field {
    /// A plain field with no rules.
    pub const fn new(name: &'static str, offset: usize, size: usize) -> Field {
        Field {
            name,
            offset,
            size,
            role: Role::Plain,
            rules: &[],
            only_if: None,
        }
    }

    /// An 8-byte field with [`Role::Address`].
    pub(super) const fn address(name: &'static str, offset: usize) -> Field {
        Field::new(name, offset, 8).is(Role::Address)
    }

    /// A 4-byte handle with [`Role::Subject`].
    pub(super) const fn subject(name: &'static str, offset: usize) -> Field {
        Field::new(name, offset, 4).is(Role::Subject)
    }

    /// A 4-byte handle with [`Role::NewHandle`].
    pub(super) const fn new_handle(name: &'static str, offset: usize) -> Field {
        Field::new(name, offset, 4).is(Role::NewHandle)
    }

    /// Sets the role.
    pub const fn is(self, role: Role) -> Field {
        Field { role, ..self }
    }

    /// Sets the rules.
    pub const fn with_rules(self, rules: &'static [Rule]) -> Field {
        Field { rules, ..self }
    }

    pub(super) const fn only_if(self, offset: usize, value: u32) -> Field {
        Field {
            only_if: Some((offset, value)),
            ..self
        }
    }

    /// The offset of the first byte past the field.
    pub const fn end(&self) -> usize {
        self.offset + self.size
    }

    /// Reads the value. Bytes that a short payload lacks read as zero, as they do for the kernel.
    pub fn read(&self, bytes: &[u8]) -> u64 {
        let present = bytes
            .get(self.offset..self.end().min(bytes.len()))
            .unwrap_or_default();
        let mut value = [0; 8];
        value[..present.len()].copy_from_slice(present);
        u64::from_le_bytes(value)
    }

    /// Reads a field of up to 4 bytes.
    pub(crate) fn read_u32(&self, bytes: &[u8]) -> u32 {
        low_u32(self.read(bytes))
    }

    /// Reads the field's low 4 bytes as a C `int`, such as a descriptor number.
    pub fn read_i32(&self, bytes: &[u8]) -> i32 {
        self.read_u32(bytes).cast_signed()
    }

    /// Reads a field that is a length or an index.
    pub(crate) fn read_usize(&self, bytes: &[u8]) -> usize {
        to_usize(self.read(bytes))
    }

    /// Stores the value's low bytes, if the payload is long enough to have this field.
    pub fn write(&self, bytes: &mut [u8], value: u64) {
        if let Some(place) = bytes.get_mut(self.offset..self.end()) {
            place.copy_from_slice(&value.to_le_bytes()[..self.size]);
        }
    }

    /// Whether the condition in [`Field::only_if`] holds, or there is none.
    pub(crate) fn applies_to(&self, bytes: &[u8]) -> bool {
        self.only_if
            .is_none_or(|(offset, value)| Field::new("", offset, 4).read(bytes) == value.into())
    }
}

/// What a field means to the proxy, besides being shown in a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A number that the proxy does not act on.
    Plain,
    /// Like [`Role::Plain`], but a trace shows it in hexadecimal, as suits flags, offsets and keys.
    Bits,
    /// The handle of the object that the call destroys or changes, or of the region that it
    /// queries. The proxy finds its own record of the object by it.
    Subject,
    /// The handle of the object that the call made.
    NewHandle,
    /// One of the caller's descriptors, to be replaced by a duplicate. Negative numbers pass as
    /// they are.
    Descriptor,
    /// A descriptor that the call made, to be passed to the caller.
    NewDescriptor,
    /// The address of caller's memory that the kernel pins. A call with one needs
    /// [`CallerNeeds::PINNING`].
    Address,
    /// The length of the memory at the [`Role::Address`] beside it.
    Length,
    /// How many entries a new queue must hold, or for a QP its receive queue. A driver sizes its
    /// buffer by this.
    Entries,
    /// How many entries a new QP's send queue must hold.
    SendEntries,
    /// How many scatter/gather entries each entry of a new SRQ must hold.
    Sges,
    /// A pointer through which the kernel writes this many bytes. It is redirected to a buffer of
    /// ours.
    OutPointer(usize),
    /// The address of a region to register. It needs what [`Role::Address`] does, and counts
    /// against the sandbox's limit on pinned bytes.
    RegionStart,
    /// The length of a region, in bytes.
    RegionLength,
    /// The address by which the device knows a region.
    RegionIova,
    /// The `IB_UVERBS_ACCESS_*` flags of a region.
    RegionAccess,
    /// Which parts of a region a re-registration changes.
    RegionChanges,
    /// A maximum in a device query, lowered to the sandbox's limit.
    Maximum(Resource),
}

/// A rule on the value of a field: if `when` holds, `then` applies.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    /// The values that the rule is about.
    pub when: When,
    /// What follows from them.
    pub then: Then,
}

impl Rule {
    pub(super) const fn needs_feature(when: When, feature: Feature) -> Rule {
        Rule {
            when,
            then: Then::NeedsFeature(feature),
        }
    }

    pub(super) const fn refuse(when: When, errno: Errno) -> Rule {
        Rule {
            when,
            then: Then::Refuse(errno),
        }
    }

    /// Refuses any value but these, with EINVAL.
    pub(super) const fn one_of(values: &'static [u64]) -> Rule {
        Rule::refuse(When::NoneOf(values), Errno::EINVAL)
    }

    /// Refuses any bit outside `known` with EOPNOTSUPP, since a newer kernel may give it a meaning
    /// that has not been reviewed.
    pub(super) const fn only_bits(known: u64) -> Rule {
        Rule::refuse(When::AnyBit(!known), Errno::EOPNOTSUPP)
    }
}

/// A condition on the value of a field.
#[derive(Clone, Copy, Debug)]
pub enum When {
    /// Any value: it is enough that the field is present.
    Always,
    /// The value is this one.
    Equals(u64),
    /// The value has any bit of this mask.
    AnyBit(u64),
    /// The value is none of these.
    NoneOf(&'static [u64]),
}

impl When {
    /// Whether `value` meets the condition.
    pub fn holds(self, value: u64) -> bool {
        match self {
            When::Always => true,
            When::Equals(wanted) => value == wanted,
            When::AnyBit(mask) => value & mask != 0,
            When::NoneOf(values) => !values.contains(&value),
        }
    }
}

/// The consequence of a [`Rule`].
#[derive(Clone, Copy, Debug)]
pub enum Then {
    /// The call fails with EOPNOTSUPP unless the feature is on. EPROTONOSUPPORT would not do,
    /// because libraries remember it and stop using the method.
    NeedsFeature(Feature),
    /// The call fails with this error.
    Refuse(Errno),
    /// The kernel will take this from the calling task.
    NeedsCaller(CallerNeeds),
}
