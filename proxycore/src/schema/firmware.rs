//! Allow-lists for the firmware commands that some methods carry.

use super::CallArgs;
use crate::policy::{Feature, Features};
use crate::{Errno, Failure};

/// A big-endian number of up to 32 bits, placed by the bit, as firmware interfaces are written.
#[derive(Clone, Copy, Debug)]
pub struct BitField {
    /// The C struct and its member, in the driver's description of the interface.
    pub layout: &'static str,
    pub name: &'static str,
    pub offset: usize,
    pub width: usize,
}

impl BitField {
    pub(super) const fn new(
        layout: &'static str,
        name: &'static str,
        offset: usize,
        width: usize,
    ) -> BitField {
        BitField {
            layout,
            name,
            offset,
            width,
        }
    }

    /// Bits past the end read as zero, as they reach the firmware.
    fn read(&self, command: &[u8]) -> u32 {
        (self.offset..self.offset + self.width).fold(0, |value, bit| {
            let byte = command.get(bit / 8).copied().unwrap_or(0);
            (value << 1) | u32::from((byte >> (7 - bit % 8)) & 1)
        })
    }
}

/// Values that a field may have, each with its C name if it has one.
#[derive(Clone, Copy, Debug)]
pub struct Allowed {
    pub needs: &'static [Feature],
    pub values: &'static [(&'static str, u32)],
}

impl Allowed {
    pub const ZERO: Allowed = Allowed::with(&[], &[("", 0)]);

    pub(super) const fn with(
        needs: &'static [Feature],
        values: &'static [(&'static str, u32)],
    ) -> Allowed {
        Allowed { needs, values }
    }
}

/// In the commands that it covers, a field must have one of the listed values.
#[derive(Clone, Copy, Debug)]
pub struct FirmwareRule {
    /// It covers the commands that these methods carry, or if none is named, that any does ...
    pub methods: &'static [&'static str],
    /// ... and that have one of these opcodes, or if none is named, any.
    pub opcodes: &'static [(&'static str, u32)],
    pub field: BitField,
    pub allowed: &'static [Allowed],
}

impl FirmwareRule {
    pub(crate) fn check_all(
        rules: &[FirmwareRule],
        method: &str,
        args: CallArgs<'_>,
        features: &Features,
    ) -> Result<(), Failure> {
        /// A firmware command starts with its opcode.
        const OPCODE: BitField = BitField::new("", "opcode", 0, 16);
        let Some(command) = args.0.iter().find(|arg| arg.attr.is_firmware_command()) else {
            return Ok(());
        };
        let opcode = OPCODE.read(&command.bytes);
        let mut covering = rules.iter().filter(|rule| rule.covers(method, opcode));
        covering.try_for_each(|rule| rule.check(&command.bytes, features))
    }

    fn covers(&self, method: &str, opcode: u32) -> bool {
        (self.methods.is_empty() || self.methods.contains(&method))
            && (self.opcodes.is_empty() || self.opcodes.iter().any(|(_, listed)| *listed == opcode))
    }

    fn check(&self, command: &[u8], features: &Features) -> Result<(), Failure> {
        let value = self.field.read(command);
        let field = self.field.name;
        let listed = self.allowed.iter().find_map(|allowed| {
            let (name, _) = allowed.values.iter().find(|(_, listed)| *listed == value)?;
            Some((name, allowed.needs))
        });
        let Some((name, needs)) = listed else {
            let reason = format!("a firmware command's {field} may not be {value:#x}");
            return Err(Failure::refused(Errno::EOPNOTSUPP, reason));
        };
        let granted = needs
            .iter()
            .try_for_each(|feature| features.require(*feature, Errno::EOPNOTSUPP));
        granted.map_err(|mut failure| {
            if let Failure::Refused(refusal) = &mut failure {
                let subject = if name.is_empty() { field } else { name };
                refusal.reason = format!("{subject}: {}", refusal.reason);
            }
            failure
        })
    }
}
