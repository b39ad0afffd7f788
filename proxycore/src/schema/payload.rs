//! What the bytes of an attribute or a command mean.

use abi::cast::{low_u32, to_usize};

use super::CallerNeeds;
use crate::Errno;
use crate::policy::{Feature, Resource};

/// The longest that any attribute can be.
pub const MAX_LEN: usize = u16::MAX as usize;

/// The lengths that a run of bytes may have, and the fields in it that matter.
#[derive(Clone, Copy, Debug)]
pub struct Payload {
    /// The C struct, or "" for a number or a plain buffer.
    pub name: &'static str,
    /// That struct's size in the newest headers.
    pub struct_size: usize,
    pub min: usize,
    /// How much of it we understand. In an input, any byte past this must be zero.
    pub size: usize,
    pub max: usize,
    pub fields: &'static [Field],
}

impl Payload {
    /// Nothing, or zeros.
    pub const NONE: Payload = Payload {
        name: "",
        struct_size: 0,
        min: 0,
        size: 0,
        max: MAX_LEN,
        fields: &[],
    };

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

    /// A struct that newer libraries may lengthen.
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

    /// Accepts the shorter forms of older libraries too.
    pub(super) const fn at_least(self, min: usize) -> Payload {
        Payload { min, ..self }
    }

    /// For a driver that looks at the length itself, and takes any.
    pub(super) const fn up_to(name: &'static str, size: usize) -> Payload {
        Payload::of(name, size).at_least(0)
    }

    /// An array follows the struct. The operation's own check vouches for it.
    pub(super) const fn and_array(self) -> Payload {
        Payload {
            size: MAX_LEN,
            ..self
        }
    }

    pub(super) const fn with(self, fields: &'static [Field]) -> Payload {
        Payload { fields, ..self }
    }
}

/// An unsigned number of up to 8 bytes inside a payload.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    /// The C member, with dots for nested ones.
    pub name: &'static str,
    pub offset: usize,
    pub size: usize,
    pub role: Role,
    pub rules: &'static [Rule],
    /// The field counts only while the `u32` at this offset has this value.
    pub only_if: Option<(usize, u32)>,
}

impl Field {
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

    pub(super) const fn address(name: &'static str, offset: usize) -> Field {
        Field::new(name, offset, 8).is(Role::Address)
    }

    pub const fn is(self, role: Role) -> Field {
        Field { role, ..self }
    }

    pub const fn with_rules(self, rules: &'static [Rule]) -> Field {
        Field { rules, ..self }
    }

    pub(super) const fn only_if(self, offset: usize, value: u32) -> Field {
        Field {
            only_if: Some((offset, value)),
            ..self
        }
    }

    pub const fn end(&self) -> usize {
        self.offset + self.size
    }

    /// The value, with bytes that a short payload lacks read as zero, as the kernel reads them.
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

    pub(crate) fn applies_to(&self, bytes: &[u8]) -> bool {
        self.only_if
            .is_none_or(|(offset, value)| Field::new("", offset, 4).read(bytes) == value.into())
    }
}

/// What the proxy must do about a field, besides showing it in a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Plain,
    /// Plain, and better read in hexadecimal.
    Bits,
    /// The handle of the object that the call destroys or changes, or of the region that it queries.
    Subject,
    /// The handle of the object that the call made.
    NewHandle,
    /// One of the caller's descriptors, to be translated. Negative numbers pass as they are.
    Descriptor,
    /// A descriptor that the call made, to be handed over.
    NewDescriptor,
    /// Caller's memory that the kernel pins. It sends the call to the delegate.
    Address,
    /// The length of the memory at the [`Role::Address`] beside it.
    Length,
    /// How many entries a new queue must hold; of a QP, its receive queue. A driver sizes its buffer by it.
    Entries,
    /// The same for a QP's send queue.
    SendEntries,
    /// How many SGEs each entry of a new SRQ must hold.
    Sges,
    /// The kernel writes this many bytes through the pointer. It is redirected to a staged buffer.
    OutPointer(usize),
    /// Like [`Role::Address`], and charged to the grant's pinned bytes.
    RegionStart,
    RegionLength,
    RegionIova,
    RegionAccess,
    /// Which parts of a region a re-registration changes.
    RegionChanges,
    /// A maximum in a device query, lowered to the grant's limit.
    Maximum(Resource),
}

/// What follows from certain values of a field.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub when: When,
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

    /// Refuses any bit outside `known`: a newer kernel may give it a meaning that we have not judged.
    pub(super) const fn only_bits(known: u64) -> Rule {
        Rule::refuse(When::AnyBit(!known), Errno::EOPNOTSUPP)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum When {
    Always,
    Equals(u64),
    AnyBit(u64),
    NoneOf(&'static [u64]),
}

impl When {
    pub fn holds(self, value: u64) -> bool {
        match self {
            When::Always => true,
            When::Equals(wanted) => value == wanted,
            When::AnyBit(mask) => value & mask != 0,
            When::NoneOf(values) => !values.contains(&value),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Then {
    /// EOPNOTSUPP unless the policy has the feature. Never EPROTONOSUPPORT, which libraries remember.
    NeedsFeature(Feature),
    Refuse(Errno),
    /// The kernel will ask for the caller's capabilities.
    NeedsCaller(CallerNeeds),
}
